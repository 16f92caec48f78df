"""Which costs apply to a site's GPUs, and how far a prediction can be trusted there."""

import math
from dataclasses import replace

from msgspec import structs

from opweave.core.units import format_bytes_per_s
from opweave.formats.gpu_costs import GpuCosts
from opweave.predict.site import Site

_OTHER_KIND_ERROR = 0.15


def with_gpu_costs(site: Site, notes: list[str]) -> Site:
    network, costs = site.cluster.network, site.costs.gpu
    if network.bytes_per_s == math.inf:
        notes.append("No bandwidth was given, so links between hosts are unlimited. Give one in the cluster.")
    else:
        notes.append(f"Each host's link is {format_bytes_per_s(network.bytes_per_s)}, which its GPUs share.")
    if costs is None:
        notes.append("No past runs were fitted, so the interval is wide; opweave calibrate --from narrows it.")
        return site
    notes += site.costs.notes
    if site.cluster.kinds == [costs.kind]:
        return site
    notes.append(
        f"The runs were on the kind {costs.kind!r}. These GPUs are taken to reach the same shares of their peak."
    )
    wider = structs.replace(costs, error=math.hypot(costs.error, _OTHER_KIND_ERROR))
    return replace(site, calibration=structs.replace(site.costs, gpu=wider))


def error_of(site: Site, hosts: int, share_communicating: float) -> float:
    """A standard deviation, as a share. Runs on one host say nothing about the network."""
    unfitted = GpuCosts()
    if site.costs.gpu is None:
        return unfitted.error
    unseen = 2 * unfitted.error * share_communicating if hosts > 1 and site.costs.hosts == 1 else 0.0
    return math.hypot(site.costs.gpu.error, unseen)
