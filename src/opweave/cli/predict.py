"""`opweave predict`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.decoder import (
    ConfigFlags,
    PlainAttention,
    Precision,
    Recompute,
    SequenceLength,
    ShardGradients,
    ShardWeights,
    TensorParallel,
    read_gpu_site,
)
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
from opweave.core.decoder import Decoder
from opweave.core.files import check_outputs, write_atomically
from opweave.core.schedule import PIPELINE_SCHEDULES, USUAL_MICROBATCHES
from opweave.core.units import parse_bytes
from opweave.planners.names import PULL_ORDERS, STRATEGIES

_MOST_SERVERS = 256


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
    sequence_length: SequenceLength = None,
    precision: Precision = None,
    tensor_parallel: TensorParallel = None,
    recompute: Recompute = False,
    plain_attention: PlainAttention = False,
    shard_gradients: ShardGradients = False,
    shard_weights: ShardWeights = False,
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
    from opweave.formats.read import read_model
    from opweave.predict.curve import predict_curve
    from opweave.predict.decoder.curve import predict_decoder_curve
    from opweave.predict.decoder.model import USUAL_SCHEDULE
    from opweave.predict.point import Job
    from opweave.reports.scaling import ScalingReport

    model = read_model(file, costs)
    config_flags = ConfigFlags(
        sequence_length, precision, tensor_parallel, recompute, plain_attention, shard_gradients, shard_weights
    )
    job = Job(
        strategy,
        servers or 1,
        accumulate or 1,
        order or "auto",
        window_bytes,
        not whole_tensors,
        defer_updates,
        microbatches or USUAL_MICROBATCHES,
        schedule or "auto",
        sharing,
        shard_optimizer,
        (replicas or 1) if strategy == "pipeline" else 1,
    )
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
    if isinstance(model, Decoder):
        training = config_flags.training(file, batch_size, bytes_per_parameter, shard_optimizer)
        site, notes = read_gpu_site(training.precision, cluster, calibration, bandwidth, latency)
        unused = {"--defer-updates": defer_updates, "--loading": loading}
        notes += [f"{flag} has no effect on a config." for flag, value in unused.items() if value]
        del own_flags["all-reduce"]
        with blamed_on(file):
            curve = predict_decoder_curve(
                model, training, site, replace(job, schedule=schedule or USUAL_SCHEDULE), counts
            )
    else:
        config_flags.require_none(file)
        site, notes = read_site(cluster, calibration, bandwidth, latency)
        step = checked_step(file, model, batch_size, loading, bytes_per_parameter)
        notes += step.notes_on(site.cluster.devices) if cluster else []
        if defer_updates and not step.can_defer_updates:
            notes.append("The profiled step clips or scales its gradients, so its updates are not deferred.")
            job = replace(job, defer_updates=False)
        with blamed_on(file):
            curve = predict_curve(
                step, site, replace(job, accumulate=accumulate or model.file.profile.accumulate), counts
            )
    for kind, flags in own_flags.items():
        notes += [
            f"{flag} has no effect on {strategy}." for flag in flags if flags[flag] and not strategy.endswith(kind)
        ]
    if cluster and counts[-1] > len(site.cluster.devices):
        notes.append(f"The cluster has {len(site.cluster.devices)} devices; for more workers it is repeated.")
    report = ScalingReport(curve, notes)
    if trace and (draw := report.curve.points[-1].draw):
        write_atomically(trace, encode_trace([draw()], [report.finding, *report.facts["notes"]]))
    show(report, report.facts, as_json, html, output)
