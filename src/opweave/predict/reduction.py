"""What an all-reduce costs among some devices of a cluster.

In a ring, each of n workers sends 2 (n - 1) / n of the bytes in 2 (n - 1) turns. A host's devices are neighbours, so
its link carries that once. A double binary tree over h hosts sends the bytes twice, in 2 log2(h) turns; NCCL takes it
where that is faster. CPU ranks on one machine sum through shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from opweave.core.cluster import Cluster, Link
from opweave.predict.site import Site, slowest_link, with_share_of_network
from opweave.predict.step import WorkerStep

USUAL_BUCKETS = 4
_MOST_SHARING_MEMORY = 16


class Reduction(NamedTuple):
    wire: Link
    host: Link  # What it takes from a rank's computing.


def reduction_among(members: Sequence[int], cluster: Cluster, site: Site, step: WorkerStep) -> Reduction:
    workers, costs = len(members), site.costs
    if workers == 1:
        return Reduction(Link(), Link())
    devices = [cluster.devices[member] for member in members]
    hosts, on_accelerators = len({device.host for device in devices}), step.runs_on_accelerator(devices[0])
    shares_memory = hosts == 1 and workers <= _MOST_SHARING_MEMORY and step.is_own_profile and not on_accelerators
    if shares_memory and costs.copy_bytes_per_s:  # Each addition reads two parts and writes one.
        return Reduction(Link(), Link(costs.copy_bytes_per_s / (3 * (workers - 1))))
    bytes_per_s = costs.pair_bandwidth_bytes_per_s if hosts == 2 else costs.ring_bandwidth_bytes_per_s
    hop = slowest_link(with_share_of_network(cluster, site.share_of_link(bytes_per_s)), [*members, members[0]])
    if hosts > 1 and costs.ring_latency_s is not None:
        hop = replace(hop, latency_s=max(hop.latency_s + costs.ring_latency_s - costs.latency_s, 0.0))
    ways = [partial(round_the_ring, workers=workers)]
    if hosts > 1 and (on_accelerators if costs.has_trees is None else costs.has_trees):
        ways.append(partial(_through_trees, hosts=hosts))
    bucket_bytes = step.weight_bytes / min(USUAL_BUCKETS, len(step.weights) or 1)
    way = min(ways, key=lambda way: way(hop).transfer_s(bucket_bytes))
    disturbance = site.disturbance(step.compute_s, way(hop).transfer_s(step.weight_bytes))
    return Reduction(way(hop), way(disturbance) if hosts > 1 else Link())


def _through_trees(hop: Link, hosts: int) -> Link:
    return Link(hop.bytes_per_s / 2, 2 * math.ceil(math.log2(hosts)) * hop.latency_s)


def round_the_ring(hop: Link, workers: int) -> Link:
    turns = 2 * (workers - 1)
    return Link(hop.bytes_per_s * workers / turns, turns * hop.latency_s)
