"""Records the operators of a real step while it runs.

Real tensors show the true strides and aliases, which decide among other things which element gets which
random draw. Tensors are told apart by their storage. The recorder never changes or stops the step: what it
cannot express it notes in `problem`, and the recording is then thrown away.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from opweave.capture.record.versions import VersionWatch, bumps_through_inner_operators
from opweave.capture.schemas import Schema, schema_of
from opweave.core.graph import Phase
from opweave.ir.program import Instruction, Place, Program, Ref, flat_view, view_of
from opweave.machine.heap import release_malloc_memory

aten = torch.ops.aten
CPU = torch.device("cpu")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.layout, torch.memory_format)
_ARITHMETIC = frozenset({aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mul_.Tensor})
_TRIM_EVERY_BYTES, _INPUT_BYTES_FOR_ONE = 16 << 20, 8  # Beside large weights, more may lie idle.
_UNINITIALISED = frozenset({"empty_like", "new_empty", "new_empty_strided"})


class _InexpressibleError(Exception):
    pass


def is_ordinary(tensor: torch.Tensor, device: torch.device = CPU) -> bool:
    """Plain and dense, and on that device or the CPU."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.device == device)
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested)
        and not tensor._is_zerotensor()
    )


def scratch_for(inputs: Sequence[torch.Tensor], written: Collection[int]) -> list[torch.Tensor]:
    """Aliases with versions of their own, and a copy of each that a run may change.

    Batch norm changes its statistics unannounced, so every plain vector is copied.
    """
    scratch: list[torch.Tensor] = []
    for position, tensor in enumerate(inputs):
        may_be_statistics = tensor.dim() <= 1 and type(tensor) is torch.Tensor
        own = tensor.data
        if tensor.is_sparse:
            own = own.clone()
        elif position in written or may_be_statistics:
            whole = Ref.like(tensor, 0)
            own = view_of(flat_view(own, whole).clone(), whole)
        if type(tensor) is torch.nn.Parameter:
            scratch.append(torch.nn.Parameter(own, tensor.requires_grad))
        else:
            scratch.append(own.requires_grad_(tensor.requires_grad))
    return scratch


class Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.device, self._where = device, f"not dense or not on {'the CPU' if device == CPU else device}"
        self.program = Program([], [], [], 0)
        self.problem: str | None = None
        self.phase: Phase = "forward"
        self.place = Place()
        # Storage -> buffer, its first byte there, and its size. The weak reference keeps the address from reuse.
        self._buffers: dict[int, tuple[int, int, int, StorageWeakRef]] = {}
        self._node_numbers: list[int] = []  # Autograd numbers its nodes, which leads back from backward operators.
        self._node_places: list[Place] = []
        self._untrimmed_bytes, self._trim_every_bytes = 0, _TRIM_EVERY_BYTES
        self._versions = VersionWatch()

    def __enter__(self) -> Any:
        self._versions.enter()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._versions.leave()
        self.program.unversioned = frozenset(self._versions.unbumped)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Callers switch Dynamo off once, which is cheaper than for each operator.

    def add_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a leaf over the same memory, with a storage that no other input has."""
        alias = tensor.detach()
        if is_cut_off := alias.untyped_storage()._cdata in self._buffers:
            alias = alias.new_empty(0).set_(
                alias.untyped_storage()[:], alias.storage_offset(), alias.shape, alias.stride()
            )
        self.program.inputs.append(self._new_buffer(alias))
        self._trim_every_bytes += alias.nbytes // _INPUT_BYTES_FOR_ONE if self._is_ordinary(alias) else 0
        self._versions.add(self.program.inputs[-1].buffer, alias, tensor if is_cut_off else None)
        return alias.requires_grad_(tensor.requires_grad)

    def scratch_for(self, inputs: Sequence[torch.Tensor], written: Collection[int]) -> list[torch.Tensor]:
        """What a dry run takes in their place."""
        with self.paused():
            return scratch_for(inputs, written)

    def name_parameters(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
        """Those are the inputs so far."""
        named = zip(self.program.inputs, names, tensors, strict=True)
        self.program.parameter_names = {
            ref.buffer: name for ref, name, tensor in named if isinstance(tensor, torch.nn.Parameter)
        }

    def paused(self) -> AbstractContextManager[Any]:
        return _disable_current_modes()

    @contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def move_to(self, place: Place) -> None:
        self.place = place
        if self.phase == "forward":
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._node_places.append(place)

    def ref(self, tensor: torch.Tensor) -> Ref | None:
        """The tensor as a view of a known buffer."""
        known = self._buffers.get(tensor.untyped_storage()._cdata) if self._is_ordinary(tensor) else None
        if known is None:
            return None
        buffer, first_byte, size_bytes, _ = known
        offset, misaligned = divmod(
            self.number(tensor.storage_offset()) * tensor.itemsize - first_byte, tensor.itemsize
        )
        ref = self.view_like(tensor, buffer, offset)
        if 0 in ref.sizes:
            return None if misaligned else ref._replace(offset=0)
        return None if ref.offset < 0 or misaligned or ref.extent_bytes > size_bytes else ref

    def number(self, size: Any) -> Any:
        """As a program holds it."""
        return size

    def view_like(self, tensor: torch.Tensor, buffer: int, offset: int = 0) -> Ref:
        return Ref.like(tensor, buffer, offset)

    def _is_ordinary(self, tensor: torch.Tensor) -> bool:
        return is_ordinary(tensor, self.device)

    def output_ref(self, output: Any) -> Any:
        """A Ref for a tensor; a number stands for itself."""
        if not isinstance(output, torch.Tensor):
            if not isinstance(output, bool | int | float | None):
                self.refuse(f"it returns a {type(output).__name__}")
            return output
        if (ref := self.ref(output)) is None:
            self.refuse("it returns a tensor that is not dense or on another device")
        return ref

    def label_latest(self, label: str) -> None:
        if self.problem is None:
            self.program.instructions[-1].label = label

    def place_of(self, node: Any) -> Place:
        """Of one of autograd's nodes."""
        return self._node_places[bisect_right(self._node_numbers, node._sequence_nr()) - 1]

    def refuse(self, problem: str) -> None:
        if self.problem is None:
            self.problem = f"{problem}, at {self.place}" if str(self.place) else problem

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.phase != "forward" and (node := torch._C._current_autograd_node()) is not None:
            self.place = self.place_of(node)
        if self.problem is not None or op.namespace in ("profiler", "prim") or op is aten.size.default:
            # Fake tensors ask for their device so, and in torch 2.11 for their sizes.
            return op(*args, **kwargs)
        if _is_composite(op):  # Autograd takes these apart, except under inference_mode.
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        schema = schema_of(op)
        if schema.only_relabels or (op.is_view and op is not aten.lift_fresh.default):
            if op._opname.startswith("as_strided") and len(args) > 3 and self.is_input(self.ref(args[0])):
                self.refuse("as_strided looks at an input from an absolute offset")
            return op(*args, **kwargs)
        args = [arg if position in schema.written else self._resolved(arg) for position, arg in enumerate(args)]
        if op in _ARITHMETIC and isinstance(args[1], complex):  # A program holds no complex number, but may a tensor.
            args[1] = torch.tensor(args[1], dtype=torch.result_type(args[0], args[1]), device=CPU)
        values = [*args, *map(kwargs.get, schema.names[len(args) :], schema.defaults[len(args) :])]
        try:
            operands = None if op is aten.lift_fresh.default else [self._operand(value) for value in values]
        except _InexpressibleError as error:
            self.refuse(f"{op._opname} {error}")
            return op(*args, **kwargs)
        result = self._perform(op, args, kwargs)
        is_kernel = op.namespace == "aten" and schema.result_count  # Such as rrelu, which leaves its noise unbumped.
        if bumps_through_inner_operators(op) and not is_kernel:
            written = tree_leaves([values[position] for position in schema.written])
            torch.autograd.graph.increment_version(filter(torch.is_tensor, written))
        try:
            if operands is None:
                self._record_constant(result)
            else:
                self._record(op, schema, values, operands, result)
        except _InexpressibleError as error:
            self.refuse(f"{op._opname} {error}")
        except Exception as error:  # The operator itself succeeded, so the user's step must go on.
            self.refuse(f"{op._opname} could not be recorded ({error!r})")
        return result

    def _resolved(self, arg: Any) -> Any:
        """A Ref cannot say that a view is conjugated or negated, so an operator gets a copy that really is."""
        if isinstance(arg, list | tuple):
            return type(arg)(map(self._resolved, arg))
        if isinstance(arg, torch.Tensor) and (arg.is_conj() or arg.is_neg()):
            view, physical = (aten._conj, aten.conj_physical) if arg.is_conj() else (aten._neg_view, aten.neg)
            plain = self._resolved(view.default(arg))
            with self:
                return physical.default(plain)
        return arg

    def _perform(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def is_input(self, ref: Ref | None) -> bool:
        return ref is None or any(ref.buffer == known.buffer for known in self.program.inputs)

    def _new_buffer(self, tensor: torch.Tensor) -> Ref:
        ref = self.view_like(tensor, self.program.buffer_count)
        self.program.buffer_count += 1
        storage = tensor.untyped_storage()
        first_byte = self.number(tensor.storage_offset()) * tensor.itemsize
        self._buffers[storage._cdata] = (ref.buffer, first_byte, ref.extent_bytes, StorageWeakRef(storage))
        self._untrimmed_bytes += ref.extent_bytes if storage.device == CPU else 0
        # Our small records break up the gaps that freed tensors leave.
        if self._untrimmed_bytes > self._trim_every_bytes:
            self._untrimmed_bytes = 0
            release_malloc_memory()
        return ref

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (ref := self.ref(value)) is not None:
                return ref
            if (
                self._is_ordinary(value)
                and value.is_cpu
                and value.dim() == 0
                and value.untyped_storage()._cdata not in self._buffers
            ):
                return value.clone()  # PyTorch wraps numbers in tensors without an operator.
            raise _InexpressibleError(f"uses a tensor that is {self._where}, or from outside the graph")
        if isinstance(value, list | tuple):
            return [self._operand(item) for item in value]
        if isinstance(value, _PLAIN) or (isinstance(value, torch.device) and value.type in ("cpu", self.device.type)):
            return value
        raise _InexpressibleError(f"takes a {type(value).__name__}")

    def _record_constant(self, tensor: torch.Tensor) -> None:
        if self.device != CPU and tensor.is_cpu and tensor.dim() == 0:
            return  # A number, as in `x[...] = 0`. Whichever operator takes it keeps a copy.
        if not self._is_ordinary(tensor) or tensor.device != self.device:
            raise _InexpressibleError(f"makes a constant that is {self._where}")
        if tensor.untyped_storage()._cdata not in self._buffers:
            self._append(aten.clone.default, (tensor.clone(), None), (self._new_buffer(tensor),))

    def _record(self, op: Any, schema: Schema, values: list[Any], operands: list[Any], result: Any) -> None:
        if schema.returns_values:
            raise _InexpressibleError("reads a tensor's value")
        if schema.shape_from_data and not _indexes_by_position(op, values):
            raise _InexpressibleError("has a shape that depends on the data")
        if op is aten._sparse_coo_tensor_with_dims_and_tensors.default:
            return  # A sparse gradient only wraps two buffers; any operator on it is refused.
        writes = self._writes(op, schema, values, operands)
        items = tree_leaves(result) if schema.result_count else []
        tensors = [item if isinstance(item, torch.Tensor) else None for item in items]
        if self.device != CPU and tensors and all(tensor is None or tensor.is_cpu for tensor in tensors):
            raise _InexpressibleError("computes on the CPU, which a CUDA graph would not repeat")
        first_new = self.program.buffer_count
        results = tuple(self._result(tensor, first_new) for tensor in tensors)
        if op._opname in _UNINITIALISED and (made := results[0]):
            # It needs nothing from its operand, so a dropout mask can be drawn before the activation exists.
            device = None if self.device == CPU else self.device
            self._append(
                aten.empty_strided.default, ([*made.sizes], [*made.strides], made.dtype, None, device, None), results
            )
        elif writes or any(results) or not tensors or op.namespace != "aten":  # Otherwise, a view in disguise.
            self._append(op, tuple(operands), results, writes, schema.ordered)

    def _writes(self, op: Any, schema: Schema, values: list[Any], operands: list[Any]) -> tuple[int, ...]:
        if op is aten.native_batch_norm.default and not values[5]:
            return ()
        written = []
        for position in schema.written:
            before, after = operands[position], values[position]
            if type(before) is Ref and before.numel == 0 < after.numel() and not self.is_input(before):
                # An empty `out` tensor that the operator has grown: from here on it is a new buffer.
                operands[position] = after.new_empty(0)
                del self._buffers[after.untyped_storage()._cdata]
                continue
            for ref, tensor in zip(before, after, strict=True) if type(before) is list else ((before, after),):
                if tensor is not None and (type(ref) is not Ref or self.ref(tensor) != ref):
                    raise _InexpressibleError("resizes a tensor, or writes to one from outside the graph")
                if tensor is not None:
                    written.append(ref.buffer)
        return tuple(written)

    def _result(self, tensor: torch.Tensor | None, first_new: int) -> Ref | None:
        if tensor is None:
            return None
        if not self._is_ordinary(tensor):
            raise _InexpressibleError(f"returns a tensor that is {self._where}")
        known = self._buffers.get(tensor.untyped_storage()._cdata)
        if known is None:
            return self._new_buffer(tensor)
        if known[0] >= first_new:
            raise _InexpressibleError("returns several views of one new tensor")
        return None

    def _append(
        self,
        op: Any,
        args: tuple[Any, ...],
        results: tuple[Ref | None, ...] = (),
        writes: tuple[int, ...] = (),
        ordered: bool = False,
    ) -> None:
        self.program.instructions.append(Instruction(op, args, results, writes, self.phase, self.place, ordered))

    def note_random_state(self) -> Ref:
        """Record that the generator's state was saved here."""
        state = self.program.new_buffer(torch.uint8, (len(torch.get_rng_state()),))
        self._append(torch.ops.opweave.get_random_state.default, (), (state,), ordered=True)
        return state

    @contextmanager
    def replaying_draws(self, state: Ref) -> Iterator[None]:
        """Record that the enclosed operators drew from a saved state, and that the generator then went on."""
        current = self.note_random_state()
        self._append(torch.ops.opweave.set_random_state.default, (state,), ordered=True)
        try:
            yield
        finally:
            self._append(torch.ops.opweave.set_random_state.default, (current,), ordered=True)


def active_recorder() -> Recorder | None:
    return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)), None)


@cache
def _is_composite(op: Any) -> bool:
    """Whether its only kernel calls other operators. It may return a view or a copy, and hides draws and writes."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    return (
        op.namespace == "aten" and has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(map(has_kernel, own))
    )


def _indexes_by_position(op: Any, values: list[Any]) -> bool:
    """Indexing has a fixed shape unless it goes through a mask."""
    return op is aten.index.Tensor and all(
        index is None or index.dtype not in (torch.bool, torch.uint8) for index in values[1]
    )
