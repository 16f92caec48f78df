"""Dynamo traces a backward function, and a checkpoint's recomputation, with the values of the forward pass.

Eager reads them when the backward pass runs. So such code stays out of the graph if the trace goes on to change what it
has read, or if the caller could: when the backward pass is the caller's, and the user's code has read a setting.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, NewGlobalVariable, VariableTracker
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable, CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful.changes import Changes, notes_on
from opweave.capture.dynamo.faithful.departure import DepartureError, Override
from opweave.capture.dynamo.faithful.overriding import replaced
from opweave.capture.dynamo.faithful.restarts import trace_again
from opweave.capture.dynamo.obstacles import is_python_operator
from opweave.capture.dynamo.watched_values import WatchedValues
from opweave.capture.places import is_own_code, users_line

_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, type, torch.nn.Module)
_CONTAINERS = (dict, list, set)
_CHANGED = "a Python value changes between the forward pass and the backward function or checkpoint that reads it"
_changing: WeakKeyDictionary[types.CodeType, bool] = WeakKeyDictionary()  # Frames in which that has happened.


@dataclass(eq=False)
class _Reads:
    """Of one backward function or checkpoint."""

    names: set[str] = field(default_factory=set)
    holders: dict[int, Any] = field(default_factory=dict)  # Dynamo's variables for objects, containers and cells.
    scopes: dict[int, dict[str, Any]] = field(default_factory=dict)  # The globals of the user's own functions.
    setting: str = ""  # The first that the user's own code has read from outside the call.
    cells: set[str] = field(default_factory=set)
    entries: dict[tuple[int, str], Any] = field(default_factory=dict)

    def entries_in(self, side_effects: Any) -> dict[tuple[int, str], Any]:
        """Of the dictionaries that the trace has changed. A module's own are read without an instruction."""
        found: dict[tuple[int, str], Any] = {}
        for table in side_effects.id_to_variable.values():
            if isinstance(table, ConstDictVariable) and table.source and side_effects.is_modified(table):
                items = {key.vt.as_python_constant(): item for key, item in table.items.items() if _is_of(key.vt, str)}
                found |= {(id(table), name): items[name] for name in self.names & items.keys()}
        return found

    def have_other_entries(self, side_effects: Any) -> bool:
        return any(item is not self.entries.get(key) for key, item in self.entries_in(side_effects).items())


@dataclass
class _Pending:
    reads: list[_Reads] = field(default_factory=list)
    has_changed: bool = False  # Something that one of them has read.
    changes_at_operator: int | None = None  # At the first custom operator, whose Python may read anything.

    def are_stale(self, output: Any) -> bool:
        return self.has_changed or any(reads.have_other_entries(output.side_effects) for reads in self.reads)

    def are_assigned_after_break(self, frame: Any) -> bool:
        rest = frame.instructions[frame.indexof.get(frame.current_instruction, 0) :]
        assigned = {instruction.argval for instruction in rest if instruction.opname == "STORE_DEREF"}
        return any(reads.cells & assigned for reads in self.reads)

    def is_operator_stale(self, output: Any) -> bool:
        return self.changes_at_operator not in (None, notes_on(output, Changes).to_settings)


