"""Independent answers for placement: anrg-saga's HEFT, and the optimum from OR-Tools' CP-SAT."""

import itertools
import math
import time

import numpy as np

from opweave.core.plan import Plan
from opweave.planners.placement.instance import Instance

_TICKS = 200_000  # In a serial run on the slowest devices, transfers included.


def saga_heft(instance: Instance) -> tuple[float, float]:
    """The makespan of an unconstrained instance, and the seconds that scheduling took."""
    from saga import Network, TaskGraph
    from saga.schedulers.heft import HeftScheduler

    cluster, ops = instance.cluster, instance.graph.ops
    names = [device.name for device in cluster.devices]
    pairs = itertools.combinations(range(len(names)), 2)
    network = Network.create(
        [(device.name, device.speed) for device in cluster.devices],
        [(names[one], names[other], 1 / cluster.seconds_per_byte[one, other]) for one, other in pairs],
    )
    graph = TaskGraph.create(
        [(op.name, seconds) for op, seconds in zip(ops, instance.work_s.tolist(), strict=True)],
        [(ops[source].name, op.name, ops[source].output_bytes) for op in ops for source in op.inputs],
    )
    began = time.perf_counter()
    schedule = HeftScheduler().schedule(network, graph)
    return schedule.makespan, time.perf_counter() - began


def optimum_s(instance: Instance, limit_s: float, hint: Plan | None = None) -> tuple[float, bool]:
    """The best makespan found without contention, and whether it is proven optimal. `hint` only speeds the proof."""
    from ortools.sat.python import cp_model

    cluster, edges, devices = instance.cluster, instance.graph.edges, range(instance.devices)
    seconds = instance.times.by_kind[:, instance.times.kind] / instance.times.speed
    sending_s = cluster.latencies_s + edges.size_bytes[:, None, None] * cluster.seconds_per_byte
    tick_s = (
        np.where(np.isfinite(seconds), seconds, 0).max(axis=1).sum() + sending_s.max(axis=(1, 2), initial=0).sum()
    ) / _TICKS or 1.0
    horizon, model = 2 * _TICKS, cp_model.CpModel()
    on = [[model.new_bool_var("") for _ in devices] for _ in range(instance.units)]
    starts, ends = ([model.new_int_var(0, horizon, "") for _ in seconds] for _ in range(2))
    makespan = model.new_int_var(0, horizon, "")
    for choices in on:
        model.add_exactly_one(choices)
    for device in devices:
        spans, load = [], []
        for op, unit in enumerate(instance.unit_of):
            if math.isinf(seconds[op, device]):
                model.add(on[unit][device] == 0)
                continue
            ticks = round(seconds[op, device] / tick_s)
            spans.append(model.new_optional_interval_var(starts[op], ticks, ends[op], on[unit][device], ""))
            load.append(ticks * on[unit][device])
        model.add_no_overlap(spans)
        model.add(sum(load) <= makespan)
        if math.isfinite(limit := instance.memory_bytes[device]):
            model.add(sum(int(size) * on[unit][device] for unit, size in enumerate(instance.unit_bytes)) <= int(limit))
    for source, target, table in zip(edges.source, edges.target, sending_s, strict=True):
        model.add(starts[target] >= ends[source])
        for one, other in itertools.permutations(devices, 2):
            both = on[instance.unit_of[source]][one], on[instance.unit_of[target]][other]
            model.add(starts[target] >= ends[source] + round(table[one, other] / tick_s)).only_enforce_if(both)
    model.add_max_equality(makespan, ends)
    model.minimize(makespan)
    for unit, device in itertools.product(range(instance.units if hint else 0), devices):
        model.add_hint(on[unit][device], hint.lanes[instance.members(unit)[0]] == (device,))
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = limit_s, 2
    status = solver.solve(model)
    assert status in (cp_model.OPTIMAL, cp_model.FEASIBLE), solver.status_name(status)
    return solver.objective_value * tick_s, status == cp_model.OPTIMAL
