"""Fold device work that ran on into the next step.

    host    |step 1     |step 2     |            host    |step       |
    device       [a  b  |c]  [a  b  |c]    -->   device  |c]  [a  b  |

In a loop, that work overlaps the start of the next step and does not lengthen this one. So it moves to the front
of its stream, where it stands for the previous step's. Every kernel still appears once, and as few move as possible.
"""

from opweave.formats.torch_trace.step_graph import StepGraph, TraceOp

_NEGLIGIBLE = 0.01  # Of the step.


def finish_times(nodes: list[TraceOp]) -> dict[TraceOp, int]:
    finish: dict[TraceOp, int] = {}
    for node in nodes:
        finish[node] = node.length + max((finish[other] for other in node.after), default=0)
    return finish


def fold_overhang(graph: StepGraph) -> list[TraceOp]:
    """Returns the nodes that moved."""
    step, finish = graph.step, finish_times(graph.nodes)
    if max(finish.values(), default=0) <= (1 + _NEGLIGIBLE) * step.length:
        return []
    late = {node for node in graph.nodes if node.work and node.end > step.end and finish[node] > step.length}
    for node in reversed(graph.nodes):
        if node not in late:
            late.difference_update(node.after)  # What this step still needs must stay.
    moved = [node for node in graph.nodes if node in late]
    for node in moved:
        node.after = [other for other in node.after if other in late]
    last_moved = {node.lane: node for node in moved}
    for waiter, lane in [*graph.backlog_waits, *((graph.queues[lane][0], lane) for lane in last_moved)]:
        if lane in last_moved and waiter not in late and last_moved[lane] not in waiter.after:
            waiter.after.append(last_moved[lane])
    graph.nodes = moved + [node for node in graph.nodes if node not in late]
    return moved
