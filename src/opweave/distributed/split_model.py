"""`Pipeline` and `ModelParallel`: all ranks get the same batch, and each runs a part of its one captured program.

A step that cannot be captured whole is trained by every rank in full, eagerly, with a warning.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from opweave.capture.errors import UncapturableError
from opweave.capture.hooks import has_gradient_hooks
from opweave.capture.program import Ref
from opweave.capture.recording import Capture
from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.core.graph import Phase
from opweave.core.rank_plan import RankAction
from opweave.core.units import format_bytes
from opweave.distributed.dry_profile import DryProfiles
from opweave.distributed.local import PendingCall
from opweave.distributed.microbatches import joined, outline, split
from opweave.distributed.placing import Placing
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.relay import TURN, Relay, RelayPlan
from opweave.distributed.shards import Shards
from opweave.distributed.stages import StageArranger
from opweave.distributed.staging import Arranger, Staged, require_own_memory, require_reorderable
from opweave.distributed.strategies import Microbatch, ModelParallel, Pipeline
from opweave.reports.report import Report
from opweave.rewrites.shared_weights import with_partial_gradients
from opweave.runtime.batches import tensors_in
from opweave.runtime.comm.bucket import SPARSE_REFUSED
from opweave.runtime.comm.links import measure_transfer
from opweave.runtime.comm.roll_call import CAPTURING, TRAINING, fingerprint
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import Applied, Mode, StepOutcome, StepRequest
from opweave.runtime.updates import parameters_of

_CALLS_TO_SETTLE = 5  # Until then the batches' contents are compared too.
_OUTPUTS_FOR_THE_LOSS = 2
_MOST_PLANS, _ROLL_CALLS_ONLY = 32, 0
_TYPICAL_TRANSFER_BYTES = 2**20
_IN_FULL = " (eagerly, every rank trains the whole model)"
_DIFFERENCE = "were given different batches, or their models took different paths. All must pass the same batch"


class SplitModel(Ranks):
    pairwise = True

    def __init__(self, setup: Setup, strategy: Pipeline | ModelParallel, problem: str | None) -> None:
        """`problem` is why nothing can be scheduled here, if so."""
        model, limit_bytes = setup.model, setup.context.settings.memory_limit_bytes
        tensors = (*model.parameters(), *parameters_of(setup.optimizers), *model.buffers())
        state = list({id(tensor): tensor for tensor in tensors}.values())
        super().__init__(setup, state)
        self._strategy, self._shards = strategy, Shards(self.peers, state, setup.optimizers)
        self._profiles = DryProfiles(setup.context, self.peers)
        self._arranger: Arranger = (
            StageArranger(strategy.schedule, self.peers.size, lambda: self._link, limit_bytes)
            if isinstance(strategy, Pipeline)
            else Placing(strategy, self.peers, lambda: self._link, limit_bytes)
        )
        self._tracer = None if problem else setup.local.new_tracer(self._gather_for_capture, self._stage)
        self._content = self._microbatches = 0
        self._plans: dict[tuple[Staged, ...], tuple[RelayPlan, int]] = {}
        self._latest_plan: RelayPlan | None = None
        self.peers.share_memory(_ROLL_CALLS_ONLY, is_able=not problem)
        if problem:
            setup.context.fall_back(problem + _IN_FULL)

    @property
    def settled(self) -> bool:
        return self.calls >= _CALLS_TO_SETTLE

    @property
    def is_whole(self) -> bool:
        return self.peers.size == 1 or not self._shards.holders

    @cached_property
    def _link(self) -> Link:
        if torch.are_deterministic_algorithms_enabled():
            return Link()
        return measure_transfer(self.peers, _TYPICAL_TRANSFER_BYTES)

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, StepOutcome]:
        pipelined = isinstance(self._strategy, Pipeline)
        batches = split(self._strategy, args, kwargs) if isinstance(self._strategy, Pipeline) else [(args, kwargs, 1.0)]
        self._content = fingerprint(outline(batches, with_contents=self.calls <= _CALLS_TO_SETTLE))
        self._microbatches = len(batches)
        traced = self._trace(batches)
        if traced:
            results = self._run(traced, batches, request.loss_scale)
            outcome = StepOutcome(Mode.SCHEDULED, max(sum(one.prepared.pieces.size for one in traced), 1))
        else:
            results = self._run_in_full(batches, request.loss_scale)
            outcome = StepOutcome(Mode.PLAIN, eager_ops=1)
        return joined(results, [weight for _, _, weight in batches]) if pipelined else results[0], outcome

    def _trace(self, batches: Sequence[Microbatch]) -> list[PendingCall]:
        if self._tracer is None:
            return []
        traced: list[PendingCall] = []
        try:
            with self._shards.with_usual_strides():
                for args, kwargs, _ in batches:
                    traced.append(self._tracer.trace(args, kwargs))
                    self._check_inputs(traced, tensors_in([args, kwargs]))
        except UncapturableError as error:
            if error.maybe_users_error:
                self._raise_users_error(*batches[len(traced)][:2])
            if any(len(one.outputs) > _OUTPUTS_FOR_THE_LOSS for one in traced):
                # The model may have kept one, which was never filled in.
                raise OpweaveError(f"Cannot spread this step over the ranks: {error}.") from None
            self.setup.context.fall_back(f"{error}{_IN_FULL}")
            self._gather_for_capture()
            self.release()
            return []
        return traced

    def _raise_users_error(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """If the code is at fault, eager gives the real error, even with some weights missing."""
        buffers = [(buffer, buffer.clone()) for buffer in self.setup.model.buffers()]
        with self._shards.with_usual_strides(zeroed=True), torch.random.fork_rng(devices=[]):
            self.setup.loss_fn(self.setup.model, *args, **kwargs)
        for buffer, before in buffers:
            buffer.detach().copy_(before)

    def _check_inputs(self, traced: Sequence[PendingCall], batch: Sequence[torch.Tensor]) -> None:
        inputs, staged, known = traced[-1].inputs, traced[-1].prepared, self._shards.numbers
        unfilled = {id(output) for earlier in traced[:-1] for _, output in earlier.outputs}
        if not unfilled.isdisjoint(map(id, inputs)):
            raise UncapturableError("it carries a tensor from one micro-batch to the next")
        if any(id(inputs[at]) not in known or has_gradient_hooks(inputs[at]) for at in staged.contributors):
            raise UncapturableError("a tensor that needs a gradient has hooks, or is not a parameter")
        if any(id(inputs[at]) not in known and id(inputs[at]) not in map(id, batch) for at in staged.written):
            raise UncapturableError("it changes a tensor that is neither the model's nor the batch's")

    def _gather_for_capture(self) -> None:
        self.call_roll(CAPTURING, (self._content, _DIFFERENCE)).confirm()
        self._shards.gather()

    def _stage(self, capture: Capture, inputs: list[torch.Tensor], scratch: list[torch.Tensor] | None) -> Staged:
        if capture.has_sparse_gradients:
            raise OpweaveError(f"The model {SPARSE_REFUSED}.")
        require_own_memory(inputs)
        program, parts = with_partial_gradients(capture)
        state = {position: tensor for position, tensor in enumerate(inputs) if id(tensor) in self._shards.numbers}
        require_reorderable(program, state, several=isinstance(self._strategy, Pipeline))
        profiled = self._profiles.profiled(self._arranger.with_units(program), scratch)
        arrangement = self._arranger.arrange(profiled, self._microbatches)
        outputs = sum(type(output) is Ref for output in capture.outputs)
        return Staged(profiled, arrangement, outputs, parts, self.peers.rank, self.peers.size)

    def _run(self, traced: Sequence[PendingCall], batches: Sequence[Microbatch], loss_scale: float) -> list[Any]:
        staged: list[Staged] = [one.prepared for one in traced]
        plan, order = self._plan_for(tuple(staged))
        known = self._shards.numbers  # Other single numbers may be draws of Python's generator, or a rank's own.
        numbers = [item.item() for one in traced for item in one.inputs if id(item) not in known and item.dim() == 0]
        content = fingerprint(self._content, [one.fingerprint for one in staged], order, numbers)
        roll = self.call_roll(TRAINING, (content, _DIFFERENCE))
        self._hold_what_is_needed(traced)
        work = [(one, weight * loss_scale) for one, (_, _, weight) in zip(traced, batches, strict=True)]
        relay = Relay(self.peers, roll, content, plan, work)
        with _own_draws(self._seed(self.peers.rank) if any(one.draws for one in staged) else None):
            self.interpreter.perform(plan.plan.actions[self.peers.rank], relay.work)
        roll.confirm()
        return [one.result for one in traced]

    def _plan_for(self, staged: tuple[Staged, ...]) -> tuple[RelayPlan, int]:
        """With a fingerprint of its order."""
        if staged not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            turns = self._arranger.turns(staged)
            plan = RelayPlan(staged, turns, self._link)
            limit_bytes = self.setup.context.settings.memory_limit_bytes
            if limit_bytes is not None and (needed_bytes := max(plan.peaks_bytes)) > limit_bytes:
                self.setup.context.warn_of_memory(
                    f"With its messages, a rank needs about {format_bytes(needed_bytes)}: more than memory_limit."
                )
            self._plans[staged] = plan, fingerprint(turns)
        self._latest_plan = self._plans[staged][0]
        return self._plans[staged]

    def label_of(self, action: RankAction) -> tuple[str, Phase]:
        return (action.subject.name, action.subject.phase) if action.name == TURN else super().label_of(action)

    def _hold_what_is_needed(self, traced: Sequence[PendingCall]) -> None:
        shards, written = self._shards, set()
        needed: dict[int, set[int]] = {}
        for one in {id(one.prepared): one for one in traced}.values():
            for position, tensor in enumerate(one.inputs):
                number, ranks = shards.numbers.get(id(tensor)), one.prepared.users[position]
                if number is None or not ranks:
                    continue
                if position in one.prepared.written:
                    written.add(number)
                if number in written or isinstance(tensor, torch.nn.Parameter) or number in shards.holders:
                    needed.setdefault(number, set()).update(ranks)
                if position in one.prepared.contributors:
                    shards.contributors.setdefault(number, set()).update(one.prepared.contributors[position])
        if any(len(needed[number]) > 1 for number in written):
            raise OpweaveError("The micro-batches take different paths, and change one buffer on two ranks.")
        shards.keep_only(needed, written)

    def _run_in_full(self, batches: Sequence[Microbatch], loss_scale: float) -> list[Any]:
        self.call_roll(TRAINING, (self._content, _DIFFERENCE)).confirm()
        self._shards.sum_gradients(set(self._shards.contributors))
        eager = EagerRunner(self.setup.model, self.setup.loss_fn)
        with _own_draws(self.peers.shared(self._seed(0))):
            return [eager.run(args, kwargs, weight * loss_scale) for args, kwargs, weight in batches]

    def _seed(self, rank: int) -> int:
        return fingerprint(zlib.crc32(torch.get_rng_state().numpy().data), self.calls, rank)

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        parameters, numbers = parameters_of(self.setup.optimizers), self._shards.numbers
        self._shards.sum_gradients({numbers[id(parameter)] for parameter in parameters if id(parameter) in numbers})
        if max_norm is None or not self._tracer:
            return Applied()
        return Applied(grad_norm=self._shards.clip(parameters, max_norm))

    def make_whole(self) -> None:
        self._shards.gather()

    def on_use_between_calls(self) -> None:
        raise OpweaveError(
            self.peers.failure
            or f"Rank {self.peers.rank} holds only a part of the model and optimizer: call synchronize() on every rank."
        )

    def release(self) -> None:
        if self._tracer:
            self._tracer.close()
        self._tracer = None
        self._plans.clear()

    def facts(self) -> dict[str, Any]:
        return self._arranger.facts() | ({"simulated_step_s": self._latest_plan.step_s} if self._latest_plan else {})

    def described(self, report: Report) -> Report:
        return replace(
            super().described(report),
            runs=tuple(filter(None, [self._profiles.run])),
            planned=self._arranger.planned,
            simulated_peak_bytes=self._latest_plan.peaks_bytes[self.peers.rank] if self._latest_plan else None,
        )


@contextmanager
def _own_draws(seed: int | None) -> Iterator[None]:
    """Stages must not draw each other's masks, and the caller's generator must stay alike on all ranks."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield
