"""One forward pass of a region, in each of the ways it can run, and the backward pass that belongs to it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol

import torch

from opweave.capture.draws import mark_draws, private_draws, stop_noting_draws
from opweave.capture.dynamo.data_writes import may_change_unseen
from opweave.capture.dynamo.thread_state import backward_keeps_graph, version_of
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.record.recording import Capture, Recording
from opweave.capture.record.wiring import Descent, Wiring
from opweave.ir.program import Place, Ref
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.interrupts import ctrl_c_raises
from opweave.search.trial import Trial

Tensors = dict[int, torch.Tensor]  # Seeds by output position, or gradients by input position.
OnOtherSeeds = Callable[[tuple[int, ...]], None]
_SMALL_OUTPUT_BYTES = 1 << 20
_CHANGED_INPUT = (
    "one of the variables needed for gradient computation has been modified by an inplace operation. opweave needs it "
    "to run the forward pass again, for a backward pass that is unlike the earlier ones"
)


class Pass(Protocol):
    outputs: Sequence[Any]  # Detached.
    differentiable: Sequence[bool]
    wiring: Wiring
    saved: Sequence[torch.Tensor]  # Autograd holds these until the backward pass, and checks their versions.

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors: ...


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


def _batch_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    plain = (at for at, tensor in enumerate(tensors) if type(tensor) is torch.Tensor and not tensor.requires_grad)
    return [at for at in plain if tensors[at].is_contiguous()]


def _note_any(gradients: Tensors, position: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        gradients[position] = gradient


class RecordedPass:
    """It has eager's own graph, so it serves any further backward passes as eager would."""

    def __init__(
        self,
        recording: Recording,
        on_recorded: Callable[[Recording], None],
        on_other_seeds: OnOtherSeeds,
        on_spoiled: Callable[[Tensors], None],
    ) -> None:
        """If a saved tensor has been changed, `on_spoiled` gets the gradients that were complete before the error."""
        self._on_spoiled = on_spoiled
        self._recording: Recording | None = recording
        self._on_recorded, self._on_other_seeds = on_recorded, on_other_seeds
        self.outputs: Sequence[Any] = _detached(recording.outputs)
        self._attached = recording.outputs = _histories(recording.outputs)
        self._leaves, self.wiring = recording.leaves, recording.wiring
        self.differentiable: Sequence[bool] = recording.differentiable
        self.saved: Sequence[torch.Tensor] = ()

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors:
        recording, self._recording = self._recording, None
        if recording is None:
            self._on_other_seeds(tuple(seeds))
            return _gradients(self._attached, self._leaves, seeds, retain_graph=backward_keeps_graph())
        complete: Tensors = {}
        with ExitStack() as hooks:
            for position, leaf in enumerate(self._leaves):
                if leaf.requires_grad:
                    hooks.enter_context(leaf.register_hook(partial(_note_any, complete, position)))
            try:
                gradients = recording.backward(seeds, backward_keeps_graph())
            except RuntimeError as error:
                if "modified by an inplace operation" in str(error):
                    self._on_spoiled(complete)
                raise
        self._on_recorded(recording)
        return gradients


