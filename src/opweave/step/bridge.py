"""Joins a region's forward pass to the user's autograd graph, so that `backward()` reaches its backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opweave.capture.dynamo import backward_keeps_graph
from opweave.runtime.cpu.executor import InputsRefusedError
from opweave.step.passes import Pass, Replay

OnReplay = Callable[[tuple[int, ...], bool], None]  # Told the seeded outputs, and whether a graph is being created.


def attach(forward: Pass, replay: Replay | None, inputs: list[torch.Tensor], on_replay: OnReplay) -> Sequence[Any]:
    """The pass's outputs, as results of its inputs."""
    outputs = list(forward.outputs)
    if positions := [position for position, flag in enumerate(forward.differentiable) if flag]:
        attached = _Bridge.apply(_Backward(on_replay, forward, replay, positions), *inputs)
        for position, tensor in zip(positions, attached, strict=True):
            outputs[position] = tensor
    return outputs


@dataclass
class _Backward:
    on_replay: OnReplay
    forward: Pass | None
    replay: Replay | None
    positions: list[int]  # Of the differentiable outputs.

    def run(
        self, output_gradients: Sequence[torch.Tensor | None], saved: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        if self.forward is None or self.replay is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        pairs = zip(self.positions, output_gradients, strict=True)
        seeds = {position: _row_major(gradient) for position, gradient in pairs if gradient is not None}
        create_graph = torch.is_grad_enabled()
        gradients: dict[int, torch.Tensor] | None = None if seeds else {}
        if seeds and not create_graph:
            try:
                gradients = self.forward.backward(seeds, saved)
            except InputsRefusedError:
                gradients = None
        if gradients is None:
            self.on_replay(tuple(seeds), create_graph)
            gradients = self.replay.backward(seeds, create_graph)
        if not backward_keeps_graph():
            self.forward = self.replay = None
        return gradients


def _row_major(gradient: torch.Tensor) -> torch.Tensor:
    """One recording then serves whatever layout the gradient arrives in."""
    return (gradient.to_dense() if gradient.is_sparse else gradient).resolve_conj().resolve_neg().contiguous()


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        forward = backward.forward
        assert forward is not None
        ctx.backward_pass, ctx.input_count = backward, len(tensors)
        ctx.set_materialize_grads(False)  # An unused parameter must keep `grad is None`.
        ctx.save_for_backward(*forward.saved)
        outputs = tuple(forward.outputs[position] for position in backward.positions)
        forward.outputs = forward.saved = ()  # Holding them would keep the graph alive in a cycle.
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.backward_pass.run(output_gradients, ctx.saved_tensors)
        return (None, *map(gradients.get, range(ctx.input_count)))
