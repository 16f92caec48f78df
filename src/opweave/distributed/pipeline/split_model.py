"""`Pipeline` and `ModelParallel`: the ranks of a pipeline get the same batch, and each runs a part of its one program.

A step that cannot be captured whole is trained by every rank in full, eagerly, with a warning.
"""

import gc
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.capture.errors import UncapturableError
from opweave.capture.hooks import has_gradient_hooks
from opweave.capture.loss import loss_of
from opweave.capture.optimizer_reach import OptimizerReach
from opweave.capture.record.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.core.graph import Phase
from opweave.core.rank_plan import RankAction
from opweave.distributed.guards.stale_weights import PartialWeightsGuard
from opweave.distributed.holdings import Holdings
from opweave.distributed.local import Applied, StepRequest
from opweave.distributed.pipeline.first_ranks_results import adopt_first_ranks_results
from opweave.distributed.pipeline.microbatches import BatchSplitter, joined, outline
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.distributed.pipeline.pipeline_replicas import PipelineReplicas
from opweave.distributed.pipeline.relay import TURN, Relay
from opweave.distributed.pipeline.shards import Shards
from opweave.distributed.pipeline.splitter import Splitter
from opweave.distributed.pipeline.staging import SplitProgram, Staged
from opweave.distributed.pipeline.stand_ins import StandInTracer
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import Microbatch, ModelParallel, Pipeline
from opweave.jit.outcome import Outcome
from opweave.machine.heap import release_malloc_memory
from opweave.reports.report import Report
from opweave.runtime.batches import tensors_in
from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import CAPTURING, EVALUATING, TRAINING, RollCall, fingerprint
from opweave.runtime.cpu.executor import release_recycled_memory
from opweave.runtime.cuda.device import seeded
from opweave.runtime.eager import EagerRunner
from opweave.runtime.updates import parameters_of

_CALLS_TO_SETTLE = 5  # Until then the batches are compared in full, and afterwards by a sample.
_OUTPUTS_FOR_THE_LOSS = 2
_ROLL_CALLS_ONLY = 0
_IN_FULL = " (eagerly, every rank trains the whole model)"
_NOT_IN_FULL = (
    "Cannot spread this step over the ranks: {}. The model came from the meta device, so none can run it all."
)
_DIFFERENCE = (
    "were given different batches, or their models took different paths, or only one has step hooks. "
    "All must pass the same batch"
)


