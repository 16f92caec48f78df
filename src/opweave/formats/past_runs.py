"""Reading past runs: a CSV with a row per run, its throughput, and a profile, a config or the model's sizes."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from opweave.core.decoder import Decoder, Sharding, Training, parse_precision
from opweave.core.errors import OpweaveError
from opweave.core.schedule import PIPELINE_SCHEDULES, USUAL_MICROBATCHES
from opweave.core.units import BYTES_PER_UNIT
from opweave.formats.limits import MAX_CLUSTER_BYTES, MAX_DEVICES, MAX_SEQUENCE_LENGTH
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.read import read_model
from opweave.formats.spreadsheet import Header, SheetRow, find_header, heading_words, quoted, read_rows
from opweave.formats.spreadsheet_numbers import Measure, NumberColumn, read_numbers
from opweave.formats.text import decode_text

_STRATEGIES = {"asyncps": "async-ps", "syncps": "sync-ps", "allreduce": "all-reduce", "pipeline": "pipeline"}
_COUNT = Measure({"": 1}, "no unit at all", is_whole=True)
_NUMBERS = {  # What a column holds, its least value and its greatest; times are in seconds.
    "workers": (_COUNT, 1, MAX_DEVICES),
    "steps_per_s": (Measure({"": 1, "hz": 1}, "Hz"), 1e-6, 1e9),
    "servers": (_COUNT, 0, 256),
    "accumulate": (_COUNT, 1, 2**20),
    "parameter_bytes": (Measure({"": 1, "bytes": 1} | BYTES_PER_UNIT, "MiB", is_whole=True), 1, 1e15),
    "tensors": (_COUNT, 1, 100_000),
    "compute_ms": (Measure({"": 1e-3, "ms": 1e-3, "s": 1, "us": 1e-6}, "ms"), 1e-9, 1e6),
    "sequence_length": (_COUNT, 1, MAX_SEQUENCE_LENGTH),
    "batch_size": (_COUNT, 1, 2**40),
    "tensor_parallel": (_COUNT, 1, MAX_DEVICES),
    "microbatches": (_COUNT, 1, 2**20),
    "replicas": (_COUNT, 1, MAX_DEVICES),
}
_SWITCHES = ("shard_optimizer", "shard_gradients", "shard_weights", "recompute", "plain_attention")
_TEXTS = ("strategy", "profile", "model", "per_host", "precision", "schedule", *_SWITCHES)
_COLUMNS = {column.replace("_", ""): column for column in (*_NUMBERS, *_TEXTS)}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_ALIASES = dict.fromkeys(("stepss", "stepssec", "stepspersec", "stepspersecond"), "steps_per_s")
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_MOST_RUNS, _MISSPELT = 2000, 0.8
_HOST_COUNT = re.compile(r"\s*([0-9]{1,4})(?:[.,]0+)?\s*")


@dataclass(frozen=True, slots=True)
class PastRun:
    line: int
    workers: int
    steps_per_s: float  # Of the whole cluster.
    strategy: str = "async-ps"
    servers: int = 1
    accumulate: int | None = None  # Else the profile's, or 1.
    profile: Path | None = None  # If there is one, the numbers below are unused.
    model: str = ""
    parameter_bytes: int = 0
    tensors: int = 0
    compute_s: float | None = None  # Else it follows from the model's run with one worker.
    per_host: tuple[int, ...] = ()  # The workers on each host. Empty if each has its own, or the cluster says.
    decoder: Decoder | None = None  # If the profile is a config. Only such a run has the fields below.
    training: Training | None = None
    microbatches: int = USUAL_MICROBATCHES
    replicas: int = 1
    schedule: str = ""

    @property
    def hosts(self) -> tuple[int, ...]:
        return self.per_host or (1,) * self.workers

    @property
    def subject(self) -> tuple[object, ...]:
        """Alike for runs that train the same step."""
        return (self.profile,) if self.profile else (self.model, self.parameter_bytes, self.tensors, self.compute_s)

    @property
    def lacks_compute(self) -> bool:
        return not self.profile and self.compute_s is None


def read_past_runs(path: Path) -> tuple[list[PastRun], list[str]]:
    """Also returns notes."""
    with blamed_on(path):
        if (text := decode_text(read_bytes(path, MAX_CLUSTER_BYTES))) is None:
            raise OpweaveError("This is not a text file. Save the sheet as CSV.")
        if (header := find_header(text, _score)) is None:
            raise OpweaveError("no header was found: start the table with a line such as workers,steps_per_s,profile.")
        notes: list[str] = []
        places, rows = _places(header, notes), read_rows(text, header, notes)
        if not 0 < len(rows) <= _MOST_RUNS:
            raise OpweaveError(
                f"there are {len(rows):,} runs under the header on line {header.line}: give from 1 to {_MOST_RUNS:,}."
            )
        if len(rows) > 1 and {cell.lower() for cell in rows[-1].cells} & _SUMMARIES:
            notes.append(f"Line {rows.pop().line} sums up the other rows, and is left out.")
        columns = {name: NumberColumn(places[name], _NUMBERS[name][0], "") for name in _NUMBERS if name in places}
        config_at = cache(_config_at)
        runs = [
            _run(row, places, dict(zip(columns, values, strict=True)), path.parent, config_at)
            for row, values in zip(rows, read_numbers(header, rows, list(columns.values())), strict=True)
        ]
        if other := next((run for run in runs if bool(run.decoder) != bool(runs[0].decoder)), None):
            raise OpweaveError(
                f"of lines {runs[0].line} and {other.line}, only one has a config. They fit other costs: use two files."
            )
        alone = {run.subject for run in runs if run.workers == 1}
        for run in runs:
            if run.lacks_compute and run.subject not in alone:
                raise OpweaveError(
                    f"line {run.line} has no compute_ms, and no run with the same model and sizes has 1 worker: "
                    "give either, or a profile."
                )
        return runs, notes


def _meaning(heading: str) -> str | None:
    return (_COLUMNS | _ALIASES).get("".join(heading_words(heading[:60])))


def _score(headings: Sequence[str]) -> float:
    return len(set(map(_meaning, headings[:200])) - {None})


def _places(header: Header, notes: list[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for index, heading in enumerate(header.headings):
        if (column := _meaning(heading)) and places.setdefault(column, index) != index:
            raise OpweaveError(
                f"line {header.line}: columns {places[column] + 1} and {index + 1} are both {column}: remove one."
            )
    others = [heading for heading in header.headings if heading and not _meaning(heading)]
    absent = [column for column in _COLUMNS.values() if column not in places]
    for heading in others:
        if close := difflib.get_close_matches("_".join(heading_words(heading[:60])), absent, 1, _MISSPELT):
            raise OpweaveError(f"line {header.line}: unknown column {quoted(heading)}; did you mean {close[0]}?")
    for column in ("workers", "steps_per_s", *(() if "profile" in places else ("parameter_bytes", "tensors"))):
        if column not in places:
            raise OpweaveError(
                f"line {header.line}: there is no column {column}, and past runs need workers, steps_per_s, and "
                "either profile or both parameter_bytes and tensors."
            )
    if others:
        notes.append(f"These columns are ignored: {', '.join(map(quoted, others[:10]))}.")
    return places


def _config_at(path: Path) -> Decoder | None:
    return model if isinstance(model := read_model(path), Decoder) else None


def _run(
    row: SheetRow,
    places: dict[str, int],
    cells: dict[str, float | None],
    folder: Path,
    config_at: Callable[[Path], Decoder | None],
) -> PastRun:
    texts = {column: row.cells[places[column]] if column in places else "" for column in _TEXTS}
    strategy, profile, model = texts["strategy"], texts["profile"], texts["model"]
    values = {column: value for column, value in cells.items() if value is not None}
    for column in ("workers", "steps_per_s", *(() if profile else ("parameter_bytes", "tensors"))):
        if column not in values:
            other = ", or a profile" if column in ("parameter_bytes", "tensors") else ""
            raise OpweaveError(f"line {row.line} has no {column}: write a number{other}.")
    for column, value in values.items():
        measure, least, most = _NUMBERS[column]
        if not least <= value <= most or (measure is _COUNT and value % 1):
            raise OpweaveError(
                f"line {row.line}: {column} is {quoted(row.cells[places[column]])}, but must be a "
                f"{'whole ' * measure.is_whole}number from {least / measure.scales['']:g} to "
                f"{most / measure.scales['']:g}."
            )
    if (known := _STRATEGIES.get("".join(heading_words(strategy or "async-ps")))) is None:
        raise OpweaveError(
            f"line {row.line}: strategy must be one of {', '.join(_STRATEGIES.values())}; not {quoted(strategy)}."
        )
    if values.get("servers") == 0 and known.endswith("-ps") and (strategy or "sequence_length" not in values):
        raise OpweaveError(f"line {row.line}: {known} needs a server, but servers is 0.")
    if "\0" in profile:
        raise OpweaveError(f"line {row.line}: {quoted(profile)} cannot be a file's name.")
    if profile and "compute_ms" in values:
        raise OpweaveError(f"line {row.line} has both a profile and compute_ms: keep one.")
    if not profile and values["tensors"] > values["parameter_bytes"]:
        raise OpweaveError(f"line {row.line} has more tensors than parameter_bytes: write bytes, or a unit such as MB.")
    run = PastRun(
        row.line,
        int(values["workers"]),
        values["steps_per_s"],
        known,
        int(values.get("servers") or 1),
        int(values.get("accumulate", 0)) or None,
        folder / profile if profile else None,
        model or profile,
        round(values.get("parameter_bytes", 0)),
        int(values.get("tensors", 0)),
        values.get("compute_ms"),
        _per_host(texts["per_host"], int(values["workers"]), row.line),
    )
    switches = {column: _switch(texts[column], column, row.line) for column in _SWITCHES}
    with blamed_on(f"line {row.line}"):
        decoder = config_at(run.profile) if run.profile else None
    if decoder:
        return _with_config(replace(run, decoder=decoder), values, texts, switches)
    special = switches | {"tensor_parallel": values.get("tensor_parallel", 1) > 1, "a pipeline": known == "pipeline"}
    if used := next((column for column, is_used in special.items() if is_used), None):
        raise OpweaveError(f"line {row.line} has {used}, which can be fitted only with a config.json under profile.")
    return run


def _with_config(
    run: PastRun, values: Mapping[str, float], texts: Mapping[str, str], switches: Mapping[str, bool]
) -> PastRun:
    if "sequence_length" not in values:
        raise OpweaveError(f"line {run.line} has a config but no sequence_length: write a number.")
    if (schedule := texts["schedule"].lower()) not in ("", *PIPELINE_SCHEDULES):
        raise OpweaveError(
            f"line {run.line}: schedule must be one of {', '.join(PIPELINE_SCHEDULES)}; not {quoted(schedule)}."
        )
    training = Training(
        sequence_length=int(values["sequence_length"]),
        batch_size=int(values.get("batch_size", 1)),
        precision=parse_precision(texts["precision"] or "bf16", f"line {run.line}: precision"),
        tensor_parallel=int(values.get("tensor_parallel", 1)),
        sharding=Sharding.of(switches["shard_optimizer"], switches["shard_gradients"], switches["shard_weights"]),
        recompute=switches["recompute"],
        plain_attention=switches["plain_attention"],
    )
    usual_strategy = "pipeline" if "microbatches" in values else "all-reduce"
    run = replace(run, training=training, strategy=run.strategy if texts["strategy"] else usual_strategy)
    if texts["per_host"]:
        run = replace(run, per_host=run.hosts)
    if run.strategy != "pipeline":
        return run
    microbatches, replicas = int(values.get("microbatches", run.microbatches)), int(values.get("replicas", 1))
    return replace(run, microbatches=microbatches, replicas=replicas, schedule=schedule)


def _switch(cell: str, column: str, line: int) -> bool:
    if cell.lower() not in _TRUTHS:
        raise OpweaveError(f"line {line}: {column} is {quoted(cell)}, but must be true or false.")
    return _TRUTHS[cell.lower()]


def _per_host(cell: str, workers: int, line: int) -> tuple[int, ...]:
    matches = [_HOST_COUNT.fullmatch(part) for part in (cell.lstrip("'") or "1").split("+")]
    counts = [int(match[1]) if match else 0 for match in matches]
    if 0 in counts:
        raise OpweaveError(f"line {line}: per_host is {quoted(cell)}, but must be a count such as 4, or 4+2+1.")
    if len(counts) == 1:
        full_hosts, rest = divmod(workers, counts[0])
        counts = counts * full_hosts + ([rest] if rest else [])
    if sum(counts) != workers:
        raise OpweaveError(f"line {line}: per_host adds up to {sum(counts)}, but workers is {workers}.")
    return tuple(counts) if max(counts) > 1 else ()
