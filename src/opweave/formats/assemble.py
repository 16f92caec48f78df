"""Checks what a reader found, and sorts it into a Graph."""

from dataclasses import dataclass
from itertools import islice

from msgspec.structs import asdict

from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph, Op
from opweave.core.ordering import CycleError, positions_in, topological_order
from opweave.formats.limits import MAX_OPS, MAX_QUANTITY
from opweave.formats.problems import suggestion
from opweave.formats.records import FileOp, GraphFile, Profile

_SIZES = ("output_bytes", "parameter_bytes", "memory_bytes", "saved_bytes", "saved_for_weight_bytes", "gpu_share")
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Workload:
    """One step, as read from a file."""

    graph: Graph
    costs: Costs
    file: GraphFile  # Its `ops` are in the graph's order.

    @property
    def unphased(self) -> set[int]:
        """The operators whose file gives no phase. The graph counts them as forward."""
        return {number for number, op in enumerate(self.file.ops) if op.phase is None}


def assemble(file: GraphFile) -> Workload:
    """Operators keep the file's order, except that each comes after what it needs."""
    if not 0 < len(file.ops) <= MAX_OPS:
        raise OpweaveError(f"There are {len(file.ops):,} operators; a graph has from 1 to {MAX_OPS:,}.")
    _check_profile(file.profile)
    numbers: dict[str, int] = {}
    for number, op in enumerate(file.ops):
        if not op.name:
            raise OpweaveError(f"Operator {number + 1} has an empty name.")
        if numbers.setdefault(op.name, number) != number:
            raise OpweaveError(f"Duplicate name: operators {numbers[op.name] + 1} and {number + 1} are {op.name!r}.")
        _check_quantities(op)
    needs = [_needs(op, numbers) for op in file.ops]
    records = file.ops
    if any(needed and max(needed) >= number for number, needed in enumerate(needs)):
        order = _sorted(needs, records)
        position = positions_in(order)
        records = [records[number] for number in order]
        needs = [[position[earlier] for earlier in needs[number]] for number in order]
    seconds = tuple([op.seconds if not isinstance(op.seconds, dict) else _by_kind(op.seconds, op) for op in records])
    graph = Graph(tuple([_op(record, needed) for record, needed in zip(records, needs, strict=True)]))
    return Workload(graph, Costs(seconds=seconds), GraphFile(source=file.source, profile=file.profile, ops=records))


def _op(record: FileOp, needed: list[int]) -> Op:
    sizes = [None if isinstance(item, str) or item.bytes is None else round(item.bytes) for item in record.inputs]
    return Op(
        record.name,
        record.type,
        record.phase or "forward",
        tuple(needed[: len(sizes)]),
        tuple(needed[len(sizes) :]),
        record.layer,
        output_bytes=round(record.output_bytes),
        parameter_bytes=round(record.parameter_bytes),
        input_bytes=tuple(sizes) if sizes.count(None) < len(sizes) else (),
        memory_bytes=round(record.parameter_bytes if record.memory_bytes is None else record.memory_bytes),
        colocate=str(record.colocate),
    )


def _by_kind(seconds: dict[str, float], op: FileOp) -> dict[str, float]:
    folded = {kind.lower(): time_s for kind, time_s in seconds.items()}
    if not folded or len(folded) < len(seconds):
        raise OpweaveError(f"The seconds of {op.name!r} must name at least one kind of device, and each only once.")
    return folded


def _check_quantities(op: FileOp) -> None:
    quantities = [("seconds", op.seconds)] if not isinstance(op.seconds, dict) else []
    for field in ("seconds", "seconds_by_threads"):
        if (table := getattr(op, field)) and isinstance(table, dict):
            quantities += [(field, value) for value in table.values()]
    quantities += [(field, value) for field in _SIZES if (value := getattr(op, field))]
    quantities += [("samples_s", value) for value in op.samples_s]
    quantities += [("input bytes", item.bytes) for item in op.inputs if not isinstance(item, str) and item.bytes]
    for field, value in quantities:
        if not 0 <= value <= MAX_QUANTITY:
            problem = "negative" if value < 0 else "too large" if value > 0 else "NaN, not a number"
            raise OpweaveError(f"Operator {op.name!r} has {field} {value:g}, which is {problem}.")


def _check_profile(profile: Profile) -> None:
    times = [("step_s", profile.step_s), ("between_calls_s", profile.between_calls_s)]
    for field, value in (*times, *(("calls_s", value) for value in profile.calls_s)):
        if value is not None and not 0 <= value <= MAX_QUANTITY:
            raise OpweaveError(f"The profile has {field} {value:g}, which is not a possible time.")
    counts = [("accumulate", profile.accumulate, 1), ("batch_size", profile.batch_size, 0)]
    if profile.memory:
        counts += [(field, size, 0) for field, size in asdict(profile.memory).items()]
    for field, count, least in counts:
        if count is not None and not least <= count <= MAX_QUANTITY:
            raise OpweaveError(f"The profile has {field} {count}, which is not a possible count.")


def _needs(op: FileOp, numbers: dict[str, int]) -> list[int]:
    names = [item if isinstance(item, str) else item.op for item in op.inputs] + op.after
    try:
        return [numbers[name] for name in names]
    except KeyError as error:
        name = error.args[0]
        raise OpweaveError(
            f"Operator {op.name!r} has the unknown input {name!r}.{suggestion(name, islice(numbers, 5000))}"
        ) from None


def _sorted(needs: list[list[int]], ops: list[FileOp]) -> list[int]:
    try:
        return topological_order(needs)
    except CycleError as error:
        names = [repr(ops[number].name) for number in error.cycle]
        shown = names[:_NAMES_SHOWN]
        if len(names) > _NAMES_SHOWN:
            shown.append(f"{len(names) - _NAMES_SHOWN} more")
        raise OpweaveError(f"The operators form a cycle: {' -> '.join([*shown, names[0]])}.") from None
