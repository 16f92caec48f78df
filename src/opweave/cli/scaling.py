"""What `predict` and `advise` share: counts of workers, the step, and the network."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.options import check_count, parse_time_s
from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes_per_s, format_seconds, parse_bytes_per_s
from opweave.formats.limits import MAX_DEVICES

if TYPE_CHECKING:
    from opweave.formats.assemble import Workload
    from opweave.predict.site import Site
    from opweave.predict.step import WorkerStep

CalibrationPath = Annotated[Path | None, typer.Option("--calibration", help="From opweave calibrate.")]
BatchSize = Annotated[
    int | None, typer.Option(help="A config's micro-batch; or a profile's batch, if it does not say.")
]
Loading = Annotated[str | None, typer.Option(help="The time to load a batch, such as 20ms. Else the profile's.")]

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(?:-|\u2013|\.\.)\s*([0-9]{1,9})\s*)?")


def parse_workers(text: str) -> list[int]:
    counts: set[int] = set()
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_DEVICES:
            raise OpweaveError(
                f"--workers takes counts from 1 to {MAX_DEVICES} and rising ranges, such as 1-8,16; not {text!r}."
            )
        counts.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(counts)


def checked_step(
    file: Path, workload: "Workload", batch_size: int | None, loading: str | None, bytes_per_parameter: float | None
) -> "WorkerStep":
    from opweave.formats.opening import blamed_on
    from opweave.predict.step import step_of

    check_count("--batch-size", batch_size, 2**40)
    loading_s = None if loading is None else parse_time_s("--loading", loading)
    with blamed_on(file):
        if batch_size and (recorded := workload.file.profile.batch_size) and recorded != batch_size:
            workload.file.source.notes.append(
                f"The profile records a batch of {recorded:,}. --batch-size renames that, and changes no time: "
                f"for the rate with batches of {batch_size:,}, profile those."
            )
        return step_of(workload, batch_size, loading_s, bytes_per_parameter)


def read_site(
    cluster: Path | None, calibration: Path | None, bandwidth: str | None = None, latency: str | None = None
) -> tuple["Site", list[str]]:
    """Flags overrule a calibration, and that a cluster's network, unless it saw one host only. Also returns notes."""
    from opweave.core.cluster import Cluster, Device, Link
    from opweave.formats.calibration import read_calibration
    from opweave.formats.cluster_file import read_cluster
    from opweave.predict.site import Site

    measured = read_calibration(calibration) if calibration else None
    inside = (measured and measured.host_bandwidth_bytes_per_s) or math.inf
    machines = read_cluster(cluster, inside) if cluster else Cluster((Device("device0", 0, host_bytes_per_s=inside),))
    network = measured.network if measured else machines.network
    knows_network = bandwidth is not None or machines.network.bytes_per_s < math.inf
    if measured and (measured.hosts == 1 or measured.gpu) and knows_network:  # GPUs' costs are shares of any link.
        measured, network = measured.of_its_host(), machines.network
    if bandwidth is not None:
        network = replace(network, bytes_per_s=parse_bytes_per_s(bandwidth, "--bandwidth"))
    if latency is not None:
        network = replace(network, latency_s=parse_time_s("--latency", latency))
    notes = [
        f"Each host's link is {format_bytes_per_s(network.bytes_per_s)}, "
        f"with a latency of {format_seconds(network.latency_s)}."
    ]
    if network.bytes_per_s == Link().bytes_per_s:
        notes = ["No bandwidth was given, so links are unlimited. Give one in a flag, the cluster or a calibration."]
    is_one_host = bool(measured and measured.hosts == 1 and not cluster and bandwidth is None and latency is None)
    if is_one_host:
        notes = ["All ranks are taken to share the calibrated host. For several hosts, give --cluster or --bandwidth."]
    elif measured and measured.hosts == 1 and not knows_network:
        notes.append("That is the rate inside the calibrated host. Give the network's in the cluster, or in a flag.")
    notes += measured.notes if measured else ["Receiving costs the hosts nothing; opweave calibrate measures that."]
    hosts = {device.host for device in machines.devices}
    if measured and measured.cores_per_host and (is_one_host or len(hosts) < len(machines.devices)):
        notes.append(f"CPU ranks divide their host's {measured.cores_per_host} cores: set OMP_NUM_THREADS to a share.")
    return Site(replace(machines, network=network), measured, is_one_host=is_one_host), notes
