"""Runs a program on a GPU's streams, and races its plans against each other on real steps.

The race's verdict is final: timing a call means waiting for the GPU, and each plan's CUDA graph has memory of its own.
"""

import time
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opweave.capture.dependencies import graph_of
from opweave.capture.errors import UncapturableError
from opweave.capture.record.custom_operators import is_custom_operator
from opweave.core.picture import Picture
from opweave.core.plan import Plan
from opweave.core.stream_check import check_streams
from opweave.core.streams import SIDE
from opweave.core.timeline import Timeline
from opweave.core.topology import Topology
from opweave.ir.program import Program
from opweave.planners.streams.lowering import lower, peak_bytes
from opweave.planners.streams.regions import MEMORY_FACTOR, StreamProblem, plan_multi_stream, plan_one_stream
from opweave.reports.run import Run
from opweave.runtime.autocast import without_autocast
from opweave.runtime.context import StepContext
from opweave.runtime.cuda.first_run import FirstRun, Reference
from opweave.runtime.cuda.graph import CudaGraphProgram, NoRoomError, undone
from opweave.runtime.cuda.interpreter import Interpreter
from opweave.runtime.cuda.measure import Measurements
from opweave.runtime.cuda.updates import DeviceUpdates, UpdateBatch
from opweave.runtime.debug import DebugFolder
from opweave.runtime.errors import NO_GPU_MEMORY, UnschedulableError, preparing
from opweave.runtime.runner import Runner
from opweave.runtime.untimed import timing_may_decide
from opweave.search.race import Pace, Race
from opweave.search.trial import EAGER, Standing, Trial
from opweave.simulator.streams import run_on_streams

_PACE = Pace(most_rounds=4)
_HIDDEN_STATE = {"_cudnn_rnn": "cuDNN's RNN", "miopen_rnn": "MIOpen's RNN", "get_random_state": "checkpointing"}


