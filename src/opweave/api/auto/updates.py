"""Stands in for the arithmetic of torch's optimizers and of gradient clipping.

An optimizer's own `step()` still runs, with its hooks, its closure and its state. Only the function that it calls for
each group of parameters is replaced. Each stand-in is timed against the original, and gives way unless it is faster.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from statistics import median
from types import FrameType
from typing import Any

import torch
from torch.nn.utils import clip_grad

from opweave.api.auto.budget import WAIT_S
from opweave.api.auto.candidate import fault_in_opweave
from opweave.api.auto.forecast import RateWatch
from opweave.api.auto.patches import Patches
from opweave.core.signals import handlers_errors_postponed
from opweave.machine.reproducibility import is_reproducible

Kwargs = dict[str, Any]
_DECLINED = object()
_EAGER_SAMPLES, _NATIVE_SAMPLES = 3, 12
_LEAST_WORK_S, _MUST_TAKE_UNDER = 0.1, 0.95
_MOST_TIMINGS = 256
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_CLEARLY_UNDER = 0.999  # Of the largest norm, so that eager's factor is exactly 1.


class _Timing:
    """Of one function on one list of tensors."""

    def __init__(self) -> None:
        self.eager_s: deque[float] = deque(maxlen=5)
        self.native_s: list[float] = []
        self.usual_s = 0.0  # In eager.
        self.is_beaten = False


class NativeUpdates:
    def __init__(self, patches: Patches, rates: RateWatch) -> None:
        self._patches, self._rates = patches, rates
        self._timings: dict[Hashable, _Timing] = {}
        self._first_called_at: float | None = None
        self._kernels: Any = None  # Set once the native code is loaded.
        self.eager_s = self.as_eager_s = self.native_s = self.own_cost_s = 0.0
        self.calls = self.native_steps = 0
        self.reason = ""  # Why nothing runs natively.

    @property
    def saved_s(self) -> float:
        return self.as_eager_s - self.native_s - self.own_cost_s

    def begin(self) -> None:
        for name in ("adam", "sgd", "rmsprop", "adagrad"):
            self._patches.stand_in(sys.modules[f"torch.optim.{name}"], name, self._update)
        self._patches.stand_in(torch.optim.Optimizer, "zero_grad", self._zero_gradients)
        self._patches.stand_in(clip_grad, "_get_total_norm", self._total_norm)
        self._patches.stand_in(clip_grad, "_clip_grads_with_norm_", self._scale)

    def _update(self, original: Callable[..., Any], caller: FrameType, args: Sequence[Any], kwargs: Kwargs) -> Any:
        def natively() -> Any:
            are_plain = len(args) > 1 and _are_plain(args[0]) and _are_plain(args[1])
            if not (are_plain and self._kernels.update(caller, args, kwargs)):
                return _DECLINED
            self.native_steps += 1
            return None

        self._rates.note(args and args[0], kwargs.get("lr"))
        self._patches.has_stale_casts |= torch.is_autocast_enabled("cpu")
        return self._faster_of(original, natively, args, kwargs)

    def _zero_gradients(self, original: Callable[..., Any], _: FrameType, args: Sequence[Any], kwargs: Kwargs) -> Any:
        def natively() -> Any:
            if not (args and kwargs.get("set_to_none", args[-1])):
                return _DECLINED
            for group in args[0].param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
            return None

        return self._faster_of(original, natively, args, kwargs)

    def _total_norm(self, original: Callable[..., Any], _: FrameType, args: Sequence[Any], kwargs: Kwargs) -> Any:
        def natively() -> Any:
            is_usual = len(args) > 1 and args[1] == 2 and _are_plain(args[0])
            norm = torch.ops.opweave.total_norm.default(args[0]) if is_usual else None
            return _DECLINED if norm is None else norm

        return self._faster_of(original, natively, args, kwargs)

    def _scale(self, original: Callable[..., Any], _: FrameType, args: Sequence[Any], kwargs: Kwargs) -> Any:
        def natively() -> Any:
            is_usual = len(args) > 2 and _are_plain(args[0]) and type(args[2]) is torch.Tensor and args[2].is_cpu
            if not (is_usual and args[2].item() + 1e-6 < _CLEARLY_UNDER * float(args[1])):
                return original(*args, **kwargs)
            torch.autograd.graph.increment_version([item.grad for item in args[0] if item.grad is not None])
            return None

        return self._faster_of(original, natively, args, kwargs)

    def _faster_of(
        self, original: Callable[..., Any], natively: Callable[[], Any], args: Sequence[Any], kwargs: Kwargs
    ) -> Any:
        self.calls += 1
        timing = self._timing_for(original, args)
        if timing.usual_s and not (timing.is_beaten or self.reason or torch.are_deterministic_algorithms_enabled()):
            began = time.perf_counter()
            with handlers_errors_postponed():
                try:
                    result = natively()
                except Exception as error:  # Each checks all its tensors before it writes to any.
                    result, self.reason = _DECLINED, fault_in_opweave(error)
            if result is not _DECLINED:
                self._book(timing, time.perf_counter() - began)
                return result
            timing.is_beaten = not timing.native_s
        began = time.perf_counter()
        result = original(*args, **kwargs)
        timing.eager_s.append(time.perf_counter() - began)
        self.eager_s += timing.eager_s[-1]
        if not timing.usual_s and len(timing.eager_s) >= _EAGER_SAMPLES and self._is_ready():
            timing.usual_s = min(timing.eager_s)  # A few slow calls must not inflate the gain of all later ones.
        return result

    def _timing_for(self, original: Callable[..., Any], args: Sequence[Any]) -> _Timing:
        subject = args[0] if args else None
        has_tensors = type(subject) is list and subject and type(subject[0]) in _PLAIN
        key = (original, len(subject), subject[0].shape, subject[-1].shape) if has_tensors else (original, id(subject))  # type: ignore[arg-type, index]
        if (timing := self._timings.get(key)) is None:
            if len(self._timings) == _MOST_TIMINGS:
                self._timings.clear()
            timing = self._timings[key] = _Timing()
        return timing

    def _book(self, timing: _Timing, seconds: float) -> None:
        self.as_eager_s += timing.usual_s
        self.native_s += seconds
        if len(timing.native_s) < _NATIVE_SAMPLES:
            timing.native_s.append(seconds)
            is_judged = len(timing.native_s) == _NATIVE_SAMPLES and not is_reproducible()
            timing.is_beaten = is_judged and median(timing.native_s) > _MUST_TAKE_UNDER * timing.usual_s

    def _is_ready(self) -> bool:
        """The native code is loaded once updates have taken a while, unless a module has needed it sooner."""
        if self._kernels or self.reason:
            return not self.reason
        now = time.perf_counter()
        self._first_called_at = self._first_called_at or now
        is_due = now - self._first_called_at > WAIT_S and self.eager_s > _LEAST_WORK_S and not is_reproducible()
        if not (is_due or hasattr(torch.ops.opweave, "update_all")):
            return False
        with handlers_errors_postponed():
            try:
                from opweave.api.auto.update_kernels import UpdateKernels, problem_with_kernels

                self.reason, self._kernels = problem_with_kernels() or "", UpdateKernels()
            except Exception as error:
                self.reason = fault_in_opweave(error)
        self.own_cost_s += time.perf_counter() - now
        return not self.reason


def _are_plain(tensors: Any) -> bool:
    return type(tensors) is list and _PLAIN.issuperset(map(type, tensors))
