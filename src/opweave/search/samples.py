"""Operator times gathered from real steps, and the costs and kernel choices that follow from them."""

from collections import defaultdict
from collections.abc import Container
from statistics import fmean, median

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.core.topology import Topology
from opweave.search.trial import Trial

_OTHER_KERNEL_MUST_GAIN = 1.02
_CLOSE = 1.4  # Two samples of a kernel can be this far off.


class Samples:
    """Operators with one signature pool their times. Each (signature, threads, kernel) gets one sample a step."""

    def __init__(self, graph: Graph, variant: int, topology: Topology, beside: "Samples | None" = None) -> None:
        """Variants share the times of the operators that they have in common, so that noise there decides nothing."""
        self.graph, self.variant, self.topology = graph, variant, topology
        self.interference = 0.0
        self.switch_s = 3e-6
        self._cold: set[tuple[str, int, int]] = set()  # The choices of the first step.
        self._seconds: dict[str, dict[int, dict[int, list[float]]]] = beside._seconds if beside else defaultdict(dict)

    def add(self, trial: Trial, timeline: Timeline, only: Container[int] | None = None) -> None:
        """Times are stored as if the operator had run alone. `only` are the numbers of the operators that count."""
        cores = len(self.topology.cores)
        crowding = Costs((), self.interference)
        pooled: dict[tuple[str, int, int], list[float]] = defaultdict(list)
        timed = zip(self.graph.ops, timeline.lanes, trial.kernels, timeline.durations_s, strict=True)
        for number, (op, lane, kernel, seconds) in enumerate(timed):
            if only is not None and number not in only:
                continue
            slowdown = crowding.slowdown(-(-cores // len(lane)), cores, cores)
            pooled[op.signature, len(lane), kernel].append(seconds * self.topology.speed(lane) / slowdown)
        for (signature, threads, kernel), times in pooled.items():
            self._seconds[signature].setdefault(threads, {}).setdefault(kernel, []).append(fmean(times))
        self._cold = self._cold or set(pooled)

    def knows(self, signature: str) -> bool:
        return signature in self._seconds

    def warm_s(self, signature: str, threads: int, kernel: int) -> float | None:
        """Its best time, without the first step's, in which all memory was new."""
        times = self._seconds[signature].get(threads, {}).get(kernel, [])
        return min(times[1:] if (signature, threads, kernel) in self._cold else times, default=None)

    def best_kernel(self, signature: str) -> int:
        """On all cores."""
        return self.best(signature, len(self.topology.cores))[1] if self.knows(signature) else 0

    def ranked(self, signature: str, threads: int) -> list[tuple[float, int]]:
        """The time and number of each kernel, fastest first, at the nearest sampled thread count."""
        by_threads = self._seconds[signature]
        by_kernel = by_threads[min(by_threads, key=lambda sampled: abs(sampled - threads))]
        typical = [(_typical_s(times), kernel) for kernel, times in by_kernel.items()]
        return sorted(typical, key=lambda pair: pair[0] * (_OTHER_KERNEL_MUST_GAIN if pair[1] else 1))

    def best(self, signature: str, threads: int) -> tuple[float, int]:
        return self.ranked(signature, threads)[0]

    def curve(self, signature: str) -> dict[int, float]:
        return {threads: self.best(signature, threads)[0] for threads in self._seconds[signature]}

    def costs(self) -> Costs:
        curves = {signature: self.curve(signature) for signature in {op.signature for op in self.graph.ops}}
        by_op = tuple(curves[op.signature] for op in self.graph.ops)
        return Costs(by_op, self.interference, self.switch_s / 2, self.switch_s)

    def trial(self, plan: Plan) -> Trial:
        choices = [
            self._best_and_runner_up(op.signature, len(lane)) if op.kernels > 1 else (0, 0)
            for op, lane in zip(self.graph.ops, plan.lanes, strict=True)
        ]
        return Trial(plan, self.variant, tuple(best for best, _ in choices), tuple(other for _, other in choices))

    def _best_and_runner_up(self, signature: str, threads: int) -> tuple[int, int]:
        (best_s, best), *others = self.ranked(signature, threads)
        return best, next((kernel for seconds, kernel in others if seconds < _CLOSE * best_s), best)

    def measure_crowding(self, runs: list[tuple[Plan, Timeline]]) -> None:
        """From steps that ran operators side by side: how much they slowed each other, and the cost of a switch."""
        costs, whole = self.costs(), self.topology.whole
        slowdowns, switches_s = [], []
        for plan, timeline in runs:
            if crowded := self._slowdown(costs, timeline, on_every_core=False):
                # Operators on every core had no neighbours, so they show how the machine itself has drifted.
                slowdowns.append(crowded / (self._slowdown(costs, timeline, on_every_core=True) or 1))
            latest_s, was_whole = 0.0, True
            for op in plan.order:
                if (plan.lanes[op] == whole) != was_whole:
                    was_whole = not was_whole
                    switches_s.append(max(timeline.start_s[op] - latest_s, 0.0))
                latest_s = max(latest_s, timeline.end_s[op])
        if slowdowns:
            self.interference = min(max(median(slowdowns) - 1, 0.0), 2.0)
        if switches_s:
            self.switch_s = median(switches_s)

    def _slowdown(self, costs: Costs, timeline: Timeline, on_every_core: bool) -> float | None:
        """Of those operators against their profile; None if they are too small a part of the step to tell."""
        own = [(op, lane) for op, lane in enumerate(timeline.lanes) if (lane == self.topology.whole) == on_every_core]
        alone_s = sum(costs.at(len(lane))[op] / self.topology.speed(lane) for op, lane in own)
        taken_s = sum(timeline.end_s[op] - timeline.start_s[op] for op, _ in own)
        return taken_s / alone_s if alone_s > 0.1 * timeline.makespan_s else None


def _typical_s(times: list[float]) -> float:
    """The first call of a kernel compiles it and faults its pages in, so it counts only if it was faster."""
    return min(times) if len(times) <= 2 else median(times[1:])