class CudaRunner(Runner):
    def __init__(
        self,
        updates: DeviceUpdates,
        batches: Sequence[UpdateBatch],
        given: Sequence[torch.Tensor],
        context: StepContext,
    ) -> None:
        assert context.gpu is not None
        program, inputs = updates.lowered(batches), updates.lowered_inputs(batches, given)
        self._gpu, self._interpreter = context.gpu, Interpreter(program)
        self._updates, self._batches = updates, batches
        self._refuse_hidden_state()
        self.size = len(program.instructions)
        self._uncapturable: str | None = None
        self._seconds: Sequence[float] | None = None
        self._loaded: dict[Trial, CudaGraphProgram] = {}  # Only the latest, since each has memory of its own.
        self._without_graph: dict[Trial, str | None] = {}  # For each plan that has been compared with eager.
        trials = [Trial(plan) for plan in self._planned(program, inputs, context)]
        self._debug = DebugFolder()
        self._debug.write_program("captured", updates.program)
        self._debug.write_program("batched updates", program)
        self._race = Race(trials if timing_may_decide() else trials[-1:], _PACE)

    def _refuse_hidden_state(self) -> None:
        for number, item in enumerate(self._interpreter.program.instructions):
            if item.type in _HIDDEN_STATE:
                raise UnschedulableError(f"{_HIDDEN_STATE[item.type]} keeps random state that streams cannot follow")
            if is_custom_operator(item.op):  # Timing and checking would call it for steps that never happen, too.
                raise UnschedulableError(
                    f"a CUDA graph would not run the code of the custom operator {self._interpreter.describe(number)}. "
                    "Call PyTorch's operators directly to have the step scheduled"
                )

    @preparing()
    def _planned(self, program: Program, inputs: Sequence[torch.Tensor], context: StepContext) -> list[Plan]:
        self._graph = graph = graph_of(program, [1] * self.size, gate_backward=False)
        schedule, limit_bytes = context.settings.schedule, context.settings.memory_limit_bytes
        context.check_memory_limit(graph.ordinary_peak_bytes)
        plans = [plan_one_stream(graph)]
        try:
            with torch.no_grad(), without_autocast(), undone(self._gpu, []):
                measured = Measurements(self._gpu, self._interpreter, graph, inputs)
                self._seconds, self._uncapturable = measured.seconds, measured.without_graph
                if schedule != "serial":
                    room_bytes = limit_bytes or MEMORY_FACTOR * graph.ordinary_peak_bytes
                    plan = plan_multi_stream(StreamProblem(graph, measured.seconds, measured.speedup, room_bytes))
                    plans = [*plans, plan] if schedule == "auto" and plan.made_by != "serial" else [plan]
        except torch.OutOfMemoryError:
            context.fallbacks["the second stream: there was not enough memory to measure its operators"] = None
        for plan in plans:
            check_streams(lower(graph, plan), *self._interpreter.accesses())
        return plans

    @property
    def trial(self) -> Trial:
        return self._race.arm

    @property
    def winner(self) -> Trial | None:
        return self._race.leader if self._race.has_leader else None

    def is_verified(self, trial: Trial) -> bool:
        return trial in self._without_graph

    def verify(self, trial: Trial, given: Sequence[torch.Tensor], reference: Reference) -> None:
        """Raises `UncapturableError` if the plan's results are not eager's. The state is then as it was before."""
        updates, batches = self._updates, self._batches
        first = FirstRun(
            gpu=self._gpu,
            reference=reference,
            program=self._interpreter.program,
            inputs=updates.lowered_inputs(batches, given),
            parameters=list(map(updates.parameters_in, batches)),
            steps=updates.steps_among(given),
        )
        try:
            difference = first.difference(self._load(trial))
        except (torch.OutOfMemoryError, NoRoomError) as error:
            raise self._out_of_memory("to compare its plan with eager", error) from None
        if difference:
            self._loaded.clear()
            reason = f"in its first run, the {_name_of(trial)} plan differed from eager in {difference}"
            raise UncapturableError(reason, worth_pieces=False)
        self._without_graph[trial] = None

    def run(self, trial: Trial, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]:
        program = self._load(trial)
        try:
            results = program.run(self._updates.lowered_inputs(self._batches, inputs))
        except NoRoomError as error:
            raise self._out_of_memory("for its CUDA graph", error) from None
        if steps := self._updates.steps_among(inputs):
            torch._foreach_add_(steps, 1)
        self._without_graph[trial] = program.without_graph
        return results

    def _out_of_memory(self, purpose: str, error: Exception) -> UnschedulableError:
        """The eager step that follows needs the graph's pool, and whatever the failed calls still hold."""
        self._loaded.clear()
        traceback.clear_frames(error.__traceback__)
        return UnschedulableError(f"{NO_GPU_MEMORY} {purpose}. A smaller batch would leave room")

    def _load(self, trial: Trial) -> CudaGraphProgram:
        if trial not in self._loaded:
            assert trial.plan is not None
            commands, program = lower(self._graph, trial.plan), self._interpreter.program
            self._debug.write_plan(program, trial.plan, [str(item.op) for item in program.instructions])
            self._loaded = {trial: CudaGraphProgram(self._gpu, self._interpreter, commands, self._uncapturable)}
        return self._loaded[trial]

    def finished(self, trial: Trial, step_s: float) -> None:
        if self._race.is_over:
            return
        began = time.perf_counter()
        self._gpu.synchronize()
        self._race.observe(step_s + time.perf_counter() - began)

    def unload(self) -> None:
        self._loaded.clear()

    def facts(self, standing: Standing | None) -> dict[str, Any]:
        trial = EAGER if standing and standing.eager_won else self._race.leader
        plan, without_graph = trial.plan, self._without_graph.get(trial)
        raced_s = {_name_of(arm): seconds for arm, seconds in self._race.seconds().items()}
        if standing:
            raced_s = {_name_of(trial): standing.step_s, **raced_s, "eager": standing.eager_s}
        return {
            "plan": _name_of(trial),
            "ops_on_second_stream": plan.lanes.count((SIDE,)) if plan else 0,
            "cuda_graph": self.is_verified(trial) and not without_graph,
            "no_graph_because": without_graph,
            "peak_bytes": peak_bytes(self._graph, lower(self._graph, plan)) if plan else None,
            "raced_s": raced_s,
        }

    def profile(self) -> Run | None:
        """Each operator's time alone, one after the other."""
        if self._seconds is None:
            return None
        plan, clock_s = plan_one_stream(self._graph), np.cumsum([0.0, *self._seconds]).tolist()
        return Run(self._graph, plan, Timeline(clock_s[:-1], clock_s[1:], plan.lanes), Topology.flat(1), None)

    def picture(self) -> Picture | None:
        """The leading plan, as if its two streams did not slow each other."""
        if self._seconds is None or (plan := self._race.leader.plan) is None:
            return None
        timeline = run_on_streams(self._graph, self._seconds, np.full(self.size, 0.5), plan)
        return Picture(self._graph, timeline, ("main stream", "second stream"))


def _name_of(trial: Trial) -> str:
    return trial.plan.made_by if trial.plan else "eager"
