"""Lets the audit take over calls of a traced frame, and run Dynamo's bytecode or the user's as far as the graph break.

Dynamo's bytecode gets two additions, which cost two attribute reads once the detour is closed:

    if detour.is_open: return detour.enter(arguments, closure)
    ...the graph, and the changes to Python's objects...
    detour.at_break
    ...the instruction that broke the graph, and the rest of the function...

In a copy of the bytecode, another object takes the detour's place. Reading its `at_break` calls a function.
"""

import copy
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.bytecode_transformation import Instruction, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator

from opweave.capture.dynamo.faithful.departure import Override

_DETOUR, _VISITS = "opweave_detour", "opweave_visits"  # Attributes of Dynamo's OutputGraph.
_JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info < (3, 12) else "POP_JUMP_IF_FALSE"
_BEFORE_A_CALL = ("KW_NAMES", "PRECALL")  # Nothing may come between these and their call.


class _Probe:
    is_open = False

    def __init__(self, on_break: Callable[[], None], visits: int = 1) -> None:
        self._on_break, self._visits_left = on_break, visits

    @property
    def at_break(self) -> None:
        self._visits_left -= 1
        if self._visits_left == 0:
            self._on_break()


class FrameCall(NamedTuple):
    """Its functions run without Dynamo. They call `on_break` if they reach the graph break."""

    detour: "Detour"
    captured: CodeType
    namespace: dict[str, Any]
    arguments: tuple[Any, ...]
    closure: tuple[CellType, ...]

    def run_captured(self, on_break: Callable[[], None] = lambda: None) -> Any:
        constants = [_Probe(on_break) if item is self.detour else item for item in self.captured.co_consts]
        return self._run(self.captured.replace(co_consts=tuple(constants)))

    def run_original(self, on_break: Callable[[], None] | None = None) -> Any:
        code, place = self.detour.original(), self.detour.graph_break
        assert code is not None
        if on_break and place:
            code = _with_probe(code, place.instruction, _Probe(on_break, place.visits))
        return self._run(code)

    def _run(self, code: CodeType) -> Any:
        flags = code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        positional = code.replace(co_argcount=len(self.arguments), co_kwonlyargcount=0, co_flags=flags)
        return FunctionType(positional, self.namespace, closure=self.closure)(*self.arguments)


class _BreakPlace(NamedTuple):
    instruction: int
    visits: int  # In a loop, the graph ends at a later visit.


class Tally:
    """Of the calls that all the graphs of one function have served."""

    calls = 0


_tallies: weakref.WeakKeyDictionary[CodeType, Tally] = weakref.WeakKeyDictionary()


def tally_of(code: CodeType) -> Tally:
    return _tallies.setdefault(code, Tally())


class Detour:
    """It is a constant of the bytecode, which the garbage collector cannot look into. So it holds nothing strongly."""

    at_break = None

    def __init__(self, original: CodeType) -> None:
        self.original, self.tally = weakref.ref(original), tally_of(original)
        self.handler: Callable[[], Callable[[FrameCall], Any] | None] = lambda: None  # A weak reference.
        self.is_open = True
        self.graph_break: _BreakPlace | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, arguments: tuple[Any, ...], closure: tuple[CellType, ...]) -> Any:
        frame, handler = sys._getframe(1), self.handler()
        while not any(item is self for item in frame.f_code.co_consts):
            frame = frame.f_back  # type: ignore[assignment]
        call = FrameCall(self, frame.f_code, frame.f_globals, arguments, closure)
        return handler(call) if handler else call.run_original()


def detour_of_frame() -> Detour:
    """For a backend. Until the detour is closed, its handler gets each call of the frame."""
    tx = InstructionTranslator.current_tx()
    return vars(tx.output).setdefault(_DETOUR, Detour(tx.f_code))  # type: ignore[no-any-return]


def _count_visit(original: Any, tx: Any) -> Any:
    vars(tx.output).setdefault(_VISITS, Counter())[tx.instruction_pointer] += 1
    return original(tx)


def _compile_subgraph(original: Any, output: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
    start = len(output.output_instructions) + len(output.root_tx.prefix_insts)
    result = original(output, tx, reason, *args, **kwargs)
    if detour := getattr(output, _DETOUR, None):
        output.output_instructions[start:start] = _entry(detour, output.root_tx)
        if reason.graph_break:
            number = output.root_tx.indexof[output.root_tx.current_instruction]
            detour.graph_break = _BreakPlace(number, getattr(output, _VISITS)[number])
            output.add_output_instructions(_read_at_break(detour))
    return result


def _entry(detour: Detour, tx: Any) -> list[Instruction]:
    code, codegen, usual_way = tx.f_code, PyCodegen(tx), create_instruction("NOP")
    packed = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + packed]
    return [
        *_attribute(detour, "is_open"),
        create_instruction(_JUMP_IF_FALSE, target=usual_way),
        *bytecode.add_push_null(_attribute(detour, "enter")),
        *(create_instruction("LOAD_DEREF" if name in code.co_cellvars else "LOAD_FAST", argval=name) for name in names),
        create_instruction("BUILD_TUPLE", arg=len(names)),
        *map(codegen.create_load_closure, code.co_freevars),
        create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)),
        *bytecode.create_call_function(2, False),
        create_instruction("RETURN_VALUE"),
        usual_way,
    ]


def _attribute(owner: object, name: str) -> list[Instruction]:
    return [bytecode.create_load_const(owner, checked=False), create_instruction("LOAD_ATTR", argval=name)]


def _read_at_break(owner: object) -> list[Instruction]:
    return [*_attribute(owner, "at_break"), create_instruction("POP_TOP")]


def _with_probe(code: CodeType, number: int, probe: _Probe) -> CodeType:
    def insert(instructions: list[Instruction], options: dict[str, Any]) -> None:
        at = number
        while instructions[at - 1].opname in _BEFORE_A_CALL:
            at -= 1
        options["co_names"] += ("at_break",)
        moved = copy.copy(instructions[at])  # Jumps to the instruction now lead to the probe.
        instructions[at : at + 1] = bytecode.overwrite_instruction(instructions[at], [*_read_at_break(probe), moved])

    return bytecode.transform_code_object(code, insert)[0]


OVERRIDES: tuple[Override, ...] = (
    (InstructionTranslator, "step", _count_visit),
    (OutputGraph, "compile_subgraph", _compile_subgraph),
)
