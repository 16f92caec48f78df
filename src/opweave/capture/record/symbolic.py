"""Records a graph again on fake tensors of symbolic shape, which gives one program for many lengths.

PyTorch's shape functions derive every size and stride, and its `ShapeEnv` collects each assumption that they, autograd
or a composite operator make on the way. The result is used only if, at the lengths of a real recording, it is that
recording.
"""

import logging
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from opweave.capture import fake_results
from opweave.capture.dynamo.quiet import quietly
from opweave.capture.dynamo.traced import Symbols, TracedGraph
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Capture
from opweave.capture.schemas import schema_of
from opweave.ir.program import Instruction, Ref
from opweave.ir.sizes import Lengths, Size
from opweave.machine.collector import collector_paused

Rerecord = Callable[[TracedGraph, Sequence[Any], Recorder, Capture], Capture]
_LONGEST = 2**30
_EXTREMES: dict[str, Callable[..., Any]] = {"Max": max, "Min": min}
_LARGEST = {dtype: torch.iinfo(dtype).max for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)}
_LARGEST[torch.float16] = int(torch.finfo(torch.float16).max)
_log = logging.getLogger(__name__)


class GeneralCapture(NamedTuple):
    capture: Capture
    lengths: Lengths

    def at(self, values: tuple[int, ...]) -> Capture:
        """A copy whose lengths change apart from these."""
        lengths = Lengths(values, self.lengths.conditions)
        copy = self.capture.with_sizes(lambda size: Size(size.terms, lengths), lengths)
        copy.program.digest = self.capture.program.digest
        return copy

    def fixed_at(self, values: tuple[int, ...]) -> Capture:
        self.lengths.values = values
        return self.capture.with_sizes(lambda size: size.value, None)


class _MismatchError(Exception):
    pass


@collector_paused()
def generalised(
    traced: TracedGraph, args: Sequence[Any], recordings: Mapping[tuple[int, ...], Capture], rerecord: Rerecord
) -> GeneralCapture | None:
    """`recordings` are by their lengths. Nothing of the user's changes."""
    assert traced.symbols is not None
    try:
        recorder = _SymbolicRecorder(traced.symbols, args, traced.device)
        with compile_lock, quietly(), recorder.fake_mode:
            capture = rerecord(traced, recorder.args, recorder, [*recordings.values()][-1])
        lengths = recorder.lengths_with_conditions()
        witnesses = [values for values in recordings if lengths.admits(values)]
        if not witnesses:
            raise _MismatchError(recorder.guards())
        for lengths.values in witnesses:
            merged = _merged(capture, recordings[lengths.values])
    except Exception:  # Many operators have no symbolic form. Their shapes are then recorded one by one.
        _log.debug("No general program", exc_info=True)
        return None
    return GeneralCapture(merged, lengths)


class _RememberingMode(FakeTensorMode):
    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return fake_results.dispatch(FakeTensorMode.dispatch, self, *args, **kwargs)


