"""Random graphs and clusters, and a judge of timelines that shares nothing with the simulator."""

import math
from itertools import combinations, pairwise

from hypothesis import strategies as st

from opweave.core.cluster import Cluster, Device, Link
from opweave.formats.assemble import assemble
from opweave.formats.cluster_file import parse_cluster
from opweave.formats.records import FileInput, FileOp, GraphFile
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import Placer

KINDS = ("cpu", "gpu")
SECONDS = st.sampled_from([0.0, 0.5, 1.0, 1.0, 2.0, 3.7, 11.0])
SIZES = st.sampled_from([0, 1, 4, 10, 33])
LINKS = st.builds(Link, st.sampled_from([1.0, 3.0, 20.0, math.inf]), st.sampled_from([0.0, 0.0, 0.25]))


def op(name, seconds=1.0, *inputs, **fields):
    return FileOp(name=name, seconds=seconds, inputs=list(inputs), **fields)


def placer_of(ops, cluster):
    if isinstance(cluster, str):
        cluster = parse_cluster(cluster)
    workload = assemble(GraphFile(ops=ops))
    return Placer(Instance(workload.graph, workload.costs, cluster))


@st.composite
def cases(draw, most_ops=14, most_devices=5):
    """Feasible by construction, often only just: memory and kinds are fitted round a hidden placement."""
    kinds = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=most_devices))
    used, ops = [0] * len(kinds), []
    for number in range(draw(st.integers(1, most_ops))):
        home = draw(st.integers(0, len(kinds) - 1))
        earlier = draw(st.lists(st.integers(0, number - 1), max_size=3)) if number else []
        inputs = [draw(st.just(f"op{other}") | st.builds(FileInput, st.just(f"op{other}"), SIZES)) for other in earlier]
        by_kind = st.fixed_dictionaries(
            {kinds[home]: SECONDS}, optional={"gpu" if kinds[home] == "cpu" else "cpu": SECONDS}
        )
        ops.append(
            op(
                f"op{number}",
                draw(SECONDS | by_kind),
                *inputs,
                after=[f"op{draw(st.integers(0, number - 1))}"] if number and draw(st.booleans()) else [],
                output_bytes=draw(SIZES),
                memory_bytes=draw(SIZES),
                colocate=draw(st.sampled_from(["", "", f"group{home}"])),
            )
        )
        used[home] += ops[-1].memory_bytes
    slack, per_host = draw(st.sampled_from([0, 5, math.inf])), draw(st.integers(1, 2))
    devices = tuple(
        Device(f"d{number}", number // per_host, kind, draw(st.sampled_from([0.5, 1.0, 4.0])), size + slack, 40.0)
        for number, (kind, size) in enumerate(zip(kinds, used, strict=True))
    )
    links = {pair: draw(LINKS) for pair in combinations(range(len(kinds)), 2) if draw(st.integers(0, 3)) == 0}
    return list(draw(st.permutations(ops))), Cluster(devices, draw(LINKS), draw(st.booleans()), links)


def link_between(cluster, one, other):
    if one == other:
        return Link()
    inside = cluster.devices[one].host == cluster.devices[other].host
    usual = Link(cluster.devices[one].host_bytes_per_s) if inside else cluster.network
    return cluster.links.get((min(one, other), max(one, other)), usual)


def assert_possible(ops, cluster, graph, timeline):
    """Right durations, one operator at a time on a device, and no input used before it could have arrived."""
    spans = {
        own.name: (lane[0], start, end)
        for own, lane, start, end in zip(graph.ops, timeline.lanes, timeline.start_s, timeline.end_s, strict=True)
    }
    by_name = {own.name: own for own in ops}
    for own in ops:
        number, start, end = spans[own.name]
        device = cluster.devices[number]
        seconds = own.seconds[device.kind] if isinstance(own.seconds, dict) else own.seconds
        assert math.isclose(end - start, seconds / device.speed, abs_tol=1e-9)
        needs = [
            (item, by_name[item].output_bytes) if isinstance(item, str) else (item.op, item.bytes)
            for item in own.inputs
        ]
        for name, size in needs + [(name, 0) for name in own.after]:
            sender, _, sent = spans[name]
            assert start >= sent + link_between(cluster, sender, number).transfer_s(size) - 1e-9
    for one, other in pairwise(sorted(spans.values())):
        assert one[0] != other[0] or one[2] <= other[1] + 1e-9