class SplitModel(Ranks):
    pairwise = True

    def __init__(self, setup: Setup, strategy: Pipeline | ModelParallel, peers: Peers, problem: str | None) -> None:
        """`problem` is why nothing can be scheduled here, if so."""
        super().__init__(setup, [tensor for tensor in _state_of(setup) if not tensor.is_meta], peers)
        self._reach = OptimizerReach(setup.optimizers if peers.size > _replicas_of(strategy) else (), setup.model)
        problem = problem or next(filter(None, peers.gathered(self._reach.why_all_is_needed())), None)
        self._strategy, self.stays_apart = strategy, bool(setup.weights.sources)
        if problem and self.stays_apart:
            peers.close()
            raise OpweaveError(_NOT_IN_FULL.format(problem))
        self.replicas = _replicas_of(strategy)
        self.replica, self._pipeline, self._across = peers.rank * self.replicas // peers.size, peers, None
        if self.replicas > 1:
            self._pipeline, self._across = peers.as_grid(self.replicas)
        self._has_executor = not problem
        self._start_over()
        self._batch_splitter = BatchSplitter(strategy) if isinstance(strategy, Pipeline) else None
        self._has_updated = self._has_trained_last = False
        self._is_accumulating = False
        self._has_whole_gradients = False  # After a change of the model, the rest of an accumulation runs in full.
        self._content = self._microbatches = 0
        self._seeds = 0  # How many have been used.
        peers.share_memory(_ROLL_CALLS_ONLY, is_able=not problem)
        with self.working():
            self._shards.read(setup.weights)
        if problem:
            setup.context.fall_back(problem + _IN_FULL)

    def _start_over(self) -> None:
        setup, pipeline, across = self.setup, self._pipeline, self._across
        self._shards = shards = Shards(pipeline, _state_of(setup), setup.optimizers)
        self._others = across and PipelineReplicas(across, shards, pipeline.rank, self.trained, self._has_executor)
        self._splitter = Splitter(self._strategy, setup.context, shards, pipeline, across, self.stays_apart)
        self._tracer = (
            StandInTracer(
                setup.model, setup.loss_fn, setup.context, self._before_recording, self._prepare, self._holds_the_model
            )
            if self._has_executor
            else None
        )
        self.stale_weights = PartialWeightsGuard(
            setup.model, setup.optimizers, self.on_use_between_calls, shards.absent
        )

    def _follow_change(self) -> None:
        """Another model starts from rank 0's tensors, and is cut anew."""
        if self.stays_apart:
            if all(id(item) in self._shards.numbers for item in self.model_watch.parameters):
                return
            raise OpweaveError("A model from the meta device is never whole, so no weight can be added to it.")
        with self._shards.with_usual_strides():
            self.agree_on_changed_model()
        self.make_whole()
        self._has_whole_gradients |= self._is_accumulating
        self._shards.sum_gradients(set(self._shards.contributors))
        broadcast(self.peers, _state_of(self.setup))
        self.release()
        self._start_over()

    @property
    def settled(self) -> bool:
        return self.calls >= _CALLS_TO_SETTLE

    @property
    def is_whole(self) -> bool:
        return not self._shards.holders

    def _holds_the_model(self) -> bool:
        return self.is_whole and not self.stays_apart

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, Outcome]:
        self._seeds += 1
        self._has_trained_last = True
        result, size = self._call(args, kwargs, request.loss_scale, updating)
        self._is_accumulating = True
        if not updating:
            self.trained.note_call(parameters_of(self.setup.optimizers))
        return result, Outcome(scheduled_ops=size, eager_ops=0 if size else 1)

    def evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        spans = list(self.interpreter.spans)  # The report is about training.
        if self._has_trained_last:  # An evaluation needs far less, and may have to be traced.
            self._give_memory_back()
        self._has_trained_last = False
        with self.working(), torch.inference_mode(False), torch.no_grad():
            result, _ = self._call(args, kwargs, None, updating=False)
        self.interpreter.spans = spans
        return result

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float | None, updating: bool
    ) -> tuple[Any, int]:
        """An evaluation has no `loss_scale`. Also returns how many operators this rank scheduled."""
        trains, splitter = loss_scale is not None, self._batch_splitter
        if self.model_watch.has_changed():
            self._follow_change()
        doing = TRAINING if trains else EVALUATING
        batches = splitter.split(args, kwargs) if splitter else [(args, kwargs, 1.0)]
        compared = batches if splitter and splitter.has_split_fn else (args, kwargs)
        self._content = fingerprint(outline(compared, in_full=self.calls <= _CALLS_TO_SETTLE))
        self._microbatches = len(batches)
        if self._others:
            self.call_roll(doing).confirm()
        calls = self._trace(batches, trains)
        if self._others and self._others.any_has(not calls):
            calls = []
        if calls:
            size = self._run(calls, [weight * (loss_scale or 0.0) for _, _, weight in batches], doing, updating)
            results = [call.result for call in calls]
        else:
            size, results = 0, self._run_in_full(batches, loss_scale, doing)
        return joined(results, [weight for _, _, weight in batches]) if splitter else results[0], size

    def _roll_of_pipeline(self, doing: int, content: int) -> RollCall:
        return RollCall(self._pipeline, doing, self.calls, (content, _DIFFERENCE), self.pairwise)

    def _trace(self, batches: Sequence[Microbatch], trains: bool) -> list[PendingCall]:
        if self._tracer is None or (trains and self._has_whole_gradients):
            return []
        calls: list[PendingCall] = []
        try:
            if trains and (reason := self._reach.why_all_is_needed()):
                raise UncapturableError(reason)
            with self._shards.with_usual_strides():
                for args, kwargs, _ in batches:
                    calls.append(self._tracer.trace(args, kwargs, trains))
                    self._check_inputs(calls, tensors_in([args, kwargs]))
        except UncapturableError as error:
            if error.maybe_users_error:
                self._raise_users_error(*batches[len(calls)][:2])
            if self.stays_apart:
                raise OpweaveError(_NOT_IN_FULL.format(error)) from None
            if any(len(call.outputs) > _OUTPUTS_FOR_THE_LOSS for call in calls):
                # The model may have kept one, which was never filled in.
                raise OpweaveError(f"Cannot spread this step over the ranks: {error}.") from None
            self.setup.context.fall_back(f"{error}{_IN_FULL}", "this step" if trains else "this evaluation")
            return []
        return calls

    def _raise_users_error(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """If the code is at fault, eager gives the real error, even with some weights missing."""
        buffers = [(buffer, buffer.clone()) for buffer in self.setup.model.buffers()]
        with self._shards.with_usual_strides(), private_draws():
            self.setup.loss_fn(self.setup.model, *args, **kwargs)
        for buffer, before in buffers:
            buffer.detach().copy_(before)

    def _check_inputs(self, calls: Sequence[PendingCall], batch: Sequence[torch.Tensor]) -> None:
        inputs, known = calls[-1].inputs, self._shards.numbers
        program: SplitProgram = calls[-1].prepared
        unfilled = {id(output) for earlier in calls[:-1] for _, output in earlier.outputs}
        if not unfilled.isdisjoint(map(id, inputs)):
            raise UncapturableError("it carries a tensor from one micro-batch to the next")
        if any(id(inputs[at]) not in known or has_gradient_hooks(inputs[at]) for at, _ in program.parts):
            raise UncapturableError("a tensor that needs a gradient has hooks, or is not a parameter")
        if any(id(inputs[at]) not in known and id(inputs[at]) not in map(id, batch) for at in program.written):
            raise UncapturableError("it changes a tensor that is neither the model's nor the batch's")

    def _before_recording(self) -> None:
        self._roll_of_pipeline(CAPTURING, self._content).confirm()
        gc.collect()  # Tracing leaves much behind.
        self._give_memory_back()

    def _give_memory_back(self) -> None:
        if self._has_executor:
            release_recycled_memory()
        release_malloc_memory()

    def _prepare(
        self, capture: Capture, inputs: list[torch.Tensor], scratch: list[torch.Tensor] | None
    ) -> SplitProgram:
        return self._splitter.prepare(capture, inputs, scratch, self._microbatches)

    def _run(self, calls: Sequence[PendingCall], scales: Sequence[float], doing: int, updating: bool) -> int:
        plan, known = self._splitter.plan_for(calls), self._shards.numbers
        # Other single numbers may be draws of Python's generator, or a rank's own.
        numbers = [item.item() for call in calls for item in call.inputs if id(item) not in known and item.dim() == 0]
        content = fingerprint(self._content, plan.fingerprint, numbers)
        roll = self._roll_of_pipeline(doing, content)
        self._hold_what_is_needed(dict(zip(plan.staged, calls, strict=True)), roll, doing == TRAINING)
        relay = Relay(self._pipeline, roll, content, plan, calls, scales)
        actions, work = plan.plan.actions[self._pipeline.rank], relay.work
        if self._others and updating:
            actions, reducing = self._others.begin_update(parameters_of(self.setup.optimizers), plan, calls)
            work = {**work, **reducing}
        draws = any(one.split.draws for one in plan.staged)
        self._seeds += draws and doing == EVALUATING
        with seeded(self._seed(self.peers.rank), ()) if draws else nullcontext():
            self.interpreter.perform(actions, work)
        roll.confirm()
        return max(sum(one.pieces.size for one in plan.staged), 1)

    def label_of(self, action: RankAction) -> tuple[str, Phase]:
        return (action.subject.name, action.subject.phase) if action.name == TURN else super().label_of(action)

    def _hold_what_is_needed(self, calls: Mapping[Staged, PendingCall], roll: RollCall, trains: bool) -> None:
        shards, written = self._shards, set()
        needed: dict[int, set[int]] = {}
        for staged, call in calls.items():
            for position, tensor in enumerate(call.inputs):
                number, ranks = shards.numbers.get(id(tensor)), staged.users[position]
                if number is None or not ranks:
                    continue
                if position in staged.split.written:
                    written.add(number)
                if number in written or isinstance(tensor, torch.nn.Parameter) or number in shards.holders:
                    needed.setdefault(number, set()).update(ranks)
        if self._others:
            needed, written = self._others.needs_of_all(needed, written, trains)
        if any(len(needed[number]) > 1 for number in written):
            raise OpweaveError("The micro-batches take different paths, and change one buffer on two ranks.")
        if shards.would_change(needed, written, trains):
            roll.confirm()
        shards.place(needed, written, trains)
        for staged, call in calls.items():
            for position, ranks in staged.contributors.items():
                shards.contributors.setdefault(shards.numbers[id(call.inputs[position])], set()).update(ranks)

    def _run_in_full(self, batches: Sequence[Microbatch], loss_scale: float | None, doing: int) -> list[Any]:
        self._roll_of_pipeline(doing, self._content).confirm()
        self.make_whole()
        eager = EagerRunner(self.setup.model, self.setup.loss_fn)
        with seeded(self._pipeline.shared(self._seed(self.peers.rank)), self.setup.model.parameters()):
            if loss_scale is None:
                return [eager.forward(args, kwargs) for args, kwargs, _ in batches]
            if not self._has_whole_gradients:
                self.release()
            self._shards.sum_gradients(set(self._shards.contributors))
            results = [eager.run(args, kwargs, weight * loss_scale) for args, kwargs, weight in batches]
        adopt_first_ranks_results(self._pipeline, _state_of(self.setup), list(map(loss_of, results)))
        return results

    def _seed(self, rank: int) -> int:
        """Stages must not draw each other's masks, and the caller's generators must stay alike on all ranks."""
        return fingerprint(zlib.crc32(torch.get_rng_state().numpy().data), self._seeds, rank)

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        parameters, numbers = parameters_of(self.setup.optimizers), self._shards.numbers
        self._shards.sum_gradients({numbers[id(parameter)] for parameter in parameters if id(parameter) in numbers})
        if self._others:
            self._others.finish_update(parameters, self.interpreter)
        self.trained.note_update()
        if not self._has_updated:  # The first is the optimizer's own step(), which needs room for temporaries.
            self._give_memory_back()
        self._has_updated, self._is_accumulating, self._has_whole_gradients = True, False, False
        if max_norm is None or not self._tracer:
            return Applied()
        return Applied(grad_norm=self._shards.clip(parameters, max_norm))

    def make_whole(self) -> None:
        if not self.is_whole:
            self._give_memory_back()
        self._shards.gather()

    def on_use_between_calls(self) -> None:
        advice = "call synchronize() on every rank" + ("" if self.peers.connected else ", before close()")
        raise OpweaveError(
            self.peers.failure or f"Rank {self.peers.rank} holds only a part of the model and optimizer: {advice}."
        )

    @contextmanager
    def holdings(self, loading: bool) -> Iterator[Holdings]:
        self._give_memory_back()
        if loading and self._tracer:
            self._shards.spread()
        yield self._shards.holdings()

    def progress(self) -> dict[str, Any]:
        return {"seeds": self._seeds, "arrangement": self._splitter.arranger.basis()}

    def resume(self, progress: Mapping[str, Any]) -> None:
        self._shards.forget_gradients()
        self.trained.note_update()
        self._is_accumulating = self._has_whole_gradients = False
        self._seeds = progress.get("seeds", self._seeds)
        self._splitter.arranger.resume(progress.get("arrangement", {}))

    def release(self) -> None:
        if self._tracer:
            self._tracer.close()
        self._tracer = None
        self._splitter.plans.clear()

    def facts(self) -> dict[str, Any]:
        plan, facts = self._splitter.latest_plan, self._splitter.arranger.facts()
        return facts | {"replicas": self.replicas} | ({"simulated_step_s": plan.step_s} if plan else {})

    def described(self, report: Report) -> Report:
        plan = self._splitter.latest_plan
        return replace(
            super().described(report),
            runs=tuple(filter(None, [self._splitter.profiles.run])),
            planned=self._splitter.arranger.planned,
            simulated_peak_bytes=plan.peaks_bytes[self._pipeline.rank] if plan else None,
        )


def _replicas_of(strategy: Pipeline | ModelParallel) -> int:
    return strategy.replicas if isinstance(strategy, Pipeline) else 1


def _state_of(setup: Setup) -> list[torch.Tensor]:
    tensors = (*setup.model.parameters(), *parameters_of(setup.optimizers), *setup.model.buffers())
    return list({id(tensor): tensor for tensor in tensors}.values())
