"""The one checker for all plans. It shares no logic with the planners or the simulator."""

from opweave.core.cluster import Cluster
from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.core.units import format_bytes


def check_plan(graph: Graph, plan: Plan, topology: Topology, memory_limit_bytes: int | None = None) -> None:
    """Raise `InvalidPlanError` unless the plan runs each operator once, on real cores, and can finish.

    All cores follow one sequence, so a sequence that respects the edges cannot deadlock.
    Memory is counted along that sequence.
    """
    position = _check_order(graph, plan)
    known_cores = {*topology.whole, *topology.spares}
    for lane in set(plan.lanes):
        if not lane or len(set(lane)) != len(lane) or not known_cores.issuperset(lane):
            raise InvalidPlanError(f"The {plan.made_by} plan uses cores {lane}, but there are {len(topology.cores)}.")
    if memory_limit_bytes is not None:
        _check_memory(graph, plan, position, memory_limit_bytes)


def check_placement(graph: Graph, costs: Costs, plan: Plan, cluster: Cluster) -> None:
    """The same for a cluster, where kinds, colocation and each device's memory must also hold.

    A buffer lives on its producer's device, and is counted along the plan's sequence.
    """
    position = _check_order(graph, plan)
    used_bytes = [0] * len(cluster.devices)
    first_of_group: dict[str, int] = {}
    for number, (op, seconds, lane) in enumerate(zip(graph.ops, costs.seconds, plan.lanes, strict=True)):
        if len(lane) != 1 or not 0 <= lane[0] < len(used_bytes):
            raise InvalidPlanError(f"The {plan.made_by} plan uses devices {lane}, but there are {len(used_bytes)}.")
        device = cluster.devices[lane[0]]
        if not isinstance(seconds, float | int) and device.kind not in seconds:
            raise InvalidPlanError(f"The {plan.made_by} plan puts {op.name} on {device.name}, which cannot run it.")
        if op.colocate and plan.lanes[first := first_of_group.setdefault(op.colocate, number)] != lane:
            raise InvalidPlanError(f"The {plan.made_by} plan parts {op.name} from {graph.ops[first].name}.")
        used_bytes[lane[0]] += op.memory_bytes
    peak_bytes = _peaks_by_device(graph, plan, position, used_bytes)
    for device, size_bytes in zip(cluster.devices, peak_bytes, strict=True):
        if size_bytes > device.memory_bytes:
            raise InvalidPlanError(
                f"The {plan.made_by} plan needs {format_bytes(size_bytes)} on {device.name}, "
                f"which has {format_bytes(device.memory_bytes)}."
            )


def _peaks_by_device(graph: Graph, plan: Plan, position: list[int], held_bytes: list[int]) -> list[int]:
    changes = []  # (2 x place, or one more for its end; device; bytes)
    for buffer in graph.buffers:
        device = plan.lanes[buffer.producer][0]
        changes.append((2 * position[buffer.producer], device, buffer.size_bytes))
        if not buffer.kept:
            last = max([position[op] for op in (buffer.producer, *buffer.users)])
            changes.append((2 * last + 1, device, -buffer.size_bytes))
    live_bytes, peak_bytes = list(held_bytes), list(held_bytes)
    for _, device, change in sorted(changes):
        live_bytes[device] += change
        peak_bytes[device] = max(peak_bytes[device], live_bytes[device])
    return peak_bytes


def _check_order(graph: Graph, plan: Plan) -> list[int]:
    """Returns each operator's position."""
    count = len(graph.ops)
    if len(plan.lanes) != count or sorted(plan.order) != list(range(count)):
        raise InvalidPlanError(f"The {plan.made_by} plan does not run each of the {count} operators exactly once.")
    position = [0] * count
    for place, number in enumerate(plan.order):
        position[number] = place
    for number, op in enumerate(graph.ops):
        for needed in op.inputs + op.after:
            if position[needed] >= position[number]:
                raise InvalidPlanError(
                    f"The {plan.made_by} plan runs {op.name} before {graph.ops[needed].name}, which it needs."
                )
    for earlier, later in plan.holds:
        if not (0 <= earlier < count and 0 <= later < count and position[earlier] < position[later]):
            raise InvalidPlanError(
                f"The {plan.made_by} plan holds operator {later} for {earlier}, which would deadlock."
            )
    return position


def _check_memory(graph: Graph, plan: Plan, position: list[int], limit_bytes: int) -> None:
    taken, returned = [0] * len(position), [0] * len(position)
    for buffer in graph.buffers:
        taken[position[buffer.producer]] += buffer.size_bytes
        if not buffer.kept:
            returned[max(position[op] for op in (buffer.producer, *buffer.users))] += buffer.size_bytes
    live_bytes = graph.resident_bytes
    for place, number in enumerate(plan.order):
        live_bytes += taken[place]
        if live_bytes > limit_bytes:
            raise InvalidPlanError(
                f"The {plan.made_by} plan needs {format_bytes(live_bytes)} at {graph.ops[number].name}, "
                f"but the limit is {format_bytes(limit_bytes)}."
            )
        live_bytes -= returned[place]
