"""Times the share of the user's `backward()` that belongs to one call, in the same way for eager and for a program.

Autograd serves newer nodes first, so the nodes that a call has made run in a row. Hooks on the first and the last of
them read the clock. Nothing is added to the graph.
"""

import time
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import Any

from opweave.capture.node_numbers import backward_number, number_of_node
from opweave.runtime.batches import tensors_in
from opweave.search.trial import Trial

_SAMPLES_KEPT, _CALLS_BETWEEN_SAMPLES = 5, 16


class BackwardTimer:
    def __init__(self) -> None:
        self._samples: dict[Trial, deque[_Sample]] = {}
        self._calls = 0

    def watch(self, arm: Trial, result: Any, made: range, scale: float, is_racing: bool) -> None:
        """`made` are the numbers of the call's nodes. Outside a race only a few calls are timed."""
        self._calls += 1
        if not made or not (is_racing or self._calls % _CALLS_BETWEEN_SAMPLES == 0):
            return
        firsts = {node for tensor in tensors_in(result) if (node := tensor.grad_fn) and _is_among(node, made)}
        sample = _Sample(self._samples.setdefault(arm, deque(maxlen=_SAMPLES_KEPT)), scale)
        for node in firsts:
            node.register_prehook(sample.begin)
        for node in _oldest_below(firsts, made):
            node.register_hook(sample.end)

    def usual_s(self, arm: Trial, is_racing: bool) -> float | None:
        """Scaled. None until a pass of this arm has been timed. A race needs the latest, as the load changes."""
        samples = self._samples.get(arm)
        if not samples:
            return None
        return samples[-1].seconds if is_racing else median(sample.seconds for sample in samples)


class _Sample:
    """Of the first backward pass that comes to the call's nodes."""

    def __init__(self, finished: "deque[_Sample]", scale: float) -> None:
        self.seconds = 0.0
        self._finished, self._scale = finished, scale
        self._began, self._backward_pass = 0.0, -1

    def begin(self, _: Any) -> None:
        if not self._began:
            self._backward_pass, self._began = backward_number(), time.perf_counter()

    def end(self, *_: Any) -> None:
        ended = time.perf_counter()
        if self._backward_pass == backward_number():
            if not self.seconds:
                self._finished.append(self)
            self.seconds = (ended - self._began) * self._scale


def only_reads_the_clock(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)) is _Sample


def _is_among(node: Any, made: range) -> bool:
    return node is not None and number_of_node(node) in made


def _oldest_below(firsts: Iterable[Any], made: range) -> list[Any]:
    """One for each of `firsts` that has nodes of its own, since the loss may not use every output."""
    seen, oldest = set(), []
    for first in firsts:
        found, waiting = [], [first]
        while waiting:
            if (node := waiting.pop()) not in seen and _is_among(node, made):
                seen.add(node)
                found.append(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        if found:
            oldest.append(min(found, key=number_of_node))
    return oldest
