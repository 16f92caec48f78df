"""Lets a function append to a list that grows from call to call. Dynamo would guard its length, and trace every call.

A list counts as a log once a trace has appended to it and a later trace finds it longer; a bounded deque, at once.
"""

import dataclasses
import operator
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import BuiltinVariable, ListVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable
from torch._dynamo.variables.misc import GetAttrVariable
from torch._guards import ChainedSource, GuardSource

from opweave.capture.dynamo.faithful.departure import CONTAINER_METHODS, Args, DepartureError, Kwargs, Override
from opweave.capture.dynamo.faithful.restarts import trace_again

# By the traced function, and then by source: the length at which a trace first appended to the list.
_appended_at: WeakKeyDictionary[CodeType, dict[str, int]] = WeakKeyDictionary()
_held_back: dict[int, dict[int, list[Any]]] = {}  # By thread.
_FIRST_ITEMS = "opweave_first_items"  # An attribute of Dynamo's OutputGraph.


class EndOf:
    """Dynamo writes a changed list back with `old[:] = new`. Done to this, that extends the log."""

    def __init__(self, log: Any) -> None:
        self._log = log

    def __setitem__(self, _: slice, items: list[Any]) -> None:
        if (held_back := _held_back.get(threading.get_ident())) is None:
            self._log.extend(items)
        else:
            held_back.setdefault(id(self._log), []).extend(items)


@contextmanager
def holding_back_appends() -> Iterator[dict[int, list[Any]]]:
    """For a dry call. It gives the items by the list's id. Taking them out later could drop another thread's."""
    items = _held_back.setdefault(threading.get_ident(), {})
    try:
        yield items
    finally:
        del _held_back[threading.get_ident()]


@dataclasses.dataclass(frozen=True)
class EndSource(ChainedSource):
    @property
    def guard_source(self) -> GuardSource:
        return GuardSource.TEMP_LOCAL

    @property
    def _name_template(self) -> str:
        return "end_of({0})"

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, EndOf.__name__))
        codegen(self.base)
        codegen.extend_output(create_call_function(1, False))


class LogVariable(VariableTracker):
    """It can be appended to and passed on. Any other use is a graph break."""

    def __init__(self, kind: type, end: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind, self.end = kind, end

    def python_type(self) -> type:
        return self.kind

    def var_getattr(self, tx: Any, name: str) -> Any:
        return GetAttrVariable(self, name)

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in ("append", "extend"):
            _refuse_to_read()
        return self.end.call_method(tx, name, args, kwargs)


def _refuse_to_read(*_: Any, **__: Any) -> NoReturn:
    DepartureError("it reads a list that grows from call to call").break_graph()


for _method in (*CONTAINER_METHODS, "bool_impl", "richcompare_impl", "repr_impl", "str_impl", "unpack_var_sequence"):
    setattr(LogVariable, _method, _refuse_to_read)


def _wrap_object(original: Any, builder: Any, value: Any) -> Any:
    if type(value) not in (list, deque):
        return original(builder, value)
    output, source = builder.tx.output, builder.source
    earlier_length = _appended_at.get(output.root_tx.f_code, {}).get(source.name)
    if earlier_length is None or (len(value) == earlier_length and getattr(value, "maxlen", None) is None):
        return original(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    end = output.side_effects.track_mutable([], ListVariable([], source=EndSource(source)))
    return output.side_effects.track_mutable(value, LogVariable(type(value), end, source=source))


def _call_list_method(original: Any, sequence: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name in ("append", "extend") and sequence.source is not None:
        lengths = _appended_at.setdefault(tx.output.root_tx.f_code, {})
        lengths.setdefault(sequence.source.name, len(sequence.items))
        if isinstance(sequence, DequeVariable) and not sequence.maxlen.is_constant_none():
            tx.speculation_log.clear()  # The next trace may take another way.
            trace_again()  # Dynamo cannot change one at all.
    return original(sequence, tx, name, args, kwargs)


def _note_first_items(original: Any, sequence: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    effects = tx.output.side_effects
    is_users = type(sequence) is ListVariable and sequence.source and type(sequence.source) is not EndSource
    if name in ("append", "extend") and is_users and sequence.mutation_type and not effects.is_modified(sequence):
        # `extend` may come here once more, through `append`.
        vars(tx.output).setdefault(_FIRST_ITEMS, {}).setdefault(id(sequence), (sequence, list(sequence.items)))
    return original(sequence, tx, name, args, kwargs)


def _write_back_only_new_items(original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would write the whole list, and so drop what another thread appends while the graph runs."""
    for sequence, first in vars(output).pop(_FIRST_ITEMS, {}).values():
        if len(sequence.items) >= len(first) and all(map(operator.is_, first, sequence.items)):
            end = ListVariable(sequence.items[len(first) :], source=EndSource(sequence.source))
            output.side_effects.track_mutable([], end)
            end.mutation_type.is_modified, sequence.mutation_type.is_modified = True, False  # type: ignore[union-attr]
    return original(output, *args, **kwargs)


def _call_builtin(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """`log += items` is `log.extend(items)`."""
    is_on_a_log = builtin.fn is operator.iadd and type(args[0].realize()) in (LogVariable, ListVariable, DequeVariable)
    if not is_on_a_log or type(args[1].realize()) not in (ListVariable, TupleVariable):
        return original(builtin, tx, args, kwargs)
    args[0].call_method(tx, "extend", args[1:], {})
    return args[0].realize()


APPEND_OVERRIDES: tuple[Override, ...] = (
    (ListVariable, "call_method", _note_first_items),
    (OutputGraph, "compile_subgraph", _write_back_only_new_items),
)
OVERRIDES: tuple[Override, ...] = (
    (BuiltinVariable, "call_function", _call_builtin),
    (VariableBuilder, "_wrap", _wrap_object),
    (ListVariable, "call_method", _call_list_method),
    (DequeVariable, "call_method", _call_list_method),
)
