r"""Joins a region's forward pass to the user's autograd graph, so that `backward()` reaches its backward pass.

Outputs that reach the same inputs and are independent of each other are siblings, of one `_Gate`. Otherwise each output
gets a node of its own, and so does each group of inputs:

    trunk --> _Gate --> _Output (logits) --> StandIn --> _Output (loss)
    loss's own weights --> _Gate ------------------------/

Usually nobody looks at the gradient of the logits, so each `_Output` only leaves its seed. Autograd serves newer nodes
first, so the first `_Gate` finds all seeds, and runs the one scheduled backward pass. If someone does look, the
`_Output` works out its own share eagerly, and passes that on.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from opweave.capture.dynamo.thread_state import (
    backward_is_partial,
    backward_keeps_graph,
    when_backward_ends,
)
from opweave.capture.hooks import hooks_on_gradient
from opweave.capture.node_numbers import backward_number
from opweave.capture.places import failure_of
from opweave.capture.record.wiring import Descent
from opweave.core.errors import OpweaveError
from opweave.core.signals import handlers_errors_postponed
from opweave.jit.backward_timer import only_reads_the_clock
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
    wiring, outputs = forward.wiring, list(forward.outputs)
    if rerun:
        rerun.forward_has_ended(wiring)
    if not wiring.gates:
        return outputs
    positions = [position for position, flag in enumerate(forward.differentiable) if flag]
    backward = _Backward(owner, forward, rerun, positions, {each.output: each for each in wiring.lineage})
    first = _Gate.apply(backward, wiring.gates[0], None, *map(inputs.__getitem__, wiring.gates[0]))
    if not backward.lineage:
        for position, tensor in zip(positions, first, strict=True):
            outputs[position] = tensor
        return outputs
    gates = [*first]
    for gate in wiring.gates[1:]:
        gates += _Gate.apply(backward, gate, first, *map(inputs.__getitem__, gate))
    stand_ins: Tensors = {}
    for descent in backward.lineage.values():
        for ancestor in descent.ancestors:
            if ancestor not in stand_ins:
                stand_ins[ancestor] = StandIn.apply(outputs[ancestor])
                backward.watched.append((weakref.ref(outputs[ancestor]), hooks_on_gradient(outputs[ancestor])))
        earlier = [*map(stand_ins.__getitem__, descent.ancestors), *map(gates.__getitem__, descent.gates)]
        outputs[descent.output] = _Output.apply(backward, descent, outputs[descent.output], *earlier)
    return outputs


@dataclass
class _Collected:
    """What the outputs' own nodes have left for the gates, in one backward pass."""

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
        for reference, tables in self.watched:
            output = reference()
            has_hooks = not all(only_reads_the_clock(hook) for table in tables for hook in table.values())
            if has_hooks or (output is not None and (output.retains_grad or backward_is_partial())):
                return True
        return False

    def run(self, seeds: Tensors, saved: Callable[[], Sequence[torch.Tensor]]) -> Tensors:
        seeds = {position: _row_major(seeds[position]) for position in sorted(seeds)}
        rerun, create_graph = self._rerun_for(seeds), torch.is_grad_enabled()
        gradients, cause, began = None, _DIFFERENTIATED_AGAIN if create_graph else None, time.perf_counter()
        forward = None if create_graph else self.forward
        if isinstance(forward, ScheduledPass):
            if tuple(seeds) == forward.seeded:
                with handlers_errors_postponed():
                    gradients, cause = self._scheduled(forward, seeds, saved)
        elif forward is not None:
            gradients = forward.backward(seeds, ())
        if gradients is None:
            self.owner.on_rerun(tuple(seeds), cause)
            gradients = rerun.backward(seeds, create_graph)
        if not backward_keeps_graph():
            if isinstance(self.forward, ScheduledPass):  # The others have eager's graph, of which a part may be left.
                self.forward = None
            self._spend(seeds)
        self.owner.on_timed(time.perf_counter() - began)
        return gradients

    @staticmethod
    def _scheduled(
        forward: ScheduledPass, seeds: Tensors, saved: Callable[[], Sequence[torch.Tensor]]
    ) -> tuple[Tensors | None, str | None]:
        """The gradients, or else any cause beside the seeds."""
        tensors = saved()
        try:
            return forward.backward(seeds, tensors), None
        except InputsRefusedError:
            return None, None
        except Exception as error:
            if failure_of(error) or isinstance(error, MemoryError | OpweaveError | Warning):
                raise
            return None, f"a fault inside opweave ({error!r:.160})"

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
        if (number := backward_number()) not in self.collected:
            self.collected[number] = _Collected()
            when_backward_ends(partial(self.collected.pop, number))  # A pass need not come to every gate.
        return self.collected[number]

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
            self.forward = self.rerun = None


def _accumulate(totals: Tensors, gradients: Tensors) -> Tensors:
    for position, gradient in gradients.items():
        totals[position] = totals[position] + gradient if position in totals else gradient
    return totals


def _row_major(gradient: torch.Tensor) -> torch.Tensor:
    """One recording then serves whatever layout the gradient arrives in."""
    return (gradient.to_dense() if gradient.is_sparse else gradient).resolve_conj().resolve_neg().contiguous()


@with_read_only_hooks
class _Gate(torch.autograd.Function):
    """The first one holds the saved tensors. The others are given its result, to find them."""

    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, inputs: Sequence[int], first: Sequence[torch.Tensor] | None, *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        forward = backward.forward
        assert forward is not None
        ctx.backward_pass, ctx.inputs, ctx.first = backward, inputs, first
        ctx.set_materialize_grads(False)  # An unused parameter must keep `grad is None`.
        ctx.save_for_backward(*forward.saved)
        outputs = forward.outputs
        forward.outputs = forward.saved = ()  # Holding them would keep the graph alive in a cycle.
        if backward.lineage:
            return (torch.empty(0, dtype=torch.float32, device="cpu"),)
        return tuple(outputs[position] for position in backward.positions)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward: _Backward = ctx.backward_pass
        if backward.lineage:
            collected = backward.collecting()
        else:
            pairs = zip(backward.positions, output_gradients, strict=True)
            collected = _Collected({position: gradient for position, gradient in pairs if gradient is not None})
        if seeds := collected.seeds:
            collected.seeds, keeper = {}, ctx.first[0].grad_fn if ctx.first else ctx
            with backward.owner.lock:
                _accumulate(collected.gradients, backward.run(seeds, lambda: keeper.saved_tensors))
        return (None, None, None, *[collected.gradients.pop(position, None) for position in ctx.inputs])


@with_read_only_hooks
class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, descent: Descent, value: torch.Tensor, *earlier: torch.Tensor
    ) -> torch.Tensor:
        ctx.backward_pass, ctx.descent, ctx.stand_ins = backward, descent, earlier[: len(descent.ancestors)]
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
        return (None, None, None, *of_ancestors, *[None] * len(ctx.descent.gates))
