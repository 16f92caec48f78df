"""One program's plans on the GPU, raced against each other and eager on real steps."""

import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
import torch

from opweave.capture import operators
from opweave.capture.dependencies import graph_of
from opweave.capture.program import Program
from opweave.core.picture import Picture
from opweave.core.plan import Plan
from opweave.core.stream_check import check_streams
from opweave.core.streams import SIDE
from opweave.core.timeline import Timeline
from opweave.core.topology import Topology
from opweave.core.units import format_bytes
from opweave.planners.streams.lowering import lower, peak_bytes
from opweave.planners.streams.regions import MEMORY_FACTOR, StreamProblem, plan_multi_stream, plan_one_stream
from opweave.reports.run import Run
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.cuda.interpreter import Interpreter
from opweave.runtime.cuda.measure import Measurements
from opweave.runtime.cuda.replay import Replay, undone
from opweave.simulator.streams import run_on_streams
from opweave.step.engine import Engine
from opweave.step.scheduled import UnschedulableError, preparing

EAGER = "eager"
_CALLS_EACH = 5  # The first is not timed.
_HIDDEN_STATE = {"_cudnn_rnn": "cuDNN's RNN", "miopen_rnn": "MIOpen's RNN", "get_random_state": "checkpointing"}


class Contest:
    def __init__(self, gpu: Gpu, program: Program, inputs: Sequence[torch.Tensor], engine: Engine) -> None:
        for item in program.instructions:
            if item.type in _HIDDEN_STATE:
                raise UnschedulableError(f"{_HIDDEN_STATE[item.type]} keeps random state that streams cannot follow")
        self._gpu, self._interpreter, self.written = gpu, Interpreter(program), program.written_inputs()
        self.size, self.verified, self._began = len(program.instructions), set[str](), 0.0
        self._seconds: Sequence[float] | None = None
        self._plans, self._replays = self._planned(program, inputs, engine), dict[str, Replay]()
        self._arms = list(self._plans)[-1:] if torch.are_deterministic_algorithms_enabled() else [EAGER, *self._plans]
        self._may_win = [arm for arm in self._arms if arm != EAGER or not engine.settings.strict]
        self._times_s: dict[str, list[float]] = {arm: [] for arm in self._arms}
        self.arm, self.settled = self._arms[0], len(self._arms) == 1

    @preparing()
    def _planned(self, program: Program, inputs: Sequence[torch.Tensor], engine: Engine) -> dict[str, Plan]:
        operators.declare()
        self._graph = graph = graph_of(program, [1] * self.size, gate_backward=False)
        schedule, limit_bytes = engine.settings.schedule, engine.settings.memory_limit_bytes
        if limit_bytes is not None and graph.ordinary_peak_bytes > limit_bytes:
            need = format_bytes(graph.ordinary_peak_bytes)
            engine.exceed_memory(
                f"memory_limit is {format_bytes(limit_bytes)}, but even in eager's order the step needs {need}"
            )
        plans = {"serial": plan_one_stream(graph)}
        try:
            with torch.no_grad(), torch.autocast(self._gpu.device.type, enabled=False), undone(self._gpu, []):
                measured = Measurements(self._gpu, self._interpreter, graph, inputs)
                self._seconds = measured.seconds
                if schedule != "serial":
                    room_bytes = limit_bytes or MEMORY_FACTOR * graph.ordinary_peak_bytes
                    plan = plan_multi_stream(StreamProblem(graph, measured.seconds, measured.speedup, room_bytes))
                    plans = (plans if schedule == "auto" else {}) | {plan.made_by: plan}
        except torch.OutOfMemoryError:
            engine.fallbacks["the second stream: there was not enough memory to measure its operators"] = None
        for plan in plans.values():
            check_streams(lower(graph, plan), *self._interpreter.accesses())
        return plans

    def replay(self) -> Replay:
        """Only the current arm's is kept, since each graph has memory of its own."""
        if self.arm not in self._replays:
            self._replays = {self.arm: Replay(self._gpu, self._interpreter, lower(self._graph, self._plans[self.arm]))}
        return self._replays[self.arm]

    def begin(self) -> None:
        if not self.settled:
            self._gpu.synchronize()
            self._began = time.perf_counter()

    def end(self) -> None:
        if self.settled:
            return
        self._gpu.synchronize()
        self._times_s[self.arm].append(time.perf_counter() - self._began)
        waiting = [arm for arm in self._arms if len(self._times_s[arm]) < _CALLS_EACH]
        self.arm, self.settled = waiting[0] if waiting else min(self._may_win, key=self._median_s), not waiting

    def _median_s(self, arm: str) -> float:
        return median(self._times_s[arm][1:])

    def raced_s(self) -> dict[str, float]:
        return {arm: self._median_s(arm) for arm in self._arms if len(self._times_s[arm]) >= _CALLS_EACH}

    def facts(self) -> dict[str, Any]:
        plan, replay = self._plans.get(self.arm), self._replays.get(self.arm)
        return {
            "plan": self.arm,
            "ops_on_second_stream": plan.lanes.count((SIDE,)) if plan else 0,
            "cuda_graph": bool(replay and not replay.without_graph),
            "no_graph_because": replay and replay.without_graph,
            "peak_bytes": peak_bytes(self._graph, lower(self._graph, plan)) if plan else None,
            "raced_s": self.raced_s(),
        }

    def profile(self) -> Run | None:
        """Each operator's time alone, one after the other."""
        if self._seconds is None:
            return None
        plan, clock_s = plan_one_stream(self._graph), np.cumsum([0.0, *self._seconds]).tolist()
        return Run(self._graph, plan, Timeline(clock_s[:-1], clock_s[1:], plan.lanes), Topology.flat(1), None)

    def picture(self) -> Picture | None:
        """The current plan, as if its two streams did not slow each other."""
        if self._seconds is None or (plan := self._plans.get(self.arm)) is None:
            return None
        timeline = run_on_streams(self._graph, self._seconds, np.full(self.size, 0.5), plan)
        return Picture(self._graph, timeline, ("main stream", "second stream"))
