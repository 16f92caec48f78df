"""One forward pass of a region, in each of the ways it can run, and the backward pass that belongs to it."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch

from opweave.capture.draws import mark_draws, private_draws, stop_noting_draws
from opweave.capture.dynamo.data_writes import may_change_unseen
from opweave.capture.dynamo.thread_state import backward_keeps_graph, version_of
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.record.lineage import Descent
from opweave.capture.record.recording import Capture, Recording
from opweave.ir.program import Place, Ref
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.interrupts import ctrl_c_raises
from opweave.search.trial import Trial

Tensors = dict[int, torch.Tensor]  # Seeds by output position, or gradients by input position.
_SMALL_OUTPUT_BYTES = 1 << 20


class Pass(Protocol):
    outputs: Sequence[Any]  # Detached.
    differentiable: Sequence[bool]
    lineage: Sequence[Descent]
    saved: Sequence[torch.Tensor]  # Autograd holds these until the backward pass, and checks their versions.

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors | None:
        """None if this pass cannot serve these seeds."""


def _detached(outputs: Sequence[Any]) -> list[Any]:
    return [output.detach() if isinstance(output, torch.Tensor) else output for output in outputs]


def _histories(outputs: Sequence[Any]) -> list[Any]:
    """Enough to start a backward pass from. Eager frees large logits as soon as the loss has read them."""

    def is_worth_freeing(output: Any) -> bool:
        is_dense = isinstance(output, torch.Tensor) and output.layout is torch.strided
        return is_dense and output.grad_fn is not None and output.nbytes > _SMALL_OUTPUT_BYTES

    return [StandIn.apply(output) if is_worth_freeing(output) else output for output in outputs]


def _gradients(outputs: Sequence[Any], inputs: Sequence[torch.Tensor], seeds: Tensors, **options: bool) -> Tensors:
    wanted = {position: tensor for position, tensor in enumerate(inputs) if tensor.requires_grad}
    starts = [outputs[position] for position in seeds]
    found = torch.autograd.grad(starts, list(wanted.values()), list(seeds.values()), allow_unused=True, **options)
    return {position: gradient for position, gradient in zip(wanted, found, strict=True) if gradient is not None}


class RecordedPass:
    def __init__(self, recording: Recording, on_recorded: Callable[[Recording], None]) -> None:
        self._recording: Recording | None = recording
        self._on_recorded = on_recorded
        self.outputs: Sequence[Any] = _detached(recording.outputs)
        recording.outputs = _histories(recording.outputs)
        self.differentiable: Sequence[bool] = recording.differentiable
        self.lineage: Sequence[Descent] = recording.lineage
        self.saved: Sequence[torch.Tensor] = ()

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors | None:
        recording, self._recording = self._recording, None
        if recording is None:
            return None
        gradients = recording.backward(seeds)
        self._on_recorded(recording)
        return gradients


class YardstickPass:
    """Eager, with its backward pass where it can be timed."""

    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], capture: Capture, on_timed: Callable[[float], None]
    ) -> None:
        began = time.perf_counter()
        self.lineage: Sequence[Descent] = capture.lineage
        self._on_timed = on_timed
        self._leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in traced.tensors(args)]
        outputs = traced.run(traced.with_tensors(args, self._leaves))
        self.outputs: Sequence[Any] = _detached(outputs)
        self._attached = _histories(outputs)
        self.differentiable: Sequence[bool] = [getattr(output, "requires_grad", False) for output in self._attached]
        self.saved: Sequence[torch.Tensor] = ()
        self._forward_s = time.perf_counter() - began
        if not capture.seeded:
            on_timed(self._forward_s)

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors | None:
        began = time.perf_counter()
        gradients = _gradients(self._attached, self._leaves, seeds, retain_graph=backward_keeps_graph())
        self._on_timed(self._forward_s + time.perf_counter() - began)
        return gradients


class ScheduledPass:
    def __init__(
        self,
        capture: Capture,
        runner: CpuRunner,
        trial: Trial,
        tensors: list[torch.Tensor],
        on_timed: Callable[[float], None],
    ) -> None:
        self._capture, self._runner, self._trial, self._on_timed = capture, runner, trial, on_timed
        self._plans, self._lengths = runner.load(trial), runner.lengths
        began = time.perf_counter()
        results = iter(self._plans[0].run(tensors, ctrl_c_raises()))
        self.outputs: Sequence[Any] = capture.unpack_outputs(results)
        self.differentiable: Sequence[bool] = capture.differentiable
        self.lineage: Sequence[Descent] = capture.lineage
        self.saved: Sequence[torch.Tensor] = ()
        if capture.seeded:
            self._save(list(results), tensors)
        self._forward_s = time.perf_counter() - began
        if not capture.seeded:
            on_timed(self._forward_s)

    def _save(self, buffers: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """The user's own tensors are saved too, so that changing one in place raises as it does in eager."""
        bases = self._runner.parts(self._trial)[1].inputs
        needed = {base.buffer for base in bases}
        visible = [
            *zip(self._capture.program.inputs, inputs, strict=False),
            *zip(self._capture.outputs, self.outputs, strict=True),
        ]
        self._buffer_count = len(buffers)
        self.saved = [*buffers, *(tensor for ref, tensor in visible if type(ref) is Ref and ref.buffer in needed)]

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors | None:
        if tuple(seeds) != self._capture.seeded:
            return None
        began = time.perf_counter()
        self._plans[1].resize(self._lengths)  # Other forward passes may have come between.
        inputs = [*saved[: self._buffer_count], *seeds.values()]
        donated = self._runner.large_activations(self._trial)
        if donated and not backward_keeps_graph():  # Each is freed after its last use, as in eager.
            results = self._plans[1].run_piece(inputs, donated, ctrl_c_raises())
        else:
            results = self._plans[1].run(inputs, ctrl_c_raises())
        gradients = self._capture.unpack_gradients(iter(results))
        by_position = dict(zip(self._capture.gradient_positions, gradients, strict=True))
        self._on_timed(self._forward_s + time.perf_counter() - began)
        return by_position


