"""Keeps what Python does round an operator that rejects the batch: its earlier changes, and its handlers.

A graph that raises makes none of the changes to Python's objects, and reaches no `except`. Where the whole call is one
graph of ours, such an operator is marked, and `undo.py` has eager repeat a call that fails there. Elsewhere a frame
cannot begin again, so the operator is a graph break.
"""

import math
from functools import partial
from typing import Any

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import TensorPropertySource
from torch.fx import Node

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful.changes import Changes, notes_on
from opweave.capture.dynamo.faithful.departure import DepartureError, Override
from opweave.capture.dynamo.faithful.handlers import has_handler
from opweave.capture.dynamo.obstacles import is_python_operator, untraced_python_in
from opweave.capture.dynamo.selections import depends_on_data
from opweave.capture.dynamo.substitutes import name_of
from opweave.capture.dynamo.undo import mark_for_undoing, size_bytes
from opweave.capture.record.custom_operators import is_custom_operator
from opweave.capture.rejections import checks_values

_FEW_WEIGHTS_BYTES = 256 << 10
_WIDE_TYPES = (torch.float32, torch.float64, torch.int64, torch.bool)  # A guard checks a changing number for these.
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)}
_LARGEST |= {dtype: torch.iinfo(dtype).max for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)}


def _create_proxy(can_undo: bool, original: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = original(tracer, *args, **kwargs)
    node, output = proxy.node, tracer.output_graph
    if not node.op.startswith("call"):
        return proxy
    if reason := untraced_python_in(node):  # Dynamo is about to run it on fake tensors.
        raise DepartureError(reason)
    if not may_reject(node):
        return proxy
    changes, is_handled = notes_on(output, Changes), has_handler(output.current_tx)
    if changes.to_settings and is_python_operator(node.target):
        raise DepartureError(f"it changes a Python object that the custom operator {node.target} may read")
    graph = output.root_tracer.graph
    if can_undo:
        has_effects = _are_worth_undoing(changes, graph) or _would_lose_work(graph) or _holds_unused_gradients(graph)
        if is_handled or has_effects:
            mark_for_undoing(node, graph, is_handled)
    elif is_handled:
        raise DepartureError(f"{name_of(node)}() may raise inside try or with, whose handler a graph would skip")
    elif changes.lasting:
        raise DepartureError(f"it changes a Python object before {name_of(node)}(), which may reject the batch")
    elif _would_lose_work(graph):
        raise DepartureError(f"it sets .grad or .data before {name_of(node)}(), which may reject the batch")
    return proxy


def may_reject(node: Node) -> bool:
    operands: list[Any] = []
    torch.fx.node.map_aggregate((node.args, node.kwargs), operands.append)
    examples = [operand.meta.get("example_value") for operand in operands if isinstance(operand, Node)]
    types = [example.dtype for example in examples if isinstance(example, torch.Tensor)]
    if not types:
        return False
    if is_custom_operator(node.target) or checks_values(name_of(node).partition(".")[0], types):
        return True
    if depends_on_data(examples):  # As `max()` does with an empty selection.
        return True
    has_boolean_scale = type(node.kwargs.get("alpha")) is bool
    return has_boolean_scale or any(_may_not_fit(operand, dtype) for operand in operands for dtype in set(types))


def _may_not_fit(operand: Any, dtype: torch.dtype) -> bool:
    """A kernel refuses a number that its type cannot hold. The fake tensors of a trace accept any."""
    if isinstance(operand, Node):
        source = getattr(operand.meta.get("grapharg"), "source", None)
        is_number = isinstance(operand.meta.get("example_value"), torch.SymInt | torch.SymFloat)
        is_changing_number = is_number and source is not None and not isinstance(source, TensorPropertySource)
        return is_changing_number and dtype not in _WIDE_TYPES
    if type(operand) is complex:
        return not dtype.is_complex
    return type(operand) in (int, float) and _LARGEST.get(dtype, math.inf) < abs(operand) < math.inf


def _are_worth_undoing(changes: Changes, graph: torch.fx.Graph) -> bool:
    """A log's entry is not worth copying many weights and their state, from an earlier update, on every call."""
    updated = {parameter for step in _calls_of(effects.step, graph) for parameter in step.all_input_nodes}
    updated_bytes = sum(map(size_bytes, filter(torch.is_tensor, (node.meta["example_value"] for node in updated))))
    return changes.in_all > (changes.to_lists if updated_bytes > _FEW_WEIGHTS_BYTES else 0)


def _would_lose_work(graph: torch.fx.Graph) -> bool:
    """A failed program sets no `.grad` and no `.data`."""
    return bool(_calls_of(effects.assign_data, graph)) or _has_accumulated(graph)


def _holds_unused_gradients(graph: torch.fx.Graph) -> bool:
    """Before any update, taking a call back is cheap, and leaves the gradients for a handler to look at."""
    return bool(_calls_of(effects.backward, graph)) and not _calls_of(effects.step, graph)


def _has_accumulated(graph: torch.fx.Graph) -> bool:
    """Whether a backward pass has left gradients that the next call would add to."""
    passes, zeroings = _calls_of(effects.backward, graph), _calls_of(effects.zero_gradients, graph)
    return bool(passes) and not any(zeroing < passes[0] or zeroing > passes[-1] for zeroing in zeroings)


def _calls_of(effect: Any, graph: torch.fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=effect))


def overrides(can_undo: bool) -> tuple[Override, ...]:
    return ((SubgraphTracer, "create_proxy", partial(_create_proxy, can_undo)),)
