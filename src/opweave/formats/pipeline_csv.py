"""PyTorch's pipeline schedule CSV: a row per rank, and a cell such as 1F0 for stage, action and micro-batch.

Only computing is written and read. A cell never holds a delimiter, save the semicolon of an overlapped pair, so a row
is split at all that spreadsheets use, and no dialect has to be guessed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.schedule import Action, Schedule
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.spreadsheet import line_list, quoted
from opweave.formats.text import decode_text

_MAX_BYTES = 32 * 2**20
_COMPUTE = re.compile(r"([0-9]{1,9})([FIWB])([0-9]{1,9})")
_OTHER = re.compile(r"[0-9]{1,9}(?:(?:SEND|RECV)_[FB][0-9]{1,9}|UNSHARD|RESHARD|REDUCE_GRAD)")
_OVERLAP = re.compile(r"\(([^()]{1,200})\) ?OVERLAP_F_B", re.IGNORECASE)
_LABEL = re.compile(r"(?:(?:PP)?[_-]?(?:RANK|DEVICE|GPU)[_-]?)?[0-9]{1,9}:?")
_DELIMITER = re.compile(r"[,;\t|]")
_DECORATION = re.compile('\x1b\\[[0-9;]*m|=(?=")|["\'\u2018\u2019\u201c\u201d\ufeff\u200b\u200e\u200f\u2060]')
_IDLE = ("", "NONE", "-")
_WORDS = {"F": "forward", "I": "input gradient", "W": "weight gradient", "B": "backward"}


@dataclass(frozen=True)
class ScheduleFile:
    devices: tuple[int, ...]  # By stage.
    actions: tuple[tuple[Action, ...], ...]  # By rank.
    microbatches: int
    notes: list[str]


def encode_pipeline_csv(schedule: Schedule) -> bytes:
    return "".join(",".join(action.name for action in own) + "\n" for own in schedule.actions).encode()


def read_pipeline_csv(path: FilePath) -> ScheduleFile:
    with blamed_on(path):
        return parse_pipeline_csv(read_bytes(path, _MAX_BYTES))


def parse_pipeline_csv(data: bytes) -> ScheduleFile:
    """The result holds every action once. It may still deadlock."""
    text = decode_text(data)
    if text is None:
        raise OpweaveError("This is not a text file. Save the schedule as CSV.")
    rows: list[list[Action]] = []
    places: dict[Action, str] = {}
    ranks: dict[int, int] = {}
    skipped = []
    for line, content in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        content = _DECORATION.sub("", content).strip()
        cells = list(_cells(content))
        if content.startswith(("#", "//")) or not any(_COMPUTE.fullmatch(c) or _OTHER.fullmatch(c) for _, c in cells):
            skipped += [line] * bool(cells)
            continue
        rows.append([])
        for action, place in _actions(cells, line):
            if action in places:
                raise OpweaveError(f"{place}: {action.name} is repeated from {places[action]}. Remove one.")
            if (rank := ranks.setdefault(action.stage, len(rows) - 1)) != len(rows) - 1:
                raise OpweaveError(
                    f"{place}: stage {action.stage} is on two ranks, {rank} and {len(rows) - 1}. "
                    "Give each rank one row, with all the actions of its stages."
                )
            places[action] = place
            rows[-1].append(action)
        if not rows[-1]:
            raise OpweaveError(f"line {line}: rank {len(rows) - 1} computes nothing. Give it a stage, or remove it.")
    if not rows:
        raise OpweaveError("No actions were found. A schedule has a row per rank, with cells such as 0F0, 0I0 and 0W0.")
    stages, microbatches = max(ranks) + 1, max(action.microbatch for action in places) + 1
    _check_complete(places, stages, microbatches)
    split = {action for action in places if action.kind == "B" and action._replace(kind="W") in places}
    notes = ["In this schedule a B that has a W is read as the input gradient alone."] * bool(split)
    notes += ["The schedule's overlapped actions are timed one after the other."] * bool(_OVERLAP.search(text))
    if skipped:
        notes.append(f"The schedule's titles and comments are ignored ({line_list(skipped)}).")
    actions = tuple(tuple(each._replace(kind="I") if each in split else each for each in row) for row in rows)
    return ScheduleFile(tuple(ranks[stage] for stage in range(stages)), actions, microbatches, notes)


def _cells(content: str) -> Iterator[tuple[int, str]]:
    """The filled cells of a line in upper case, each with its column."""
    content = _OVERLAP.sub(lambda pair: _DELIMITER.sub(" ", pair[1]), content).upper()
    for column, cell in enumerate(_DELIMITER.split(content), 1):
        words = cell.split()
        if len(words) > 1 and any(map(_COMPUTE.fullmatch, words)):
            yield from ((column, word) for word in words)
        elif (joined := "".join(words)) not in _IDLE:
            yield column, joined


def _actions(cells: list[tuple[int, str]], line: int) -> Iterator[tuple[Action, str]]:
    for number, (column, cell) in enumerate(cells):
        place = f"line {line}, cell {column}"
        if match := _COMPUTE.fullmatch(cell):
            yield Action(cast(Literal["F", "I", "W", "B"], match[2]), int(match[1]), int(match[3])), place
        elif not _OTHER.fullmatch(cell) and not (number == 0 and _LABEL.fullmatch(cell)):
            raise OpweaveError(
                f"{place}: {quoted(cell)} is no action. Write the stage, then F, I, W or B, then the micro-batch: 1F0."
            )


def _check_complete(places: dict[Action, str], stages: int, microbatches: int) -> None:
    """It stops at the first gap, so an absurd number in a cell costs nothing."""
    for stage in range(stages):
        for microbatch in range(microbatches):
            forward, inputs, weights, both = (Action(kind, stage, microbatch) for kind in ("F", "I", "W", "B"))
            if inputs in places and both in places:
                raise OpweaveError(
                    f"{places[both]}: {both.name} repeats the work of {inputs.name} at {places[inputs]}. "
                    "Keep B, or I and W."
                )
            needed = [forward] if both in places else [forward, inputs, weights]
            if inputs not in places and weights not in places:
                needed = [forward, both]
            for action in needed:
                if action not in places:
                    raise OpweaveError(
                        f"{action.name} is missing: stage {stage} has no {_WORDS[action.kind]} for micro-batch "
                        f"{microbatch}. Each of the {stages:,} stages needs F, and then B or I and W, "
                        f"for each of the {microbatches:,} micro-batches."
                    )