class EagerRerun:
    """Enough to run the forward pass again eagerly, for a backward pass that was not recorded. Make it first."""

    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], tensors: list[torch.Tensor], may_draw: bool = True
    ) -> None:
        self._traced, self._args, self._tensors = traced, args, list(tensors)
        for position in traced.mutated:
            self._tensors[position] = tensors[position].clone()
        unseen = [position for position in may_change_unseen(tensors) if position not in traced.mutated]
        self._old_values = {position: tensors[position].detach().clone() for position in unseen}
        self._versions = list(map(version_of, self._tensors))
        self._draws = mark_draws() if may_draw else None
        self._autocast = (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    def forward_has_ended(self) -> None:
        if self._draws is not None:
            stop_noting_draws()

    def backward(self, seeds: Tensors, create_graph: bool) -> Tensors:
        return self.backward_as_far_as([], seeds, create_graph)[0]

    def backward_as_far_as(
        self, cuts: Sequence[tuple[Descent, torch.Tensor]], seeds: Tensors, create_graph: bool
    ) -> tuple[Tensors, list[torch.Tensor | None]]:
        """The gradients of the inputs, and of some outputs at which they stop. Each has its stand-in's history."""
        if self._versions != list(map(version_of, self._tensors)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        spliced: Tensors = {}
        mutated = self._traced.mutated

        def cut_off(place: Place, values: dict[Any, Any]) -> None:
            for number, (descent, stand_in) in enumerate(cuts):
                if descent.final_after == place.node - 1:
                    tensor = values[self._traced.output_nodes[descent.output]]
                    with torch.enable_grad():
                        spliced[number] = _Splice.apply(stand_in, tensor.detach())
                    values.update({node: spliced[number] for node, value in values.items() if value is tensor})

        same_draws = nullcontext() if self._draws is None else private_draws(self._draws)
        with torch.enable_grad(), same_draws, torch.autocast("cpu", *self._autocast):
            # Views stop the gradient at this region's inputs; clones keep buffers from being updated twice.
            inputs = [
                tensor.view_as(tensor) if tensor.requires_grad and position not in mutated else tensor.clone()
                for position, tensor in enumerate(self._tensors)
            ]
            for position, old in self._old_values.items():
                inputs[position] = _Splice.apply(self._tensors[position], old.clone())
            outputs = self._traced.run_stepwise(self._traced.with_tensors(self._args, inputs), cut_off)
        for position in self._old_values:  # Eager's backward pass reads the old activations, but the new weights.
            inputs[position].data.copy_(self._tensors[position].data)
        found = _gradients(
            outputs, [*inputs, *map(spliced.__getitem__, range(len(cuts)))], seeds, create_graph=create_graph
        )
        of_cuts = [found.pop(len(inputs) + number, None) for number in range(len(cuts))]
        return found, of_cuts


class _Splice(torch.autograd.Function):
    """One tensor's history with another's values."""

    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class StandIn(torch.autograd.Function):
    """Has an output's place in the graph, but none of its memory."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return output.new_empty_strided(output.shape, (0,) * output.dim())

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient
