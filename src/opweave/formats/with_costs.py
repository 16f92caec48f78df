"""Give a graph the times that another file measured, matching operators by name."""

from msgspec.structs import replace

from opweave.core.errors import OpweaveError
from opweave.core.estimates import ESTIMATE_NOTE
from opweave.formats.records import FileOp, GraphFile


def with_costs(graph: GraphFile, costs: GraphFile) -> GraphFile:
    """Edges and constraints stay those of `graph`. An operator that `costs` lacks did not run, and costs nothing."""
    if costs.source.times == "estimated":
        raise OpweaveError(f"the costs ({costs.source.kind}) hold no measured times: give a trace or a profile")
    measured = {op.name: op for op in costs.ops}
    names = {op.name for op in graph.ops}
    matched = len(names & measured.keys())
    if not matched:
        raise OpweaveError(
            f"no operator of the graph ({_first_names(graph)}) has the name of one in the costs "
            f"({_first_names(costs)}): record them from the same model"
        )
    total_s = sum(map(_fastest_s, costs.ops))
    unmatched_s = sum(_fastest_s(op) for op in costs.ops if op.name not in names)
    note = (
        f"Times were measured for {matched:,} of {len(graph.ops):,} operators; the others did not run and cost 0. "
        f"{unmatched_s / total_s if total_s else 0:.1%} of the measured time matches no operator."
    )
    source = replace(
        graph.source,
        times="measured",
        counts=costs.source.counts | graph.source.counts,
        notes=[*(other for other in graph.source.notes if other != ESTIMATE_NOTE), note],
    )
    steps = max(len(op.samples_s) for op in costs.ops)
    not_run = FileOp(name="", seconds=0.0, samples_s=[0.0] * steps)
    ops = [_costed(op, measured.get(op.name, not_run)) for op in graph.ops]
    return replace(graph, source=source, profile=replace(graph.profile, step_s=costs.profile.step_s), ops=ops)


def _costed(op: FileOp, measured: FileOp) -> FileOp:
    seconds: float | dict[str, float] = _fastest_s(measured)
    if isinstance(op.seconds, dict):
        by_kind = measured.seconds if isinstance(measured.seconds, dict) else {}
        seconds = {kind: by_kind.get(kind, _fastest_s(measured)) for kind in op.seconds}
    return replace(
        op,
        seconds=seconds,
        samples_s=list(measured.samples_s),
        seconds_by_threads=dict(measured.seconds_by_threads),
        output_bytes=measured.output_bytes or op.output_bytes,
        ran_on=measured.ran_on,
    )


def _fastest_s(op: FileOp) -> float:
    return min(op.seconds.values(), default=0.0) if isinstance(op.seconds, dict) else op.seconds


def _first_names(file: GraphFile) -> str:
    return ", ".join([*(repr(op.name) for op in file.ops[:2]), "..."])
