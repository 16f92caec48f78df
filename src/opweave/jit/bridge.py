r"""Joins a region's forward pass to the user's autograd graph, so that `backward()` reaches its backward pass.

Outputs that are independent of each other are siblings, of one node. Where one was computed from another, as a loss is
from logits, each gets a node of its own:

    inputs --> _Bridge --> _Output (logits) --> StandIn ---> _Output (loss)
                      \--------------------------------------/

Usually nobody looks at the gradient of the logits, so each `_Output` only leaves its seed for `_Bridge`, which runs the
one scheduled backward pass. If someone does look, it works out its own share eagerly, and passes that on.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opweave.capture.dynamo.thread_state import backward_is_partial, backward_keeps_graph, backward_number
from opweave.capture.hooks import hooks_on_gradient
from opweave.capture.places import failure_of
from opweave.capture.record.lineage import Descent
from opweave.core.errors import OpweaveError
from opweave.jit.node_hooks import with_read_only_hooks
from opweave.jit.passes import EagerRerun, Pass, ScheduledPass, StandIn, Tensors
from opweave.runtime.errors import InputsRefusedError

_DIFFERENTIATED_AGAIN = "its backward pass is differentiated again (create_graph=True)"
_LOOKED_INTO = "the gradient of one of its outputs is wanted, and another output was computed from that one"


class Owner(NamedTuple):
    """What a backward pass needs of its region."""

    on_rerun: Callable[[tuple[int, ...], str | None], None]  # Told the seeded outputs, and any other cause.
    on_timed: Callable[[float], None]
    lock: AbstractContextManager[Any]


def attach(forward: Pass, rerun: EagerRerun | None, inputs: list[torch.Tensor], owner: Owner) -> Sequence[Any]:
    """The pass's outputs, as results of its inputs."""
    if rerun:
        rerun.forward_has_ended()
    outputs = list(forward.outputs)
    positions = [position for position, flag in enumerate(forward.differentiable) if flag]
    if not positions:
        return outputs
    backward = _Backward(owner, forward, rerun, positions, {each.output: each for each in forward.lineage})
    attached = _Bridge.apply(backward, *inputs)
    if not backward.lineage:
        for position, tensor in zip(positions, attached, strict=True):
            outputs[position] = tensor
        return outputs
    stand_ins: Tensors = {}
    for descent in backward.lineage.values():
        for ancestor in descent.ancestors:
            if ancestor not in stand_ins:
                stand_ins[ancestor] = StandIn.apply(outputs[ancestor])
                backward.watched.append((weakref.ref(outputs[ancestor]), hooks_on_gradient(outputs[ancestor])))
        earlier = [stand_ins[ancestor] for ancestor in descent.ancestors]
        outputs[descent.output] = _Output.apply(backward, descent, outputs[descent.output], *attached, *earlier)
    return outputs


@dataclass
class _Collected:
    """What the outputs' own nodes have left for the bridge, in one backward pass."""

    seeds: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)