class _SymbolicRecorder(Recorder):
    def __init__(self, symbols: Symbols, args: Sequence[Any], device: torch.device) -> None:
        super().__init__(device)
        self._shapes = ShapeEnv(duck_shape=False)
        self.fake_mode = _RememberingMode(
            shape_env=self._shapes, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._lengths = Lengths(tuple(args[position] for position in symbols.lengths))
        self._layouts = iter(symbols.layouts)
        self._own: dict[Any, Any] = {}  # By Dynamo's symbol.
        self._names: dict[Any, Any] = {}  # By our own symbol.
        self._sizes: dict[Any, Any] = {}  # By expression.
        self._views: dict[Hashable, list[tuple[Any, ...]]] = {}  # Sizes and strides, by layout.
        for number, (position, theirs) in enumerate(symbols.lengths.items()):
            if theirs.is_Symbol and theirs not in self._own:
                source = ConstantSource(f"n{number}")
                own = self._own[theirs] = self._shapes.create_symbol(args[position], source, DimDynamic.DYNAMIC)
                if own.is_Symbol:
                    self._names[own] = sympy.Symbol(f"n{number}", integer=True)
                    self._shapes.constrain_symbol_range(own, 2, _LONGEST)  # Then `x[0:]` is known to be all of `x`.
                else:  # It was 0 or 1.
                    self._lengths.decide(f"n{number} == {own}")
        self.args = [self._symbolic(symbols.lengths[i]) if i in symbols.lengths else arg for i, arg in enumerate(args)]

    def _symbolic(self, theirs: Any) -> Any:
        return theirs if type(theirs) is int else self._shapes.create_symintnode(theirs.xreplace(self._own), hint=None)

    def guards(self) -> list[str]:
        return [f"{guard.expr} at {guard.sloc}" for guard in self._shapes.guards]

    def lengths_with_conditions(self) -> Lengths:
        shapes = self._shapes
        claims = [sympy.Ge(own, 2, evaluate=False) for own in self._names]
        claims += [guard.expr for guard in shapes.guards]
        claims += [sympy.Eq(own, other, evaluate=False) for own, other in shapes.replacements.items()]
        claims += [item.expr for items in shapes.deferred_runtime_asserts.values() for item in items]
        for own in self._names:
            bounds = shapes.var_to_range[own]
            claims += [sympy.Ge(own, bounds.lower, evaluate=False)] if bounds.lower.is_Integer else []
            claims += [sympy.Le(own, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        if not all(self._lengths.decide(self._source_of(claim)) for claim in claims):
            raise _MismatchError(claims)
        return self._lengths

    def add_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """The graph's own tensors come first."""
        if layout := next(self._layouts, None):
            sizes, strides = ([*map(self._symbolic, numbers)] for numbers in layout)
        else:
            sizes, strides = list(tensor.shape), list(tensor.stride())
        with self.paused(), self.fake_mode:
            fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
        self.program.inputs.append(self._new_buffer(fake))
        return fake.requires_grad_(tensor.requires_grad)

    def scratch_for(self, inputs: Sequence[torch.Tensor], written: Collection[int]) -> list[torch.Tensor]:
        return list(inputs)  # Only their layouts are read.

    def refuse(self, problem: str) -> None:
        raise _MismatchError(problem)

    def number(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if (expression := size.node.expr) not in self._sizes:
            self._sizes[expression] = self._size_of(expression)
        return self._sizes[expression]

    def view_like(self, tensor: torch.Tensor, buffer: int, offset: int = 0) -> Ref:
        """Asking a fake tensor for its symbolic sizes is slow, and a model has few layouts."""
        layout = fake_results.noted_layout(tensor)
        if layout is None or layout not in self._views:
            self._views[layout] = [tuple(map(self.number, numbers)) for numbers in (tensor.shape, tensor.stride())]
        return Ref(buffer, tensor.dtype, offset, *self._views[layout])

    def output_ref(self, output: Any) -> Any:
        return self.number(output) if isinstance(output, torch.SymInt) else super().output_ref(output)

    def _size_of(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return reduce(operator.mul, [self._size_of(expression.base)] * int(expression.exp))
        if expression.is_Add or expression.is_Mul:
            return reduce(operator.add if expression.is_Add else operator.mul, map(self._size_of, expression.args))
        if extreme := _EXTREMES.get(type(expression).__name__):  # Strides are full of max(1, size).
            return extreme(map(self._size_of, expression.args))
        if not expression.is_integer:
            raise _MismatchError(expression)
        return self._lengths.variable(self._source_of(expression))

    def _source_of(self, expression: Any) -> str:
        with sympy.evaluate(False):
            renamed = expression.xreplace(self._names)
        text = str(PythonPrinter().doprint(renamed))
        return text if expression.is_Symbol else f"({text})"

    def _is_ordinary(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided  # The real recording has seen to the rest.

    def _operand(self, value: Any) -> Any:
        return self.number(value) if isinstance(value, torch.SymInt) else super()._operand(value)

    def _perform(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if op._schema.name == "opweave::custom_forward":
            raise _MismatchError("a custom operator's Python must see only real calls")
        if op.namespace == "opweave" and not op._schema.returns:
            return None
        with enable_python_dispatcher():  # Some shape functions take symbols only in their Python form.
            result = op(*args, **kwargs)
        _assume_scalars_fit(op, args, kwargs, result)
        return result


def _assume_scalars_fit(op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
    """A kernel raises for a number that its type cannot hold. Such a call is recorded, and so fails as eager does."""
    schema = schema_of(op)
    given = dict(zip(schema.names, args, strict=False)) | kwargs
    scalars = [given.get(name) for name, kind in zip(schema.names, schema.types, strict=True) if kind == "number"]
    dtypes = {item.dtype for item in (*given.values(), result) if isinstance(item, torch.Tensor)}
    for dtype in dtypes & _LARGEST.keys():
        smallest = -_LARGEST[dtype] if dtype.is_signed else 0
        for scalar in scalars:
            if isinstance(scalar, torch.SymInt) and not smallest <= scalar <= _LARGEST[dtype]:  # This adds guards.
                raise _MismatchError(op, scalar)


def _merged(general: Capture, real: Capture) -> Capture:
    """The real one, with its constants and places, and with the general one's expressions for its sizes."""
    if general.effects != real.effects:
        raise _MismatchError(general.effects, real.effects)
    pairs = zip(general.program.instructions, real.program.instructions, strict=True)
    program = replace(
        real.program,
        instructions=[_merged_instruction(*pair) for pair in pairs],
        inputs=_merged_value(general.program.inputs, real.program.inputs),
        outputs=_merged_value(general.program.outputs, real.program.outputs),
    )
    outputs, gradients = _merged_value((general.outputs, general.gradients), (real.outputs, real.gradients))
    return replace(real, program=program, outputs=outputs, gradients=gradients)


def _merged_instruction(general: Instruction, real: Instruction) -> Instruction:
    try:
        _merged_value((general.op, general.writes), (real.op, real.writes))
        return replace(
            real, args=_merged_value(general.args, real.args), results=_merged_value(general.results, real.results)
        )
    except _MismatchError:
        raise _MismatchError(general, real) from None


def _merged_value(general: Any, real: Any) -> Any:
    if general is real or (type(general) is type(real) is int and general == real):
        return real
    if type(general) is Size and type(real) is int and general.value == real:
        return general
    if type(real) is Ref and type(general) is Ref:
        # No element depends on the stride of a dimension of 1, and kernels differ in what they put there.
        sizes = _merged_value(general.sizes, real.sizes)
        strides = [
            own if type(size) is int and size == 1 else _merged_value(own, other)
            for size, own, other in zip(sizes, general.strides, real.strides, strict=True)
        ]
        buffer, dtype, offset = _merged_value(general[:3], real[:3])
        return Ref(buffer, dtype, offset, sizes, tuple(strides))
    if isinstance(real, tuple | list) and isinstance(general, tuple | list) and len(general) == len(real):
        return type(real)(map(_merged_value, general, real))
    if isinstance(real, torch.Tensor) and isinstance(general, torch.Tensor):  # A length in it would have been fixed.
        return real
    if type(general) is not type(real) or repr(general) != repr(real):
        raise _MismatchError(general, real)
    return real
