"""Recognises the user's own communication with other ranks. It has to run as written, once, and in its order."""

import contextlib
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

OWN_GROUP = "opweave"  # Describes the process groups that the parallel strategies make for themselves.
_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "symm_mem")
_MODULES = tuple(
    f"torch.distributed.{name}" for name in ("distributed_c10d", "_functional_collectives", "nn.functional")
)
_WORDS = "reduce gather scatter broadcast all_to_all alltoall permute send recv barrier wait".split()  # noqa: SIM905
_traced_collectives: set[str] = set()


def is_collective_function(function: Any) -> bool:
    """Their modules also have functions that only describe a group, which a graph may hold."""
    is_theirs = inspect.isfunction(function) and function.__module__ in _MODULES
    return is_theirs and names_a_collective(function.__name__)


def names_a_collective(name: str) -> bool:
    return any(word in name for word in _WORDS)


def is_collective_operator(target: Any) -> bool:
    return isinstance(target, OpOverload | OpOverloadPacket) and str(target).partition(".")[0] in _NAMESPACES


def note_traced(collective: str) -> None:
    """From then on, the inputs of a graph may have a collective in their history."""
    _traced_collectives.add(collective)


def communication_obstacle(node: Node) -> str | None:
    if is_collective_operator(node.target):
        return f"it calls the collective {node.target}"
    if node.op == "output" and _traced_collectives and _has_output_apart_from_an_input(node):
        return "it follows a collective, and has an output whose gradient does not reach all of its inputs"
    return None


def _has_output_apart_from_an_input(output: Node) -> bool:
    """To autograd, each output of a scheduled graph depends on each input.

    A collective behind such an input would then run its backward function, but not on a rank that runs eagerly.
    """
    inputs = {_history_of(node) for node in output.graph.find_nodes(op="placeholder")} - {None}
    outputs = set(map(_history_of, output.all_input_nodes)) - {None}
    return any(not inputs <= _reached_from(start) for start in outputs)


def _history_of(node: Node) -> Any:
    return getattr(node.meta.get("example_value"), "grad_fn", None)


def _reached_from(start: torch.autograd.graph.Node) -> set[torch.autograd.graph.Node]:
    reached, waiting = {start}, [start]
    while waiting:
        for earlier, _ in waiting.pop().next_functions:
            if earlier is not None and earlier not in reached:
                reached.add(earlier)
                waiting.append(earlier)
    return reached


def collectives_started() -> int:
    """A number that grows whenever this process communicates on one of the user's process groups."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups = list(dist.distributed_c10d._world.pg_map)
    return sum(collectives_started_on(group) for group in groups if group.group_desc != OWN_GROUP)


def collectives_started_on(group: "dist.ProcessGroup") -> int:
    with contextlib.suppress(RuntimeError):  # Some backends keep no count.
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0
