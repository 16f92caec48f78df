"""`opweave pipeline`."""

import math
from dataclasses import replace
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
    Trace,
    check_bytes_per_parameter,
    check_choice,
    parse_time_s,
    show,
)
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically
from opweave.core.units import parse_bytes, parse_bytes_per_s
from opweave.planners.names import PIPELINE_SCHEDULES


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
    bytes_per_parameter: BytesPerParameter = None,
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
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, export, inputs=(file, costs, score, cluster))

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.cluster_file import read_cluster
    from opweave.formats.opening import blamed_on
    from opweave.formats.pipeline_csv import encode_pipeline_csv, read_pipeline_csv
    from opweave.formats.read import read_graph
    from opweave.planners.pipeline.given import evaluate_given
    from opweave.planners.pipeline.planner import plan_and_evaluate
    from opweave.planners.pipeline.problem import PipelineProblem
    from opweave.predict.layers import layers_of
    from opweave.predict.memory import footprint_of
    from opweave.predict.pipeline import on_cluster
    from opweave.reports.pipeline import PipelineReport

    workload, machines = read_graph(file, costs), read_cluster(cluster) if cluster else None
    with blamed_on(file):
        footprint = footprint_of(workload, bytes_per_parameter)
        layers, notes = layers_of(workload, footprint.copies)
    if footprint.weight_bytes:
        notes += footprint.notes
    notes += ["Optimizer updates are left out."] * any(op.phase == "update" for op in workload.graph.ops)
    if activation_memory and not any(layer.saved_bytes or layer.saved_for_weight_bytes for layer in layers):
        notes.append("No layer has saved_bytes, so --activation-memory limits nothing.")
    if bandwidth and not any(layer.output_bytes for layer in layers):
        notes.append("No layer sends any output_bytes, so --bandwidth changes nothing.")
    given = read_pipeline_csv(score) if score else None
    if score and given:
        _check_agrees(score, "--devices", devices, len(given.actions), "ranks")
        _check_agrees(score, "--microbatches", microbatches, given.microbatches, "micro-batches")
        devices, microbatches, notes = len(given.actions), given.microbatches, notes + given.notes
    elif machines and devices is None:
        devices = min(len(machines.devices), len(layers))
    assert devices and microbatches
    problem = PipelineProblem(layers, devices, microbatches)
    if machines:
        with blamed_on(str(cluster)):
            problem = on_cluster(problem, machines, notes)
    if activation_memory is not None or problem.memory_limit_bytes == math.inf:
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

    resident_bytes, used = [layer.resident_bytes for layer in layers], machines.devices[:devices] if machines else ()
    report = PipelineReport(problem, workload.file.source, evaluation, notes, resident_bytes, used)
    if export:
        write_atomically(export, encode_pipeline_csv(evaluation.schedule))
    if trace:
        write_atomically(trace, encode_trace([report.picture], [report.finding, *report.facts["notes"]]))
    show(report, report.facts, as_json, html, output)


def _check_agrees(path: Path, flag: str, given: int | None, found: int, what: str) -> None:
    if given not in (None, found):
        raise OpweaveError(f"{path}: It has {found} {what}, but {flag} is {given}. Correct the flag, or leave it out.")
