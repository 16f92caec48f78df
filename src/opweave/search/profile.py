"""Profiling by hill climbing (Liu et al., 2019), on real steps that each run one operator at a time.

First the variants and kernels are compared on all cores. Then each operator starts on the narrowest lane and
doubles its threads with each pair of steps, until it gets slower. The paper adds a fixed number of threads;
doubling over the four widest lanes keeps the profile short on any machine.

The steps are the user's, so they should be fast. Where a large operator repeats, a few of its calls try each choice,
and the others run as well as is known so far.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from opweave.core.graph import Graph
from opweave.core.plan import PROFILING, Plan
from opweave.core.topology import Lane, Topology
from opweave.search.samples import Samples
from opweave.search.trial import Steps, Trial

_REPEATS = 2
_LONG_STEP_S = 0.3  # Its operators outlast most noise, and a second try on each narrow lane would cost seconds.
_RUNGS = 4
_KERNELS_CLIMBING = 2
_FEWEST_PROBES, _ENOUGH_PROBING_S = 2, 2e-3  # For one choice in one step.
_PLAINLY_SLOWER, _COSTLY_S = 1.5, 0.02  # A choice that has lost this much is not tried a second time.
_MUCH_LESS_MEMORY, _WORTH_OF_THAT = 0.8, 0.95  # Such a variant wins unless it is plainly slower.


def ladder(topology: Topology) -> list[Lane]:
    """The lanes to profile on, narrowest first: about an eighth, a quarter and half of the cores, then all."""
    cores = len(topology.cores)
    rungs = {
        next(lane for lane in topology.lanes if len(lane) <= -(-cores // 2**halvings)) for halvings in range(_RUNGS)
    }
    return sorted(rungs, key=len)


def profile(graphs: Sequence[Graph], topology: Topology, climb: bool) -> Steps[Samples]:
    variants = [Samples(graphs[0], 0, topology)]
    variants += [Samples(graph, number, topology, beside=variants[0]) for number, graph in enumerate(graphs[1:], 1)]
    for _ in range(_REPEATS):
        for samples in reversed(variants):
            ops = samples.graph.ops
            # Eager's own program is only the yardstick of a rewritten one, whose kernels it shares.
            choices = [
                range(op.kernels) if samples is variants[-1] else [samples.best_kernel(op.signature)] for op in ops
            ]
            for kernels in _in_turns(samples.graph, choices):
                yield from _measure(samples, [topology.whole] * len(ops), kernels)
    cores = len(topology.cores)
    samples = min(variants, key=lambda samples: _rating_of(samples, graphs[0].ordinary_peak_bytes))
    ops = samples.graph.ops
    rungs = ladder(topology)[:-1]
    if not (climb and rungs):
        return samples
    lanes = [rungs[0]] * len(ops)
    finalists = [[kernel for _, kernel in samples.ranked(op.signature, cores)[:_KERNELS_CLIMBING]] for op in ops]
    repeats = 1 if sum(samples.costs().at(cores)) > _LONG_STEP_S else _REPEATS
    for kernels in _in_turns(samples.graph, finalists) * repeats:
        yield from _measure(samples, lanes, kernels)
    for rung in rungs[1:]:
        lanes = [
            rung if _still_gaining(samples.curve(op.signature), len(lane), len(rung)) else lane
            for op, lane in zip(ops, lanes, strict=True)
        ]
        for _ in range(repeats):
            yield from _measure(samples, lanes, kernels=None)
    return samples


def _rating_of(samples: Samples, eagers_peak_bytes: int) -> float:
    seconds = sum(samples.costs().at(len(samples.topology.cores)))
    needs_much_less = samples.graph.ordinary_peak_bytes < _MUCH_LESS_MEMORY * eagers_peak_bytes
    return seconds * _WORTH_OF_THAT if needs_much_less else seconds


def _in_turns(graph: Graph, choices: Sequence[Sequence[int]]) -> list[list[int]]:
    """Steps in which each operator tries all its choices.

    Operators of one signature start at different ones, so that a slow step slows every kernel alike.
    """
    counters: dict[str, Iterator[int]] = defaultdict(count)
    starts = [next(counters[op.signature]) for op in graph.ops]
    return [
        [own[(start + turn) % len(own)] for own, start in zip(choices, starts, strict=True)]
        for turn in range(max(map(len, choices)))
    ]


def _still_gaining(curve: dict[int, float], threads: int, next_threads: int) -> bool:
    return all(curve[threads] <= seconds for sampled, seconds in curve.items() if sampled < next_threads)


def _measure(samples: Samples, lanes: list[Lane], kernels: list[int] | None) -> Steps[None]:
    """With `kernels=None`, each operator's fastest so far."""
    ops, whole = samples.graph.ops, samples.topology.whole
    if kernels is None:
        kernels = [samples.best(op.signature, len(lane))[1] for op, lane in zip(ops, lanes, strict=True)]
    probes = _probes_among(samples, lanes, kernels)
    lanes = [lane if number in probes else whole for number, lane in enumerate(lanes)]
    chosen = [
        kernels[number] if number in probes else samples.best_kernel(op.signature) for number, op in enumerate(ops)
    ]
    trial = Trial(Plan(tuple(range(len(lanes))), tuple(lanes), PROFILING), samples.variant, tuple(chosen))
    observation = yield trial
    samples.add(trial, observation.timeline(), probes)


def _probes_among(samples: Samples, lanes: list[Lane], kernels: list[int]) -> set[int]:
    """The operators that are to run as given, and be timed."""
    probes, cores = set(), len(samples.topology.cores)
    counts: Counter[tuple[str, int, int]] = Counter()
    for number, op in enumerate(samples.graph.ops):
        choice = op.signature, len(lanes[number]), kernels[number]
        if samples.knows(op.signature):
            best_s, warm_s = samples.best(op.signature, cores)[0], samples.warm_s(*choice)
            has_lost = warm_s is not None and warm_s > max(_PLAINLY_SLOWER * best_s, best_s + _COSTLY_S)
            if has_lost or (counts[choice] >= _FEWEST_PROBES and counts[choice] * best_s > _ENOUGH_PROBING_S):
                continue
        counts[choice] += 1
        probes.add(number)
    return probes
