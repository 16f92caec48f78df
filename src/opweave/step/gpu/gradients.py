"""Gets a step's gradients on a GPU: as one graph on streams, or else in plain eager."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule
from torch.optim import Optimizer

from opweave.capture.dynamo import WATCHED, CompiledLoss, UncapturableError, is_backward_watched
from opweave.capture.guards import traced_whole
from opweave.reports.report import Report
from opweave.runtime.cuda.device import Gpu
from opweave.step.call import Call
from opweave.step.eager import EagerGradients
from opweave.step.engine import Engine
from opweave.step.gpu.contest import EAGER, Contest
from opweave.step.gpu.step import GpuStep, MismatchError


class GpuGradients(EagerGradients):
    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[..., Any],
        engine: Engine,
        gpu: Gpu,
        optimizers: Sequence[Optimizer],
    ) -> None:
        super().__init__(model, loss_fn)
        self._engine, self._gpu, self._optimizers = engine, gpu, optimizers
        self._compiled: CompiledLoss | None = CompiledLoss(self._compile, whole=True)
        self._steps: list[GpuStep] = []
        self._call: Call | None = None
        self._latest: Contest | None = None

    @property
    def updates_in_graph(self) -> bool:
        return self._compiled is not None

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
        for step in self._steps:
            step.ran = None
        if watched := is_backward_watched():
            self._engine.fallbacks[WATCHED] = None
        if self._compiled is None or watched:
            return super()._forward(args, kwargs, call)
        self._call = call
        try:
            return self._compiled(self._loss_fn, self.model, args, kwargs)
        except (UncapturableError, MismatchError) as error:
            reason, is_users = str(error), getattr(error, "maybe_users_error", False)
        finally:
            self._call = None
        call.shield.release()
        # If the user's code is at fault, eager raises the real error here, and the next call is captured afresh.
        result = super()._forward(args, kwargs, call) if is_users else None
        self._engine.fall_back(reason)
        self._stay_eager()
        self._latest = None
        return result if is_users else super()._forward(args, kwargs, call)

    def _compile(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        traced, position = traced_whole(module, self._optimizers, self._gpu.device)
        if position is None:
            return module.forward
        step = GpuStep(traced, position, self._engine, self._gpu, self._optimizers)
        self._steps.append(step)
        self.wholes.append(step)
        return lambda *inputs: step.run(inputs, self._call)  # type: ignore[arg-type]

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, step_s: float) -> None:
        contest = next((step.ran for step in self._steps if step.ran), None)
        if call.fell_back or self._compiled is None:
            self.settled, self._latest = True, None if call.fell_back else self._latest
        elif contest:
            contest.end()
            self.settled, self._latest = contest.settled, contest
            if contest.settled and contest.arm == EAGER:
                self._engine.fallbacks["plain eager won the race"] = None
                self._stay_eager()

    def _stay_eager(self) -> None:
        for step in self._steps:
            step.shapes.clear()
            step.contests.clear()
        if self._compiled:
            self._compiled.close()
        self._compiled, self._steps = None, []

    def described(self, report: Report) -> Report:
        if (contest := self._latest) is None:
            return report
        raced_s = contest.raced_s() if contest.settled else {}
        times = {"eager_s": raced_s.get(EAGER), "step_s": raced_s.get(contest.arm)}
        return replace(report, gpu=contest.facts(), gpu_profile=contest.profile(), planned=contest.picture(), **times)  # type: ignore[arg-type]

    def close(self) -> None:
        self._stay_eager()
        self._latest = None
        del self.model, self._loss_fn, self._optimizers  # Dynamo never lets go of a backend, and so of this object.
