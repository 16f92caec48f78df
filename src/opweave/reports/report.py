"""What scheduling gained for a step, where its time goes, and what ran eagerly."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from msgspec import structs
from rich.console import Console, Group, RenderableType

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath, write_atomically
from opweave.core.picture import Picture
from opweave.core.units import format_bytes, format_seconds
from opweave.formats.chrome_trace import encode_trace
from opweave.formats.graph_file import encode_profile
from opweave.formats.records import FileMemory, Profile, StepOptions
from opweave.machine.cores import processor
from opweave.reports.audits import Audits
from opweave.reports.captures import Captures
from opweave.reports.causes import cause_rows
from opweave.reports.figures import Band, Figure, Figures, memory_figure, thread_figure, timeline_figure
from opweave.reports.page import framed, save_page
from opweave.reports.run import ChangingSizes, Run
from opweave.reports.self_check import Findings
from opweave.reports.tables import plain, summary, table
from opweave.reports.timeline import draw_timeline
from opweave.simulator.simulate import peak_bytes

_COSTLIEST = 8
_CHANGING_SIZES = (
    "Its calls differ in size. The profile has the memory of the largest, and the mean time of recent ones."
)


class GraphRow(NamedTuple):
    name: str
    calls: int
    step_s: float | None
    eager_s: float | None
    scheduled_fraction: float

    def cells(self) -> tuple[str, ...]:
        times = ("-" if seconds is None else format_seconds(seconds) for seconds in (self.step_s, self.eager_s))
        return self.name, f"{self.calls:,}", *times, f"{self.scheduled_fraction:.0%}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Its methods are public; its fields are internal."""

    runs: tuple[Run, ...]
    schedule: str
    settled: bool
    calls: int
    eager_s: float | None
    step_s: float | None
    one_off_s: float | None
    scheduled_fraction: float
    hit_rate: float | None
    from_cache: bool
    ran_eagerly: tuple[str, ...]
    eager_costs_s: Mapping[str, float] = field(default_factory=dict)  # By reason, where they are known.
    saved_s: float | None = None
    saved_s_interval: tuple[float, float] | None = None
    graphs: tuple[GraphRow, ...] = ()
    covers: str = "the step"
    batch_size: int | None = None
    accumulate: int = 1
    between_calls_s: float | None = None
    tensor_names: tuple[str, ...] = ()
    memory: FileMemory | None = None  # Without activations, which a run's graph has.
    options: StepOptions | None = None
    changing: ChangingSizes | None = None
    parallel: dict[str, Any] | None = None
    call: Run | None = None  # Under a parallel strategy: the pieces of this rank's latest call.
    planned: Picture | None = None  # Simulated, on every rank or stream.
    gpu: dict[str, Any] | None = None
    gpu_profile: Run | None = None
    measured_step_s: float | None = None  # The median of the latest settled calls.
    peak_resident_bytes: int | None = None  # Of this rank's process, as is the next of its tensors.
    simulated_peak_bytes: int | None = None
    findings: Findings = field(default_factory=Findings)
    audits: Audits = field(default_factory=Audits)
    captures: Captures = field(default_factory=Captures)
    loading_s: float | None = None  # Under `enable()`: the time spent waiting for data loaders.

    @classmethod
    def of_nothing(cls) -> "Report":
        unmeasured: Any = dict.fromkeys(("eager_s", "step_s", "one_off_s", "hit_rate"))
        idle: Any = {"settled": False, "calls": 0, "scheduled_fraction": 0.0, "from_cache": False, "saved_s": 0.0}
        return cls(runs=(), schedule="auto", ran_eagerly=(), saved_s_interval=(0.0, 0.0), **idle, **unmeasured)

    def to_dict(self) -> dict[str, Any]:
        """Times are in seconds and sizes in bytes. What has not been measured is None."""
        gain_s = self.eager_s - self.step_s if self.eager_s and self.step_s else 0.0
        return {
            "saved_s": self.saved_s,
            "saved_s_interval": self.saved_s_interval and list(self.saved_s_interval),
            "graphs": [row._asdict() for row in self.graphs],
            "speedup": self.eager_s / self.step_s if self.eager_s and self.step_s else None,
            "eager_s": self.eager_s,
            "step_s": self.step_s,
            "one_off_s": self.one_off_s,
            "break_even_steps": math.ceil(self.one_off_s / gain_s)
            if self.one_off_s is not None and gain_s > 0
            else None,
            "scheduled_fraction": self.scheduled_fraction,
            "hit_rate": self.hit_rate,
            "schedule": self.schedule,
            "settled": self.settled,
            "from_cache": self.from_cache,
            "calls": self.calls,
            "ran_eagerly": list(self.ran_eagerly),
            "costliest": self._costliest(),
            "parallel": self.parallel,
            "measured_step_s": self.measured_step_s,
            "peak_resident_bytes": self.peak_resident_bytes,
            "simulated_peak_bytes": self.simulated_peak_bytes,
            "gpu": self.gpu,
            "self_check": self.findings.to_dict(),
            "audit": asdict(self.audits),
            "captures": asdict(self.captures),
            "loading_s": self.loading_s,
            **self._details(),
        }

    def save(self, path: FilePath) -> None:
        """Write the report as one HTML page that opens offline."""
        save_page(path, self)

    def save_trace(self, path: FilePath) -> None:
        """Write the latest scheduled run as a Chrome trace, for Perfetto."""
        runs = [self.call] if self.call and self.runs else self.runs or [self._main_run("trace")]
        write_atomically(path, encode_trace([run.picture for run in runs], on_cores=True))

    def save_profile(self, path: FilePath) -> None:
        """Write the graph with its measured costs; of several captured regions, the longest."""
        run, step_s, notes = self._main_run("profile"), self.step_s, []
        if changing := self.changing:
            run = (changing.largest.untiled or changing.largest).for_changing_sizes(changing.growth, changing.calls_s)
            step_s, notes = fmean(changing.calls_s), [_CHANGING_SIZES]
        run = run.untiled or run
        cores = len(run.topology.cores)
        profile = Profile(
            batch_size=self.batch_size,
            accumulate=self.accumulate,
            threads=cores,
            machine=processor()[0],
            between_calls_s=self.between_calls_s,
            step_s=step_s,
            tensors=list(self.tensor_names),
            options=self.options,
        )
        if self.memory:
            graph = run.graph
            forward = (buffer for buffer in graph.buffers if graph.ops[buffer.producer].phase == "forward")
            largest_bytes = max((buffer.size_bytes for buffer in forward), default=0)
            profile.memory = structs.replace(
                self.memory, activation_bytes=graph.activation_bytes, largest_activation_bytes=largest_bytes
            )
        measured = run.costs if self.step_s else None  # Deterministic mode plans from estimates.
        write_atomically(path, encode_profile(run.graph, run.timeline, measured, profile, run.samples, notes))

    def _main_run(self, wanted: str) -> Run:
        if self.gpu_profile:
            return self.gpu_profile
        if not self.runs:
            why = "; ".join(self.ran_eagerly) or "it takes at least two calls"
            raise OpweaveError(f"There is no {wanted} to save, because no step has run scheduled: {why}.")
        return max(self.runs, key=lambda run: run.timeline.makespan_s)

    def _details(self) -> dict[str, Any]:
        keys = (
            "planner",
            "threads",
            "rewrites",
            "ops",
            "core_use",
            "critical_path_s",
            "makespan_s",
            "simulated_s",
            "peak_bytes",
        )
        if not self.runs:
            return dict.fromkeys(keys)
        run = self._main_run("report")
        cores, seconds, simulated = len(run.topology.cores), run.timeline.durations_s, run.simulated()
        values = (
            run.plan.made_by,
            cores,
            list(run.rewrites),
            len(run.graph.ops),
            run.timeline.core_use(cores),
            sum(seconds[op] for op in run.graph.critical_path(seconds)),
            run.timeline.makespan_s,
            simulated.makespan_s if simulated and self.step_s else None,
            peak_bytes(run.graph, run.timeline),
        )
        return dict(zip(keys, values, strict=True))

    def _costliest(self) -> list[dict[str, Any]]:
        """By core time, summed over the operators of one type in one module and phase."""
        core_s: Counter[tuple[str, str, str]] = Counter()
        for run in self.runs:
            for op, seconds, lane in zip(run.graph.ops, run.timeline.durations_s, run.timeline.lanes, strict=True):
                core_s[op.layer, op.type, op.phase] += seconds * len(lane)  # type: ignore[assignment]
        total_s = core_s.total() or 1.0
        return [
            {"module": layer, "type": op_type, "phase": phase, "core_s": seconds, "share": seconds / total_s}
            for (layer, op_type, phase), seconds in core_s.most_common(_COSTLIEST)
        ]

    def _finding(self, facts: dict[str, Any]) -> str:
        if self.parallel and self.parallel.get("is_server"):
            return f"A parameter server; it has taken {self.parallel['pushes']:,} pushes."
        if not self.calls:
            return "Nothing has run through opweave yet."
        if self.parallel:
            return self._finding_of_a_rank(self.parallel)
        return " ".join(filter(None, (self._balance(), self._pace(facts))))

    def _finding_of_a_rank(self, facts: dict[str, Any]) -> str:
        simulated_s, simulated_bytes = facts.get("simulated_step_s"), self.simulated_peak_bytes
        pace = f"a call takes {format_seconds(self.measured_step_s)}" if self.measured_step_s else "still profiling"
        pace += f" (simulated: {format_seconds(simulated_s)})" if simulated_s else ""
        memory = f"Its process has peaked at {format_bytes(self.peak_resident_bytes or 0)}"
        memory += f" (simulated: {format_bytes(simulated_bytes)} of tensors)" if simulated_bytes else ""
        return f"{facts['strategy']} ({facts['schedule']}), rank {facts['rank']} of {facts['ranks']}: {pace}. {memory}."

    def _balance(self) -> str:
        if self.saved_s is None or self.saved_s_interval is None:
            return ""
        low_s, high_s = self.saved_s_interval
        scope = f"so far against eager, in {self.calls:,} calls with all set-up"
        if low_s <= 0 <= high_s:
            return f"There is no measurable difference {scope}."
        verb = "Saved" if self.saved_s > 0 else "Lost"
        least, most = map(format_seconds, sorted((abs(low_s), abs(high_s))))
        interval = "" if least == most else f" ({least} to {most})"
        return f"{verb} {format_seconds(abs(self.saved_s))}{interval} {scope}."

    def _pace(self, facts: dict[str, Any]) -> str:
        if self.settled and not self.scheduled_fraction:
            return "Nothing is scheduled."
        if facts["speedup"] is not None:
            times = f"{format_seconds(facts['step_s'])} against {format_seconds(facts['eager_s'])}"
            return f"Now {facts['speedup']:.2f}x eager's speed on {self.covers}: {times}."
        if not self.settled:
            return "Still profiling; the speed-up is measured at the end."
        return "Scheduled without a race, so no speed-up was measured."

    def _rows(self, facts: dict[str, Any]) -> list[tuple[str, str]]:
        rows = [("scheduled", f"{self.scheduled_fraction:.0%} of the last call's operators")] if self.calls else []
        if self.hit_rate is not None:
            rows.append(("hit rate", f"{self.hit_rate:.0%} of calls found their shape already captured"))
        if self.one_off_s is not None and not self.parallel:
            repaid = "" if facts["break_even_steps"] is None else f", repaid after {facts['break_even_steps']} steps"
            rows.append(("one-off cost", format_seconds(self.one_off_s) + repaid))
        if self.runs:
            notes = ", from the cache" * self.from_cache
            rows += [
                (
                    "plan",
                    f"{self.schedule}: {facts['planner']}, {facts['ops']} operators, {facts['threads']} cores{notes}",
                ),
                ("rewrites", ", ".join(facts["rewrites"]) or "none"),
            ]
        if self.runs and not self.parallel:  # There they would be of the whole program on one rank, which never runs.
            simulated = f" (simulated: {format_seconds(facts['simulated_s'])})" if facts["simulated_s"] else ""
            rows += [
                ("executor time", format_seconds(facts["makespan_s"]) + simulated),
                ("critical path", format_seconds(facts["critical_path_s"])),
                ("core use", f"{facts['core_use']:.0%}"),
                ("peak memory", f"{format_bytes(facts['peak_bytes'])} of tensors"),
            ]
        rows += [("loading data", format_seconds(self.loading_s))] if self.loading_s else []
        rows += self.captures.rows() + self.audits.rows() + self.findings.rows()
        rows += _gpu_rows(self.gpu) if self.gpu and self.gpu["plan"] != "eager" else []
        rows += _parallel_rows(self.parallel) if self.parallel else []
        return rows

    def _figures(self) -> Iterator[Figure | None]:
        bands = [Band("simulated, as planned", self.planned)] if self.planned else []
        if self.call and self.parallel:
            graph, timeline, _ = self.call.picture
            on_rank = replace(timeline, lanes=[(0,)] * len(graph.ops))
            bands.insert(0, Band("measured", Picture(graph, on_rank, [f"rank {self.parallel['rank']}"]), critical=()))
        if not self.runs:
            yield timeline_figure(*bands) if bands else None
            return
        run = self._main_run("report")
        on_cores = [Band("measured", run.picture)]
        if self.step_s and (simulated := run.simulated()):
            on_cores.append(Band("simulated", run.picture._replace(timeline=simulated)))
        if bands:
            on_cores = [Band("one run of the whole program on this rank", run.picture)]
        yield timeline_figure(*bands, *on_cores)
        yield memory_figure("Memory in tensors", on_cores)
        yield thread_figure(run.graph, run.costs.curves) if run.costs else None

    def __rich__(self) -> RenderableType:
        facts = self.to_dict()
        parts: list[RenderableType] = [plain(self._finding(facts), "bold")]
        if self.graphs and not self.parallel:
            parts += [
                table(("graph", "calls", "a call", "in eager", "scheduled"), [row.cells() for row in self.graphs]),
                "",
            ]
        parts.append(summary([*cause_rows(self.ran_eagerly, self.eager_costs_s), *self._rows(facts)]))
        if not self.runs:
            return Group(*parts, Figures(self._figures))
        rows = [
            (row["module"] or "-", row["type"], row["phase"], format_seconds(row["core_s"]), f"{row['share']:.0%}")
            for row in facts["costliest"]
        ]
        costliest = table(("costliest module", "operator", "phase", "core time", "share"), rows)
        drawn = draw_timeline((self.call or self._main_run("report")).picture)
        return Group(*parts, "", Figures(self._figures, [drawn]), "", costliest)

    def _repr_html_(self) -> str:
        return framed(self)

    def __repr__(self) -> str:
        output = io.StringIO()
        Console(file=output, width=120, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _gpu_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    raced = ", ".join(f"{arm} {format_seconds(seconds)}" for arm, seconds in facts["raced_s"].items())
    return [
        ("plan", f"{facts['plan']}, with {facts['ops_on_second_stream']} operators on the second stream"),
        ("CUDA graph", f"no: {facts['no_graph_because']}" if facts["no_graph_because"] else "yes"),
        ("peak memory", f"{format_bytes(facts['peak_bytes'])} of tensors"),
        *[("raced", raced)] * bool(raced),
    ]


def _parallel_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    features = {"shards_optimizer": "the optimizer is sharded", "shares_memory": "the ranks share memory"}
    in_use = [words for key, words in features.items() if facts.get(key)]
    rows = [("parallel", "; ".join(in_use))] if in_use else []
    if "buckets" in facts:
        deferred = ", updates deferred" * facts["defers_updates"]
        rows.append(
            ("all-reduces", f"{facts['buckets']}, with {facts['reordered_gradients']} gradients out of order{deferred}")
        )
    if gain := facts.get("simulated_gain_from_defer_updates"):
        rows.append(("defer_updates", f"True would give {gain:.2f}x this speed (simulated)"))
    for number, (layers, rank) in enumerate(zip(facts.get("stages", ()), facts.get("stage_ranks", ()), strict=True)):
        rows.append((f"stage {number}", f"{layers[0]}{f' to {layers[-1]}' * (len(layers) > 1)}, on rank {rank}"))
    if "bytes_by_server" in facts:
        mode = "asynchronous" if facts["asynchronous"] else "synchronous"
        rows.append(("servers", f"{mode}, holding {', '.join(map(format_bytes, facts['bytes_by_server']))}"))
    if facts.get("pushes"):
        rows.append(
            ("staleness", f"{facts['mean_staleness']:.1f} updates on average, {facts['max_staleness']:.1f} at most")
        )
    if facts.get("lost_workers"):
        rows.append(("lost workers", ", ".join(f"rank {rank}" for rank in facts["lost_workers"])))
    if "ops_by_rank" in facts:
        rows.append(
            ("operators", ", ".join(f"{count} on rank {rank}" for rank, count in enumerate(facts["ops_by_rank"])))
        )
    return rows