def _trace_reading(is_whole: bool, original: Any, operator: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    output, reads = tx.output, _Reads()
    if not torch.is_grad_enabled():
        return original(operator, tx, args, kwargs)
    if output.root_tx.f_code in _changing:
        raise DepartureError(_CHANGED)
    backward = getattr(operator, "bwd_fn", None)
    has_begun, step = backward is None, InstructionTranslatorBase.step

    def step_and_note(frame: Any) -> Any:
        nonlocal has_begun
        has_begun = has_begun or frame.f_code.co_name == getattr(backward, "__code__", frame.f_code).co_name
        if not has_begun or frame.instruction_pointer is None:
            return step(frame)
        instruction, owner = frame.instructions[frame.instruction_pointer], frame.stack[-1] if frame.stack else None
        goes_on = step(frame)
        _note(reads, frame, instruction, owner)
        return goes_on

    with replaced(InstructionTranslatorBase, "step", step_and_note):
        result = original(operator, tx, args, kwargs)
    if reads.setting and not is_whole:
        raise DepartureError(_read_late(reads))
    reads.entries = reads.entries_in(output.side_effects)
    notes_on(output, _Pending).reads.append(reads)
    return result


def _note(reads: _Reads, frame: Any, instruction: Any, owner: Any) -> None:
    kind, name = instruction.opname, instruction.argval
    if isinstance(name, str) and kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_CONST"):
        reads.names.add(name)
    cell = frame.symbolic_locals.get(name) if kind == "LOAD_DEREF" else None
    if cell is not None:
        reads.cells.add(name)
    value = next((item for item in frame.stack[:-3:-1] if type(item).__name__ != "NullVariable"), None)
    is_own = is_own_code(frame.f_code.co_filename)
    if not isinstance(value, VariableTracker) or not (value.is_realized() or kind.startswith("LOAD")):
        return
    value = value.realize() if is_own or value.is_realized() or _is_of(value, torch.nn.Module) else None
    holders = [item for item in (cell, value) if item is not None and not item.is_tensor()]
    reads.holders |= {id(holder): holder for holder in holders}
    if not is_own or _is_of(value, _CODE) or callable(vars(value).get("value")):
        if is_own and kind == "LOAD_GLOBAL":
            reads.scopes[id(frame.f_globals)] = frame.f_globals
        return
    is_attribute = kind == "LOAD_ATTR" and _has_settings(owner.realize(), value)
    is_shared = getattr(value, "source", None) is not None and _is_of(value, _CONTAINERS)
    if kind == "LOAD_GLOBAL" or getattr(cell, "source", None) or is_attribute or is_shared:
        line = users_line([(frame.f_code.co_filename, frame.lineno)])
        reads.setting = reads.setting or f"{name if isinstance(name, str) else 'a container'} ({line})"


def _has_settings(owner: Any, value: Any) -> bool:
    """A module's tensors are watched instead."""
    if _is_of(owner, types.ModuleType):
        return is_own_code(getattr(owner.value, "__file__", None) or "<frozen>")
    if owner.is_tensor() or isinstance(owner, AutogradFunctionContextVariable):
        return False
    return owner.source is not None and not (_is_of(owner, torch.nn.Module) and value.is_tensor())


def _is_of(variable: Any, kinds: Any) -> bool:
    try:
        return issubclass(variable.python_type() if variable.is_realized() else variable.peek_type(), kinds)
    except NotImplementedError:
        return kinds is _CODE  # Such as a method that Dynamo has not looked up yet.


def _read_late(reads: _Reads) -> str:
    return f"a backward function or checkpoint reads {reads.setting}, which may change before backward()"


def _store_attribute(original: Any, side_effects: Any, holder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    pending = notes_on(InstructionTranslator.current_tx().output, _Pending)
    for reads in pending.reads:
        is_held = id(holder.realize()) in reads.holders or isinstance(holder, NewGlobalVariable)
        pending.has_changed |= is_held and (name in reads.names or name == "cell_contents")
    return original(side_effects, holder, name, *args, **kwargs)


def _change_value(original: Any, side_effects: Any, holder: Any) -> Any:
    pending = notes_on(InstructionTranslator.current_tx().output, _Pending)
    pending.has_changed |= _is_of(holder, _CONTAINERS) and any(id(holder) in reads.holders for reads in pending.reads)
    return original(side_effects, holder)


def _create_proxy(original: Any, tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    output = tracer.output_graph
    pending = notes_on(output, _Pending)
    if target is effects.backward or target is torch.autograd.grad:
        if pending.are_stale(output) or pending.is_operator_stale(output):
            _changing[output.root_tx.f_code] = True
            trace_again()
    elif is_python_operator(target) and torch.is_grad_enabled():
        if output.root_tx.f_code in _changing:
            raise DepartureError(_CHANGED)
        if pending.changes_at_operator is None:
            pending.changes_at_operator = notes_on(output, Changes).to_settings
    return original(tracer, kind, target, *args, **kwargs)


def _finish_graph(has_backward: bool, original: Any, output: Any, module: Any, *args: Any) -> Callable[..., Any]:
    pending = notes_on(output, _Pending)
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if effects.touches_gradients(module) or not any(getattr(result, "requires_grad", False) for result in results):
        return original(output, module, *args)  # type: ignore[no-any-return]
    is_cut_short = output.compile_subgraph_reason.graph_break and pending.are_assigned_after_break(output.root_tx)
    if is_cut_short or pending.are_stale(output) or (has_backward and pending.is_operator_stale(output)):
        _changing[output.root_tx.f_code] = True
        trace_again()
    if has_backward or not pending.reads:
        return original(output, module, *args)  # type: ignore[no-any-return]
    watched = WatchedValues()
    for reads in pending.reads:
        if reads.setting:
            DepartureError(_read_late(reads)).break_graph()
        _watch(reads, watched)
    return watched.around(original(output, module, *args))


def watches_values(output: Any) -> bool:
    """For a backend: whether its function may be wrapped, to check what the backward pass reads."""
    return not effects.touches_gradients(output) and bool(notes_on(output, _Pending).reads)


def _watch(reads: _Reads, watched: WatchedValues) -> None:
    for holder in reads.holders.values():
        if holder.source is not None and _is_of(holder, torch.nn.Module) and hasattr(holder, "value"):
            install_guard(holder.source.make_guard(GuardBuilder.ID_MATCH))
            watched.add_module(holder.value, reads.names)
    for scope in reads.scopes.values():
        watched.add_globals(scope, reads.names)


def overrides(is_whole: bool, has_backward: bool) -> tuple[Override, ...]:
    """`is_whole` if a front end of ours can still choose pieces; `has_backward` if it adds the backward pass itself."""
    return (
        (AutogradFunctionApplyVariable, "call_function", partial(_trace_reading, is_whole)),
        (CheckpointHigherOrderVariable, "_call_function", partial(_trace_reading, is_whole)),
        (SideEffects, "store_attr", _store_attribute),
        (SideEffects, "mutation", _change_value),
        (SubgraphTracer, "create_proxy", _create_proxy),
        (OutputGraph, "call_user_compiler", partial(_finish_graph, has_backward)),
    )
