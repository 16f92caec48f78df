"""Runs a traced graph forward and backward for real, and keeps the program that did it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from opweave.capture.lineage import Descent, ancestors_of, autograd_nodes, runs_untraced_python
from opweave.capture.places import name_place
from opweave.capture.program import Program, Ref, row_major
from opweave.capture.prune import prune
from opweave.capture.recorder import Recorder
from opweave.capture.separate_gradients import separate_gradients
from opweave.capture.traced import TracedGraph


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
    lineage: tuple[Descent, ...]  # Oldest first. Empty unless one output was computed from another.

    @cached_property
    def gradient_positions(self) -> list[int]:
        return [position for position, _ in self.gradients]

    @cached_property
    def has_sparse_gradients(self) -> bool:
        return any(len(parts) > 1 for _, parts in self.gradients)

    @cached_property
    def delivery(self) -> torch.Tensor:
        """For the executor: the first output that is a gradient, then `gradient_positions`. All must be dense."""
        first = sum(type(output) is Ref for output in self.outputs)
        return torch.tensor([first, *self.gradient_positions], device="cpu")

    @cached_property
    def only_reads_its_seed(self) -> bool:
        program = self.program
        is_returned = any(output.buffer == program.inputs[-1].buffer for output in program.outputs)
        return not is_returned and len(program.inputs) - 1 not in program.written_inputs()

    def unpack_outputs(self, tensors: Iterator[torch.Tensor]) -> list[Any]:
        return [next(tensors) if type(output) is Ref else output for output in self.outputs]

    def unpack_gradients(self, tensors: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        """In the order of `gradient_positions`."""
        if not self.has_sparse_gradients:
            return list(islice(tensors, len(self.gradients)))
        gradients = []
        for position, parts in self.gradients:
            gradient = next(tensors)
            if len(parts) > 1:
                sizes = self.program.inputs[position].sizes
                gradient = torch.sparse_coo_tensor(gradient, next(tensors), sizes, check_invariants=False)
            gradients.append(gradient)
        return gradients


class Recording:
    def __init__(self, traced: TracedGraph, args: Sequence[Any]) -> None:
        """Run the forward pass."""
        self._recorder = recorder = Recorder(traced.device)
        tensors = traced.tensors(args)
        self._leaves = [recorder.add_input(tensor) for tensor in tensors]
        recorder.program.parameter_names = {
            ref.buffer: name
            for ref, name, tensor in zip(recorder.program.inputs, traced.names, tensors, strict=True)
            if isinstance(tensor, torch.nn.Parameter)
        }
        with self._naming_errors():
            self.outputs = traced.run_recorded(recorder, traced.with_tensors(args, self._leaves))
        self._output_refs = tuple(self._output_ref(output) for output in self.outputs)
        self.differentiable = tuple(
            isinstance(output, torch.Tensor) and output.requires_grad for output in self.outputs
        )
        nodes = autograd_nodes(self.outputs)
        for node in filter(runs_untraced_python, nodes):
            recorder.place = recorder.place_of(node)
            recorder.refuse(f"Dynamo has not looked inside {node.name()}, so it must run on every call")
        self.lineage = self._lineage(traced, ancestors_of(self.outputs, nodes))
        self._seeded: tuple[int, ...] = ()
        self._gradients: tuple[tuple[int, tuple[Ref, ...]], ...] = ()

    @property
    def problem(self) -> str | None:
        return self._recorder.problem

    def backward(self, seeds: dict[int, torch.Tensor], retain_graph: bool = False) -> dict[int, torch.Tensor]:
        """Take gradients by output position; return them by input position, laid out as `.grad` would be."""
        recorder = self._recorder
        recorder.phase = "input_grad"
        wanted = {position: leaf for position, leaf in enumerate(self._leaves) if leaf.requires_grad}
        starts = [self.outputs[position] for position in seeds]
        aliases = [recorder.add_input(seed) for seed in seeds.values()]
        with self._naming_errors(), torch.autocast(starts[0].device.type, enabled=False), recorder:
            found = torch.autograd.grad(starts, list(wanted.values()), aliases, retain_graph, allow_unused=True)
            taken = {ref.buffer for ref in (*recorder.program.inputs, *self._output_refs) if type(ref) is Ref}
            gradients = {
                position: self._own(gradient, wanted[position], taken)
                for position, gradient in zip(wanted, found, strict=True)
                if gradient is not None
            }
        self._seeded = tuple(seeds)
        self._gradients = tuple((position, self._parts(gradient)) for position, gradient in gradients.items())
        return gradients

    def capture(self) -> Capture:
        program = self._recorder.program.copy()
        program.outputs = [ref for ref in self._output_refs if type(ref) is Ref]
        program.outputs += [ref for _, parts in self._gradients for ref in parts]
        by_input = {program.inputs[position].buffer: parts for position, parts in self._gradients}
        program.gradient_buffers = {buffer: parts[-1].buffer for buffer, parts in by_input.items()}
        program = separate_gradients(prune(program), by_input)
        return Capture(program, self._output_refs, self.differentiable, self._seeded, self._gradients, self.lineage)

    def _lineage(self, traced: TracedGraph, ancestors: dict[int, tuple[int, ...]]) -> tuple[Descent, ...]:
        if not any(ancestors.values()):
            return ()
        descents = []
        for position, own in ancestors.items():
            made = traced.places[traced.output_nodes[position]]
            written = self._recorder.place_of(self.outputs[position].grad_fn)
            descents.append(Descent(position, own, max(made.node, written.node)))
        return tuple(descents)

    def _own(self, gradient: torch.Tensor, leaf: torch.Tensor, taken: set[int]) -> torch.Tensor:
        """A gradient must share memory with nothing else and have its parameter's strides."""
        if gradient.is_sparse:
            return gradient
        ref = self._recorder.ref(gradient)
        strides = leaf.stride() if Ref.like(leaf, 0).is_dense else row_major(leaf.shape)
        whole = gradient.untyped_storage().nbytes() == gradient.nbytes
        if ref is None or ref.buffer in taken or not whole or not ref.has_strides(strides):
            return torch.empty_strided(leaf.shape, strides, dtype=leaf.dtype, device=leaf.device).copy_(gradient)
        taken.add(ref.buffer)
        return gradient if ref.strides == strides else gradient.as_strided(leaf.shape, strides)

    def _parts(self, gradient: torch.Tensor) -> tuple[Ref, ...]:
        tensors = (gradient._indices(), gradient._values()) if gradient.is_sparse else (gradient,)
        return tuple(self._output_ref(tensor) for tensor in tensors)

    def _output_ref(self, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            if not isinstance(output, bool | int | float | None):
                self._recorder.refuse(f"it returns a {type(output).__name__}")
            return output
        if (ref := self._recorder.ref(output)) is None:
            self._recorder.refuse("it returns a tensor that is not dense or on another device")
        return ref

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name_place(error, self._recorder.place)
            raise
