"""The paper's three partitioners that ignore traffic. Each is O(V D) for V units and D devices."""

import numpy as np

from opweave.planners.placement.room import UNPLACED, Room


def hash_units(room: Room) -> None:
    """Groups, then lone operators, go round-robin over the feasible devices."""
    instance, turn = room.instance, 0
    grouped = np.array([bool(op.colocate) for op in instance.graph.ops])
    for unit in instance.units_in(np.argsort(~grouped, kind="stable")):
        feasible = np.flatnonzero(room.feasible(unit))
        device = feasible[feasible.searchsorted(turn) % len(feasible)]
        room.place(unit, device)
        turn = device + 1


def batch_split(room: Room) -> None:
    """Equal batches by falling total rank; batch i goes to the i-th fastest device, or the next that is feasible.

    A group goes with its highest-ranked member.
    """
    instance = room.instance
    runs = np.isfinite(instance.unit_s)
    common_s = instance.unit_s[runs.all(axis=1)].sum(axis=0)  # Only work that every kind can do compares them.
    kind_s = common_s if common_s.all() else np.ones(len(common_s))
    fastest_first = np.argsort(kind_s[instance.times.kind] / instance.times.speed, kind="stable")
    units = instance.units_in(np.argsort(-instance.total_rank_s, kind="stable"))
    batch_size = -(-len(units) // instance.devices)
    for position, unit in enumerate(units):
        feasible = np.flatnonzero(room.feasible(unit)[fastest_first])
        room.place(unit, fastest_first[feasible[feasible.searchsorted(position // batch_size) % len(feasible)]])


def critical_path_first(room: Room) -> None:
    """The critical path goes to the fastest feasible device; the rest, by falling total rank, to the least loaded."""
    instance = room.instance
    for unit in instance.units_in(np.array(instance.graph.critical_path(instance.work_s.tolist()))):
        seconds = instance.seconds(unit)
        room.place_on_least(unit, (seconds if seconds.any() else 1 / instance.times.speed).__getitem__)
    for unit in instance.units_in(np.argsort(-instance.total_rank_s, kind="stable")):
        if room.device_of[unit] == UNPLACED:
            room.place_on_least(unit, room.load_s.__getitem__)
