"""`opweave pipeline`."""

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
    Trace,
    check_bytes_per_parameter,
    check_choice,
    check_count,
    parse_time_s,
    show,
)
from opweave.cli.scaling import CalibrationPath, read_site
from opweave.core.decoder import Decoder
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically
from opweave.core.schedule import PIPELINE_SCHEDULES
from opweave.core.units import format_bytes, parse_bytes, parse_bytes_per_s
from opweave.formats.limits import MAX_DEVICES


def pipeline(
    file: GraphPath,
    devices: Annotated[int | None, typer.Option(help="How many devices. Else the cluster or --score says.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="A TOML file. Stages take its devices in order.")] = None,
    microbatches: Annotated[int | None, typer.Option(help="How many in a step. With --score, the CSV says.")] = None,
    schedule: Annotated[str | None, typer.Option(help=f"{', '.join(PIPELINE_SCHEDULES)}.  [default: auto]")] = None,
    latency: Annotated[str | None, typer.Option(help="The delay of each transfer, such as 50us.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="Each device's link, such as 10Gbit/s. Else unlimited.")] = None,
    activation_memory: Annotated[str | None, typer.Option(help="The most saved bytes on a device: 16GiB.")] = None,
    export: Annotated[Path | None, typer.Option(help="Save the schedule as PyTorch's compute-only CSV.")] = None,
    score: Annotated[Path | None, typer.Option(help="Time the schedule in this CSV instead of planning one.")] = None,
    on: Annotated[str | None, typer.Option(metavar="NAMES", help="The cluster's devices to use, with commas.")] = None,
    replicas: Annotated[int, typer.Option(help="How many such pipelines share the cluster.")] = 1,
    calibration: CalibrationPath = None,
    batch_share: Annotated[float, typer.Option(help="A micro-batch, as a share of the profiled batch.")] = 1.0,
    recomputed: Annotated[float, typer.Option(help="The share of the activations that is computed again.")] = 0.0,
    bytes_per_parameter: BytesPerParameter = None,
    batch_size: Annotated[int | None, typer.Option(help="For a config: the micro-batch.  [default: 1]")] = None,
    sequence_length: SequenceLength = None,
    precision: Precision = None,
    tensor_parallel: TensorParallel = None,
    recompute: Recompute = False,
    plain_attention: PlainAttention = False,
    costs: CostsPath = None,
    as_json: Json = False,
    html: Html = None,
    trace: Trace = None,
    output: Output = None,
) -> None:
    """Cut a model into pipeline stages and order their micro-batches, or time a given schedule."""
    if schedule is not None:
        check_choice("--schedule", schedule, PIPELINE_SCHEDULES)
        if score:
            raise OpweaveError("--score times the schedule in its file, so leave out --schedule.")
    if devices is None and not (score or cluster):
        raise OpweaveError("--devices is needed, unless --cluster lists them or --score names a schedule.")
    if microbatches is None and not score:
        raise OpweaveError("--microbatches is needed, unless --score names a schedule.")
    for flag, count in (("--devices", devices), ("--microbatches", microbatches)):
        if count is not None and count < 1:
            raise OpweaveError(f"{flag} must be at least 1, not {count}.")
    latency_s = 0.0 if latency is None else parse_time_s("--latency", latency)
    bytes_per_s = math.inf if bandwidth is None else parse_bytes_per_s(bandwidth, "--bandwidth")
    limit_bytes = math.inf if activation_memory is None else parse_bytes(activation_memory, "--activation-memory", 0)
    check_count("--replicas", replicas, MAX_DEVICES)
    if not 0 < batch_share <= MAX_DEVICES or not 0 <= recomputed < 1:
        raise OpweaveError("--batch-share must be above 0, and --recomputed must be from 0 to below 1.")
    if on and not cluster:
        raise OpweaveError("--on names devices of a cluster, so it needs --cluster.")
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, export, inputs=(file, costs, score, cluster, calibration))

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.opening import blamed_on
    from opweave.formats.pipeline_csv import encode_pipeline_csv, read_pipeline_csv
    from opweave.formats.read import read_model
    from opweave.planners.pipeline.given import evaluate_given
    from opweave.planners.pipeline.planner import check_size, plan_and_evaluate
    from opweave.predict.pipeline_subjects import DecoderSubject, StepSubject
    from opweave.predict.site import devices_named
    from opweave.reports.pipeline import PipelineReport

    model, given = read_model(file, costs), read_pipeline_csv(score) if score else None
    config_flags = ConfigFlags(sequence_length, precision, tensor_parallel, recompute, plain_attention)
    subject: DecoderSubject | StepSubject
    if isinstance(model, Decoder):
        if batch_share != 1 or recomputed:
            raise OpweaveError(f"{file}: A config takes --batch-size and --recompute, and not shares of them.")
        training = config_flags.training(file, batch_size, bytes_per_parameter)
        site, notes = read_gpu_site(training.precision, cluster, calibration)
        subject = DecoderSubject(model, training, schedule)
    else:
        config_flags.require_none(file, batch_size=batch_size)
        site, notes = read_site(cluster, calibration)[0], []
        with blamed_on(file):
            subject = StepSubject(model, bytes_per_parameter, batch_share, recomputed)
    if score and given:
        _check_agrees(score, "--devices", devices, len(given.actions), "ranks")
        _check_agrees(score, "--microbatches", microbatches, given.microbatches, "micro-batches")
        devices, microbatches, notes = len(given.actions), given.microbatches, notes + given.notes
    ranks_each = subject.ranks_for_a_stage * replicas
    if cluster:
        with blamed_on(cluster):
            site = replace(site, cluster=devices_named(site.cluster, on) if on else site.cluster)
            available = len(site.cluster.devices)
            devices = devices or max(min(available // ranks_each, subject.most_stages), 1)
            if available < devices * ranks_each:
                raise OpweaveError(f"It has {available} devices, and the pipeline needs {devices * ranks_each}.")
    assert devices and microbatches
    with blamed_on(file):
        check_size(devices, devices, microbatches)
        problem, used = subject.problem(site, devices, replicas, microbatches, within_memory=activation_memory is None)
    layers, notes = problem.layers, subject.notes + notes
    if len(sizes_bytes := {device.memory_bytes for device in used}) > 1:
        notes.append(f"Every device is held to the smallest memory, {format_bytes(min(sizes_bytes))}.")
    if activation_memory and not any(layer.saved_bytes or layer.saved_for_weight_bytes for layer in layers):
        notes.append("No layer has saved_bytes, so --activation-memory limits nothing.")
    if bandwidth and not any(layer.output_bytes for layer in layers):
        notes.append("No layer sends any output_bytes, so --bandwidth changes nothing.")
    if problem.memory_limit_bytes == math.inf:
        bare = tuple(replace(layer, resident_bytes=0) for layer in layers)
        problem = replace(problem, layers=bare, memory_limit_bytes=limit_bytes)
    if bandwidth is not None:
        problem = replace(problem, link=replace(problem.link, bytes_per_s=bytes_per_s))
    if latency is not None:
        problem = replace(problem, link=replace(problem.link, latency_s=latency_s))
    with blamed_on(f"{score} for {file}" if score else file):
        if score and given:
            evaluation = evaluate_given(problem, given.devices, given.actions, score.name)
        else:
            evaluation = plan_and_evaluate(problem, schedule or "auto")

    resident_bytes = [layer.resident_bytes for layer in layers]
    report = PipelineReport(problem, subject.source, evaluation, notes, resident_bytes, used if cluster else ())
    if export:
        write_atomically(export, encode_pipeline_csv(evaluation.schedule))
    if trace:
        write_atomically(trace, encode_trace([report.picture], [report.finding, *report.facts["notes"]]))
    show(report, report.facts, as_json, html, output)


def _check_agrees(path: Path, flag: str, given: int | None, found: int, what: str) -> None:
    if given not in (None, found):
        raise OpweaveError(f"{path}: It has {found} {what}, but {flag} is {given}. Correct the flag, or leave it out.")
