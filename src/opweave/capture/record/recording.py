"""Runs a traced graph forward and backward for real, and keeps the program that did it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.optimizers import UpdateKind
from opweave.capture.places import naming_errors
from opweave.capture.record.hook_order import hook_order_of
from opweave.capture.record.lineage import autograd_nodes, is_spent, runs_untraced_python
from opweave.capture.record.recorder import Recorder, scratch_for
from opweave.capture.record.separate_gradients import separate_gradients
from opweave.capture.record.wiring import Wiring, readers_of, wiring_of
from opweave.ir.program import Program, Ref, row_major
from opweave.ir.prune import prune
from opweave.ir.sizes import Lengths, Size, SizeChange

STILL_DIFFERENTIABLE = "it returns or keeps a tensor that can still be differentiated, beside a backward pass"


class Stepped(NamedTuple):
    optimizer: int  # Its key in `effects.optimizers`.
    kinds: tuple[tuple[int, UpdateKind], ...]  # By the parameter's position.
    positions: tuple[tuple[int, int], ...]  # Of the parameters, by the buffer that each update writes.


class Effects(NamedTuple):
    """What a compiled function's program needs and leaves, beside its graph's inputs and outputs. By input position."""

    carried: tuple[int, ...] = ()  # It reads their `.grad` from before the call. Those are its next inputs.
    stepped: tuple[Stepped, ...] = ()  # Then come the settings of each that has updates, and last their state.
    flags: tuple[tuple[int, bool], ...] = ()  # It leaves `requires_grad` changed.
    with_history: tuple[int, ...] = ()  # Their gradients were made with `create_graph`.
    made_leaves: tuple[
        tuple[int, bool], ...
    ] = ()  # Outputs, and whether each has a gradient. Those follow the inputs'.
    with_new_data: tuple[int, ...] = ()  # It assigns to their `.data`. Those are its last outputs.
    # Tensors that are an earlier one, numbered in this order: inputs, carried gradients, outputs, gradients.
    repeats: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Capture:
    """The program's inputs are the graph's tensors, then one seed gradient per seeded output.

    Its outputs are the graph's tensor outputs, then the gradients: one Ref each, or two if sparse.
    """

    program: Program
    outputs: tuple[Any, ...]  # The graph's outputs, with a Ref for each tensor.
    differentiable: tuple[bool, ...]  # Per output.
    seeded: tuple[int, ...]  # The outputs that the backward pass starts from.
    gradients: tuple[tuple[int, tuple[Ref, ...]], ...]  # (input, its gradient); unused inputs are absent.
    wiring: Wiring
    effects: Effects = Effects()  # noqa: RUF009
    hook_order: tuple[int, ...] = ()  # Of the inputs.

    @cached_property
    def replaced_gradients(self) -> list[int]:
        return [position for position in self.gradient_positions if position not in self.effects.carried]

    @cached_property
    def outputs_with_history(self) -> list[int]:
        return [position for position, is_differentiable in enumerate(self.differentiable) if is_differentiable]

    @cached_property
    def gradient_positions(self) -> list[int]:
        return [position for position, _ in self.gradients]

    @cached_property
    def has_sparse_gradients(self) -> bool:
        return any(len(parts) > 1 for _, parts in self.gradients)

    def unpack_outputs(self, tensors: Iterator[torch.Tensor]) -> list[Any]:
        return [
            next(tensors) if type(item) is Ref else item.value if type(item) is Size else item for item in self.outputs
        ]

    def as_now(self) -> "Capture":
        """With ints for sizes."""
        return self if self.program.lengths is None else self.with_sizes(lambda size: size.value, None)

    def with_sizes(self, change: Callable[[Size], Any], lengths: Lengths | None) -> "Capture":
        changed = SizeChange(change)
        outputs, gradients = changed((self.outputs, self.gradients))
        return replace(self, program=self.program.with_sizes(changed, lengths), outputs=outputs, gradients=gradients)

    def unpack_gradients(self, tensors: Iterator[torch.Tensor]) -> list[Any]:
        """In the order of `gradient_positions`; None where a function leaves no gradient."""
        gradients = []
        for position, parts in self.gradients:
            gradient = next(tensors) if parts else None
            if gradient is not None and len(parts) > 1:
                sizes = self.program.inputs[position].sizes
                gradient = torch.sparse_coo_tensor(gradient, next(tensors), sizes, check_invariants=False)
            gradients.append(gradient)
        return gradients


class Recording:
    def __init__(self, traced: TracedGraph, args: Sequence[Any], recorder: Recorder | None = None) -> None:
        """Run the forward pass."""
        self._recorder = recorder = recorder or Recorder(traced.device)
        tensors = traced.tensors(args)
        self.leaves = [recorder.add_input(tensor) for tensor in tensors]
        recorder.name_parameters(traced.names, tensors)
        with naming_errors(lambda: recorder.place):
            self.outputs = traced.run_recorded(recorder, traced.with_tensors(args, self.leaves))
        self._output_refs = tuple(map(recorder.output_ref, self.outputs))
        self.differentiable = tuple(
            isinstance(output, torch.Tensor) and output.requires_grad for output in self.outputs
        )
        if any(map(self._is_made_leaf, self.outputs)):
            recorder.refuse("it returns a tensor on which it has called requires_grad_()")
        nodes = autograd_nodes(self.outputs)
        for node in filter(runs_untraced_python, nodes):
            recorder.place = recorder.place_of(node)
            recorder.refuse(f"Dynamo has not looked inside {node.name()}, so it must run on every call")
        self.hook_order = hook_order_of(self.leaves, nodes)
        wiring = wiring_of(self.outputs, self.leaves, nodes, self.hook_order, partial(self._final_after, traced))
        self.wiring = (
            wiring if self.problem else wiring._replace(readers=readers_of(recorder.program, self._output_refs))
        )
        self._seeded: tuple[int, ...] = ()
        self._gradients: tuple[tuple[int, tuple[Ref, ...]], ...] = ()

    @property
    def problem(self) -> str | None:
        return self._recorder.problem

    def backward(self, seeds: dict[int, torch.Tensor], retain_graph: bool = False) -> dict[int, torch.Tensor]:
        """Take gradients by output position; return them by input position, laid out as `.grad` would be."""
        recorder = self._recorder
        recorder.phase = "input_grad"
        wanted = {position: leaf for position, leaf in enumerate(self.leaves) if leaf.requires_grad}
        starts = [self.outputs[position] for position in seeds]
        aliases = [recorder.add_input(seed) for seed in seeds.values()]
        with naming_errors(lambda: recorder.place), torch.autocast(starts[0].device.type, enabled=False), recorder:
            found = torch.autograd.grad(starts, list(wanted.values()), aliases, retain_graph, allow_unused=True)
            taken = {ref.buffer for ref in (*recorder.program.inputs, *self._output_refs) if type(ref) is Ref}
            gradients = {
                position: own_gradient(recorder, gradient, wanted[position], taken)
                for position, gradient in zip(wanted, found, strict=True)
                if gradient is not None
            }
        self._seeded = tuple(seeds)
        self._gradients = tuple((position, self._parts(gradient)) for position, gradient in gradients.items())
        return gradients

    def refuse_live_outputs(self) -> None:
        """After `backward`, for a caller that promises outputs whose graphs are used up. The last is the loss."""
        for output in self.outputs[:-1]:
            if isinstance(output, torch.Tensor) and output.grad_fn is not None and not is_spent(output):
                self._recorder.refuse(STILL_DIFFERENTIABLE)

    def capture(self) -> Capture:
        program = self._recorder.program.copy()
        program.outputs = [ref for ref in self._output_refs if type(ref) is Ref]
        program.outputs += [ref for _, parts in self._gradients for ref in parts]
        by_input = {program.inputs[position].buffer: parts for position, parts in self._gradients}
        program.gradient_buffers = {buffer: parts[-1].buffer for buffer, parts in by_input.items()}
        program = separate_gradients(prune(program), by_input)
        described = self._output_refs, self.differentiable, self._seeded, self._gradients, self.wiring
        return Capture(program, *described, hook_order=self.hook_order)

    def _final_after(self, traced: TracedGraph, output: int) -> int:
        made = traced.places[traced.output_nodes[output]]
        return max(made.node, self._recorder.place_of(self.outputs[output].grad_fn).node)

    def _is_made_leaf(self, output: Any) -> bool:
        is_leaf = isinstance(output, torch.Tensor) and output.requires_grad and output.is_leaf
        return is_leaf and all(output is not leaf for leaf in self.leaves)

    def _parts(self, gradient: torch.Tensor) -> tuple[Ref, ...]:
        tensors = (gradient._indices(), gradient._values()) if gradient.is_sparse else (gradient,)
        return tuple(map(self._recorder.output_ref, tensors))


def own_gradient(recorder: Recorder, gradient: torch.Tensor, leaf: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """A gradient must share memory with nothing else and have its parameter's strides."""
    if gradient.is_sparse:
        return gradient
    ref = recorder.ref(gradient)
    strides = leaf.stride() if recorder.view_like(leaf, 0).is_dense else row_major(leaf.shape)
    wanted = tuple(map(recorder.number, strides))
    whole = gradient.untyped_storage().nbytes() == gradient.numel() * gradient.itemsize
    if ref is None or ref.buffer in taken or not whole or not ref.has_strides(wanted):
        return torch.empty_strided(leaf.shape, strides, dtype=leaf.dtype, device=leaf.device).copy_(gradient)
    taken.add(ref.buffer)
    return gradient if ref.strides == wanted else gradient.as_strided(leaf.shape, strides)


def rerecord(traced: TracedGraph, args: Sequence[Any], recorder: Recorder, like: Capture) -> Capture:
    """With the backward pass that `like` has."""
    recording = Recording(traced, args, recorder)
    if like.seeded:
        outputs = {position: recording.outputs[position] for position in like.seeded}
        recording.backward({position: output.new_empty(output.shape) for position, output in outputs.items()})
    return recording.capture()


def dry_passes(
    traced: TracedGraph, args: Sequence[Any], loss_position: int | None, recorder: Recorder, detaches: bool = True
) -> Capture:
    """The forward pass, and the backward pass from a loss. It changes nothing. Raises `UncapturableError`."""
    scratch = scratch_for(traced.tensors(args), traced.mutated)
    recording = Recording(traced, traced.with_tensors(args, scratch), recorder)
    if loss_position is not None and (loss := recording.outputs[loss_position]).requires_grad:
        recording.backward({loss_position: torch.ones_like(loss)})
        if not detaches:
            recording.refuse_live_outputs()
    if recording.problem:
        raise UncapturableError(recording.problem)
    return recording.capture()
