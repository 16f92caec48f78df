"""A captured piece of a model inside someone else's loop: its forward and its backward pass each run scheduled."""

import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.dynamo import WATCHED, graph_break_of, is_being_watched
from opweave.capture.guards import FROZEN_PYTHON_GENERATOR, freezes_python_generator, skip_function, tighten_guards
from opweave.capture.program import Ref
from opweave.capture.recording import Capture, Recording
from opweave.capture.selfcheck.dry_run import DryRunError
from opweave.capture.traced import Signature, TracedGraph
from opweave.runtime.cpu.executor import InputsRefusedError
from opweave.search.trial import EAGER
from opweave.step.bridge import attach
from opweave.step.catalogue import OVERLAPPING_INPUTS, Catalogue, Shape
from opweave.step.engine import Engine
from opweave.step.passes import Pass, RecordedPass, Replay, ScheduledPass, YardstickPass
from opweave.step.scheduled import Scheduled, UnschedulableError


class Region:
    def __init__(self, traced: TracedGraph, engine: Engine, graph_break: str | None) -> None:
        self.traced, self.engine = traced, engine
        self.shapes = Catalogue(traced)
        self.fallbacks: dict[str, None] = {f"graph break: {graph_break}": None} if graph_break else {}
        self.breaks = graph_break is not None
        self.scheduled: Scheduled | None = None  # The latest one used.
        self.ran_scheduled = False  # In the latest call.
        self.called_at = self.called_before = 0.0
        self.setup_s = 0.0
        self._lock = threading.RLock()  # Threads take turns, in both passes.
        # Dynamo shares a graph between models of one class; one parameter of each tells whom it has served.
        self.served: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @property
    def settled(self) -> bool:
        if self.scheduled:
            return self.scheduled.settled
        return any(shape.capture is None for shape in self.shapes.table.entries.values())

    def __call__(self, *args: Any) -> Sequence[Any]:
        with self._lock:
            return self.traced.with_identities(self._run(args), args)

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        self.called_before, self.called_at, self.ran_scheduled = self.called_at, time.perf_counter(), False
        tensors = self.traced.tensors(args)
        for tensor in tensors:
            if type(tensor) is torch.nn.Parameter:
                self.served[id(tensor)] = tensor
                break
        if is_being_watched():
            self.fallbacks[WATCHED] = None
            return self.traced.run(args)
        signature = self.traced.signature(args)
        shape = self.shapes.find(signature, args)
        if shape is None:
            if self.shapes.should_record(signature):
                return self._record(signature, args, tensors)
        elif shape.capture is None:
            self._fall_back(shape.problem)
        else:
            try:
                return self._run_scheduled(signature, shape, shape.capture, args, tensors)
            except InputsRefusedError:
                self._fall_back(OVERLAPPING_INPUTS)
            except UnschedulableError as error:
                self.retire(signature, str(error))
        return self.traced.run(args)

    def retire(self, signature: Signature, problem: str) -> None:
        self._fall_back(problem)
        self.shapes.retire(signature, problem)
        self.scheduled = None

    def _fall_back(self, problem: str) -> None:
        self.fallbacks[problem] = None
        self.engine.fall_back(problem, "part of the model")

    def _record(self, signature: Signature, args: Sequence[Any], tensors: list[torch.Tensor]) -> Sequence[Any]:
        if self.traced.returns_aliases:
            self.retire(signature, "it returns tensors that need gradients and share memory")
            return self.traced.run(args)
        replay = Replay(self.traced, args, tensors)
        recording = Recording(self.traced, args)
        recorded = RecordedPass(recording, partial(self._keep, signature))
        self.setup_s += time.perf_counter() - self.called_at
        if not any(recording.differentiable):
            self._keep(signature, recording)
        return self._attach(signature, recorded, replay, tensors)

    def _keep(self, signature: Signature, recording: Recording) -> None:
        if recording.problem:
            self.retire(signature, recording.problem)
        elif signature not in self.shapes.table.entries:
            self.shapes.keep(signature, recording.capture())

    def _run_scheduled(
        self, signature: Signature, shape: Shape, capture: Capture, args: Sequence[Any], tensors: list[torch.Tensor]
    ) -> Sequence[Any]:
        try:
            scheduled = self.scheduled = shape.scheduled(None, partial(self._prepare, capture), lambda: tensors)
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            return self.traced.run(args)
        trial = scheduled.tuner.trial
        if trial is EAGER and scheduled.settled:
            return self.traced.run(args)
        replay = Replay(self.traced, args, tensors) if capture.seeded else None
        if trial is EAGER:
            return self._attach(signature, YardstickPass(self.traced, args, capture, scheduled), replay, tensors)
        forward = ScheduledPass(capture, scheduled, trial, tensors)
        self.ran_scheduled = True
        return self._attach(signature, forward, replay, tensors)

    def _prepare(self, capture: Capture, operands: Sequence[torch.Tensor] | None) -> Scheduled:
        counts = len(self.traced.tensor_positions), sum(type(output) is Ref for output in capture.outputs)
        scheduled = Scheduled(capture.program, self.engine, operands, counts if capture.seeded else None)
        self.setup_s += time.perf_counter() - self.called_at
        return scheduled

    def _attach(
        self, signature: Signature, forward: Pass, replay: Replay | None, tensors: list[torch.Tensor]
    ) -> Sequence[Any]:
        return attach(forward, replay, tensors, partial(self._replaying, signature), self._lock)

    def _replaying(self, signature: Signature, seeded: tuple[int, ...], cause: str | None) -> None:
        """A replay costs a second forward pass, so a shape that would need it regularly runs eagerly instead."""
        shape = self.shapes.table.entries.get(signature)
        if cause:
            self.retire(signature, cause)
        elif shape and shape.capture and shape.capture.seeded != seeded:
            self.retire(signature, "its backward passes start from different outputs")


def region_of(module: torch.fx.GraphModule, engine: Engine) -> Region:
    """Call this from a Dynamo backend."""
    if freezes_python_generator():
        engine.fall_back(FROZEN_PYTHON_GENERATOR, "part of the model")
        skip_function(FROZEN_PYTHON_GENERATOR)
    tighten_guards(module)
    return Region(TracedGraph(module), engine, graph_break_of(module))
