"""Profiling by hill climbing (Liu et al., 2019), on real steps that each run one operator at a time.

First the layouts and kernels are compared on all cores. Then each operator starts on the narrowest lane and
doubles its threads with each pair of steps, until it gets slower. The paper adds a fixed number of threads;
doubling over the four widest lanes keeps the profile short on any machine.
"""

from collections.abc import Sequence

from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Lane, Topology
from opweave.search.samples import Samples
from opweave.search.trial import Steps, Trial

_REPEATS = 2
_RUNGS = 4


def ladder(topology: Topology) -> list[Lane]:
    """The lanes to profile on, narrowest first: about an eighth, a quarter and half of the cores, then all."""
    cores = len(topology.cores)
    rungs = {
        next(lane for lane in topology.lanes if len(lane) <= -(-cores // 2**halvings)) for halvings in range(_RUNGS)
    }
    return sorted(rungs, key=len)


def profile(graphs: Sequence[Graph], topology: Topology, climb: bool) -> Steps[Samples]:
    layouts = [Samples(graph, layout, topology) for layout, graph in enumerate(graphs)]
    for _ in range(_REPEATS):
        for samples in layouts:
            for kernel in _kernels(samples):
                yield from _measure(samples, [topology.whole] * len(samples.graph.ops), kernel)
    cores = len(topology.cores)
    samples = min(layouts, key=lambda samples: sum(samples.costs().at(cores)))
    ops = samples.graph.ops
    rungs = ladder(topology)[:-1] if climb else []
    lanes = rungs[:1] * len(ops)
    for kernel in _kernels(samples) * _REPEATS if rungs else ():
        yield from _measure(samples, lanes, kernel)
    for rung in rungs[1:]:
        lanes = [
            rung if _still_gaining(samples.curve(op.signature), len(lane), len(rung)) else lane
            for op, lane in zip(ops, lanes, strict=True)
        ]
        for _ in range(_REPEATS):
            yield from _measure(samples, lanes, kernel=None)
    return samples


def _kernels(samples: Samples) -> list[int]:
    return list(range(max(op.kernels for op in samples.graph.ops)))


def _still_gaining(curve: dict[int, float], threads: int, next_threads: int) -> bool:
    return all(curve[threads] <= seconds for sampled, seconds in curve.items() if sampled < next_threads)


def _measure(samples: Samples, lanes: list[Lane], kernel: int | None) -> Steps[None]:
    """With `kernel=None`, each operator's fastest so far."""
    ops = samples.graph.ops
    plan = Plan(tuple(range(len(ops))), tuple(lanes), "profile")
    if kernel is None:
        trial = samples.trial(plan)
    else:
        trial = Trial(plan, samples.layout, tuple(min(kernel, op.kernels - 1) for op in ops))
    observation = yield trial
    assert observation.timeline is not None
    samples.add(trial, observation.timeline)
