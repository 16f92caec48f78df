"""Two limits on a step's time. Both are arms, so that the machine's slow spells fall on them too."""

import copy
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring.arms import scheduled, settle
from benchmarks.workloads.models import Workload
from opweave.rewrites.kernels import has_onednn

_SQUARE = 1024


class WorkLimit:
    """The operators' one-thread times, each with its best kernel for that, summed and divided by the cores."""

    def __init__(self, workload: Workload) -> None:
        self._arm = scheduled(workload, "serial", threads=1)
        settle(self._arm)

    def timed_step_s(self) -> float:
        self._arm.timed_step_s()
        (run,) = self._arm.step.report().runs
        return sum(run.timeline.durations_s) / torch.get_num_threads()


class ArithmeticLimit:
    """The multiplications and additions of eager's products and convolutions, at the rate of a large matrix product."""

    def __init__(self, workload: Workload) -> None:
        formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            workload.loss_fn(copy.deepcopy(workload.model), *workload.make_batch()).backward()
        self._squares = counter.get_total_flops() / (2 * _SQUARE**3)
        self._matrices = torch.randn(2, _SQUARE, _SQUARE).unbind()

    def timed_step_s(self) -> float:
        times_s = []
        for product in (torch.mm, torch.ops.opweave.matmul, *[torch.ops.opweave.onednn_matmul] * has_onednn()):
            began = time.perf_counter()
            product(*self._matrices)
            times_s.append(time.perf_counter() - began)
        return min(times_s) * self._squares


def _convolution_backward(
    gradient: torch.Size, image: torch.Size, weight: torch.Size, *rest: object, **_: object
) -> int:
    """PyTorch's own formula counts a grouped weight gradient as a dense one."""
    transposed, wanted = rest[4], rest[-1]
    return 2 * (image if transposed else gradient).numel() * weight[1:].numel() * sum(wanted[:2])
