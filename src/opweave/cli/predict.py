"""`opweave predict`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import (
    BytesPerParameter,
    CostsPath,
    GraphPath,
    Html,
    Json,
    Output,
    check_bytes_per_parameter,
    check_choice,
    check_count,
    show,
)
from opweave.cli.scaling import BatchSize, CalibrationPath, Loading, checked_step, parse_workers, read_site
from opweave.core.files import check_outputs, write_atomically
from opweave.core.units import parse_bytes
from opweave.planners.names import PIPELINE_SCHEDULES, PULL_ORDERS, STRATEGIES

_MOST_SERVERS, _MICROBATCHES = 256, 8


def predict(
    file: GraphPath,
    strategy: Annotated[str, typer.Option(help=f"{', '.join(STRATEGIES)}.")],
    workers: Annotated[str, typer.Option(help="Counts and ranges. Servers are not among them.")] = "1-8,16",
    servers: Annotated[int | None, typer.Option(help="How many parameter servers.  [default: 1]")] = None,
    accumulate: Annotated[int | None, typer.Option(help="Calls for each update. Else the profile's.")] = None,
    microbatches: Annotated[int | None, typer.Option(help="In a pipeline's step.  [default: 8]")] = None,
    order: Annotated[str | None, typer.Option(help=f"Of pulls: {', '.join(PULL_ORDERS)}.  [default: auto]")] = None,
    flow_control: Annotated[str | None, typer.Option(metavar="WINDOW", help="As in gRPC, such as 4MiB.")] = None,
    sharing: Annotated[str | None, typer.Option(help="Of a server's link: turns or equal. Else by the file.")] = None,
    whole_tensors: Annotated[bool, typer.Option("--whole-tensors", help="Split none between servers.")] = False,
    defer_updates: Annotated[bool, typer.Option("--defer-updates", help="As in DataParallel.")] = False,
    shard_optimizer: Annotated[bool, typer.Option("--shard-optimizer", help="As in DataParallel.")] = False,
    replicas: Annotated[int | None, typer.Option(help="How many pipelines share the workers.  [default: 1]")] = None,
    schedule: Annotated[str | None, typer.Option(help="A pipeline's, as in opweave pipeline.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="Each host's link, such as 10Gbit/s.")] = None,
    latency: Annotated[str | None, typer.Option(help="One way, such as 50us.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="A TOML file. Workers take its devices in order.")] = None,
    calibration: CalibrationPath = None,
    batch_size: BatchSize = None,
    loading: Loading = None,
    bytes_per_parameter: BytesPerParameter = None,
    costs: CostsPath = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save the most workers' synthetic trace, for Perfetto.")] = None,
    output: Output = None,
) -> None:
    """Predict a cluster's throughput from one worker's profile, and where more workers stop paying."""
    check_choice("--strategy", strategy, STRATEGIES)
    check_choice("--order", order or "auto", PULL_ORDERS)
    check_choice("--schedule", schedule or "auto", PIPELINE_SCHEDULES)
    check_choice("--sharing", sharing or "equal", ("turns", "equal"))
    check_count("--servers", servers, _MOST_SERVERS)
    check_count("--accumulate", accumulate)
    check_count("--microbatches", microbatches)
    check_count("--replicas", replicas)
    counts = parse_workers(workers)
    window_bytes = math.inf if flow_control in (None, "off") else parse_bytes(str(flow_control), "--flow-control")
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, inputs=(file, costs, cluster, calibration))

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.opening import blamed_on
    from opweave.formats.read import read_graph
    from opweave.predict.curve import predict_curve
    from opweave.predict.point import Job
    from opweave.reports.scaling import ScalingReport

    site, notes = read_site(cluster, calibration, bandwidth, latency)
    step = checked_step(file, read_graph(file, costs), batch_size, loading, bytes_per_parameter)
    own_flags: dict[str, dict[str, object]] = {
        "-ps": {
            "--servers": servers,
            "--order": order,
            "--sharing": sharing,
            "--flow-control": flow_control,
            "--whole-tensors": whole_tensors,
        },
        "all-reduce": {"--defer-updates": defer_updates, "--shard-optimizer": shard_optimizer},
        "pipeline": {"--microbatches": microbatches, "--schedule": schedule, "--replicas": replicas},
    }
    for kind, flags in own_flags.items():
        notes += [
            f"{flag} has no effect on {strategy}." for flag in flags if flags[flag] and not strategy.endswith(kind)
        ]
    notes += step.notes_on(site.cluster.devices) if cluster else []
    if cluster and counts[-1] > len(site.cluster.devices):
        notes.append(f"The cluster has {len(site.cluster.devices)} devices; for more workers it is repeated.")
    job = Job(
        strategy,
        servers or 1,
        accumulate or step.workload.file.profile.accumulate,
        order or "auto",
        window_bytes,
        not whole_tensors,
        defer_updates,
        microbatches or _MICROBATCHES,
        schedule or "auto",
        sharing,
        shard_optimizer,
        (replicas or 1) if strategy == "pipeline" else 1,
    )
    with blamed_on(file):
        report = ScalingReport(predict_curve(step, site, job, counts), notes)
    if trace and (draw := report.curve.points[-1].draw):
        write_atomically(trace, encode_trace([draw()], [report.finding, *report.facts["notes"]]))
    show(report, report.facts, as_json, html, output)