class YardstickPass:
    """Eager, with its backward pass where it can be timed."""

    def __init__(
        self,
        traced: TracedGraph,
        args: Sequence[Any],
        capture: Capture,
        on_timed: Callable[[float], None],
        on_other_seeds: OnOtherSeeds,
    ) -> None:
        began = time.perf_counter()
        self.wiring = capture.wiring
        self._seeded, self._on_timed, self._on_other_seeds = capture.seeded, on_timed, on_other_seeds
        self._leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in traced.tensors(args)]
        outputs = traced.run(traced.with_tensors(args, self._leaves))
        self.outputs: Sequence[Any] = _detached(outputs)
        self._attached = _histories(outputs)
        self.differentiable: Sequence[bool] = [getattr(output, "requires_grad", False) for output in self._attached]
        self.saved: Sequence[torch.Tensor] = ()
        self._forward_s = time.perf_counter() - began
        if not capture.seeded:
            on_timed(self._forward_s)

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors:
        began = time.perf_counter()
        gradients = _gradients(self._attached, self._leaves, seeds, retain_graph=backward_keeps_graph())
        if tuple(seeds) == self._seeded:
            self._on_timed(self._forward_s + time.perf_counter() - began)
        else:
            self._on_other_seeds(tuple(seeds))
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
        self.seeded = capture.seeded  # It serves no other backward pass.
        self._plans, self._lengths = runner.load(trial), runner.lengths
        began = time.perf_counter()
        results = iter(self._plans[0].run(tensors, ctrl_c_raises()))
        self.outputs: Sequence[Any] = capture.unpack_outputs(results)
        self.differentiable: Sequence[bool] = capture.differentiable
        self.wiring = capture.wiring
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

    def backward(self, seeds: Tensors, saved: Sequence[torch.Tensor]) -> Tensors:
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
        self,
        traced: TracedGraph,
        args: Sequence[Any],
        tensors: list[torch.Tensor],
        may_draw: bool = True,
        is_first: bool = False,
    ) -> None:
        """In a graph's first call nothing is known of its backward passes, so the batch is copied."""
        self._traced, self._args, self._tensors = traced, args, list(tensors)
        for position in traced.mutated:
            self._tensors[position] = tensors[position].clone()
        copied = {*may_change_unseen(tensors), *(_batch_among(tensors) if is_first else ())}.difference(traced.mutated)
        self._old_values = {position: tensors[position].detach().clone() for position in copied}
        self._versions = list(map(version_of, self._tensors))
        self._had_history = [tensor.requires_grad for tensor in tensors]  # A weight may be frozen only for this call.
        self._readers: Sequence[int] = ()
        self._draws = mark_draws() if may_draw else None
        self._autocast = (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    def forward_has_ended(self, wiring: Wiring) -> None:
        self._readers = wiring.readers
        if self._draws is not None:
            stop_noting_draws()

    def backward(self, seeds: Tensors, create_graph: bool) -> Tensors:
        return self.backward_as_far_as([], seeds, create_graph)[0]

    def backward_as_far_as(
        self, cuts: Sequence[tuple[Descent, torch.Tensor]], seeds: Tensors, create_graph: bool
    ) -> tuple[Tensors, list[torch.Tensor | None]]:
        """The gradients of the inputs, and of some outputs at which they stop. Each has its stand-in's history."""
        changed = [at for at, tensor in enumerate(self._tensors) if version_of(tensor) != self._versions[at]]
        seeded = sum(1 << output for output in seeds)
        if any(at not in self._old_values and (not self._readers or self._readers[at] & seeded) for at in changed):
            raise RuntimeError(_CHANGED_INPUT)
        spliced: Tensors = {}

        def cut_off(place: Place, values: dict[Any, Any]) -> None:
            for number, (descent, stand_in) in enumerate(cuts):
                if descent.final_after == place.node - 1:
                    tensor = values[self._traced.output_nodes[descent.output]]
                    with torch.enable_grad():
                        spliced[number] = _Splice.apply(stand_in, tensor.detach())
                    values.update({node: spliced[number] for node, value in values.items() if value is tensor})

        same_draws = nullcontext() if self._draws is None else private_draws(self._draws)
        with torch.enable_grad(), same_draws, torch.autocast("cpu", *self._autocast):
            inputs = [self._input_at(position) for position in range(len(self._tensors))]
            outputs = self._traced.run_stepwise(self._traced.with_tensors(self._args, inputs), cut_off)
        for position in self._old_values:  # Eager's backward pass reads the old activations, but the new inputs.
            inputs[position].data.copy_(self._tensors[position].data)
            if position in changed:  # Autograd raises if it has saved this one.
                torch.autograd.graph.increment_version(inputs[position])
        found = _gradients(
            outputs, [*inputs, *map(spliced.__getitem__, range(len(cuts)))], seeds, create_graph=create_graph
        )
        of_cuts = [found.pop(len(inputs) + number, None) for number in range(len(cuts))]
        return found, of_cuts

    def _input_at(self, position: int) -> torch.Tensor:
        """Views stop the gradient at this region's inputs; clones keep buffers from being updated twice."""
        tensor, had_history = self._tensors[position], self._had_history[position]
        if tensor.requires_grad != had_history:
            tensor = tensor.detach().requires_grad_(had_history)
        if position in self._old_values:
            return _Splice.apply(tensor, self._old_values[position].clone())  # type: ignore[no-any-return]
        return tensor.view_as(tensor) if had_history and position not in self._traced.mutated else tensor.clone()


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