@dataclass
class _Backward:
    owner: Owner
    forward: Pass | None
    rerun: EagerRerun | None
    positions: list[int]  # Of the differentiable outputs.
    lineage: dict[int, Descent]  # By position.
    watched: list[tuple["weakref.ref[torch.Tensor]", list[dict[int, Any]]]] = field(default_factory=list)
    collected: dict[int, _Collected] = field(default_factory=dict)  # By backward pass.
    spent: set[int] = field(default_factory=set)  # Outputs whose graph a backward pass has freed.

    def is_looked_into(self) -> bool:
        """Whether anyone can see the gradient of an output that others were computed from."""
        for reference, hooks in self.watched:
            output = reference()
            if any(hooks) or (output is not None and (output.retains_grad or backward_is_partial())):
                return True
        return False

    def run(self, seeds: Tensors, saved: Callable[[], Sequence[torch.Tensor]]) -> Tensors:
        if not seeds:
            return {}
        seeds = {position: _row_major(seeds[position]) for position in sorted(seeds)}
        rerun, create_graph = self._rerun_for(seeds), torch.is_grad_enabled()
        gradients, cause, began = None, _DIFFERENTIATED_AGAIN if create_graph else None, time.perf_counter()
        if self.forward is not None and not create_graph:
            tensors = saved()
            try:
                gradients = self.forward.backward(seeds, tensors)
            except InputsRefusedError:
                pass
            except Exception as error:
                if failure_of(error) or isinstance(error, MemoryError | OpweaveError | Warning) or self._may_be_users():
                    raise
                cause = f"a fault inside opweave ({error!r:.160})"
            del tensors
        if gradients is None:
            self.owner.on_rerun(tuple(seeds), cause)
            gradients = rerun.backward(seeds, create_graph)
        if not backward_keeps_graph():
            self.forward = None
            self._spend(seeds)
        self.owner.on_timed(time.perf_counter() - began)
        return gradients

    def _may_be_users(self) -> bool:
        """Of an error that no operator of a program has raised."""
        return not isinstance(self.forward, ScheduledPass)

    def share_of(self, descent: Descent, seed: torch.Tensor, stand_ins: Sequence[torch.Tensor]) -> list[Any]:
        """Returns what the seed gives to each ancestor directly, and keeps what it gives to the inputs."""
        seeds, create_graph = {descent.output: seed}, torch.is_grad_enabled()
        rerun = self._rerun_for(seeds)
        self.owner.on_rerun(tuple(seeds), _DIFFERENTIATED_AGAIN if create_graph else _LOOKED_INTO)
        cuts = [(self.lineage[ancestor], item) for ancestor, item in zip(descent.ancestors, stand_ins, strict=True)]
        of_inputs, of_ancestors = rerun.backward_as_far_as(cuts, seeds, create_graph)
        _accumulate(self.collecting().gradients, of_inputs)
        if not backward_keeps_graph():
            self.spent.add(descent.output)
        return of_ancestors

    def collecting(self) -> _Collected:
        return self.collected.setdefault(backward_number(), _Collected())

    def _rerun_for(self, seeds: Tensors) -> EagerRerun:
        if self.rerun is None or not self.spent.isdisjoint(seeds):
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        return self.rerun

    def _spend(self, seeds: Tensors) -> None:
        """An output with a history of its own can still be differentiated later, as in eager."""
        self.spent.update(seeds)
        for descent in reversed(self.lineage.values()):
            if descent.output in self.spent:
                self.spent.update(descent.ancestors)
        if self.spent.issuperset(self.positions):
            self.rerun = None


def _accumulate(totals: Tensors, gradients: Tensors) -> Tensors:
    for position, gradient in gradients.items():
        totals[position] = totals[position] + gradient if position in totals else gradient
    return totals


def _row_major(gradient: torch.Tensor) -> torch.Tensor:
    """One recording then serves whatever layout the gradient arrives in."""
    return (gradient.to_dense() if gradient.is_sparse else gradient).resolve_conj().resolve_neg().contiguous()


@with_read_only_hooks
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
        return (torch.empty(0, dtype=torch.float32, device="cpu"),) if backward.lineage else outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward: _Backward = ctx.backward_pass
        collected = backward.collected.pop(backward_number(), None) or _Collected()
        if not backward.lineage:
            pairs = zip(backward.positions, output_gradients, strict=True)
            collected.seeds = {position: gradient for position, gradient in pairs if gradient is not None}
        with backward.owner.lock:
            gradients = _accumulate(backward.run(collected.seeds, lambda: ctx.saved_tensors), collected.gradients)
        return (None, *map(gradients.get, range(ctx.input_count)))


@with_read_only_hooks
class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, descent: Descent, value: torch.Tensor, _: torch.Tensor, *stand_ins: torch.Tensor
    ) -> torch.Tensor:
        ctx.backward_pass, ctx.descent, ctx.stand_ins = backward, descent, stand_ins
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, seed: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward: _Backward = ctx.backward_pass
        of_ancestors = [None] * len(ctx.stand_ins)
        if seed is not None and ctx.stand_ins and (torch.is_grad_enabled() or backward.is_looked_into()):
            with backward.owner.lock:
                of_ancestors = backward.share_of(ctx.descent, seed, ctx.stand_ins)
        elif seed is not None:
            backward.collecting().seeds[ctx.descent.output] = seed
        return (None, None, None, None, *of_ancestors)
