"""`opweave advise`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.options import (
    BytesPerParameter,
    CostsPath,
    GraphPath,
    Html,
    Json,
    Output,
    check_bytes_per_parameter,
    check_count,
    show,
)
from opweave.cli.scaling import BatchSize, CalibrationPath, Loading, checked_step, parse_workers, read_site
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically

if TYPE_CHECKING:
    from opweave.predict.step import WorkerStep
    from opweave.reports.advice import AdviceReport


def advise(
    file: GraphPath,
    cluster: Annotated[Path | None, typer.Option(help="A TOML file of devices, links and prices.")] = None,
    workers: Annotated[str | None, typer.Option(help="The counts to try, such as 1-16. Else up to all.")] = None,
    global_batch: Annotated[int | None, typer.Option(help="Keep this many samples in each update.")] = None,
    calibration: CalibrationPath = None,
    batch_size: BatchSize = None,
    loading: Loading = None,
    bytes_per_parameter: BytesPerParameter = None,
    costs: CostsPath = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save the winner's synthetic trace, for Perfetto.")] = None,
    output: Output = None,
) -> None:
    """Rank data parallel, pipeline, model parallel and parameter servers, and print the code for the fastest.

    From a GPU trace, also estimate what a CUDA graph and a second stream would gain; that needs no cluster.
    """
    check_count("--global-batch", global_batch, 2**40)
    counts = None if workers is None else parse_workers(workers)
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, inputs=(file, costs, cluster, calibration))

    from rich.console import Group

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.read import read_graph
    from opweave.predict.one_gpu import estimate_one_gpu
    from opweave.reports.one_gpu import OneGpuReport

    workload = read_graph(file, costs)
    one_gpu = OneGpuReport(estimate) if (estimate := estimate_one_gpu(workload)) else None
    ranking, notes = None, []
    if not one_gpu and not cluster:
        raise OpweaveError(f"{file}: It is not a trace with GPU kernels, so advice on it needs --cluster.")
    if cluster and one_gpu and not any(op.parameter_bytes for op in workload.graph.ops):
        notes = [
            "Nothing is ranked, since the trace has no gradient sizes: record a backward pass, with record_shapes=True."
        ]
    elif cluster:
        step = checked_step(file, workload, batch_size, loading, bytes_per_parameter)
        ranking = _ranked(file, cluster, calibration, step, counts, global_batch)
    if trace and not ranking:
        raise OpweaveError("--trace saves the winner of a ranking, and there is none.")
    if trace and ranking and (draw := ranking.winner.point.draw):
        write_atomically(trace, encode_trace([draw()], [ranking.finding, *ranking.facts["notes"]]))
    facts = ranking.facts if ranking else {"format": "opweave-advice", "version": 1, "options": [], "notes": notes}
    facts["one_gpu"] = one_gpu and one_gpu.facts
    show(Group(*([ranking] if ranking else notes), *([one_gpu] if one_gpu else [])), facts, as_json, html, output)


def _ranked(
    file: Path,
    cluster: Path,
    calibration: Path | None,
    step: "WorkerStep",
    counts: list[int] | None,
    global_batch: int | None,
) -> "AdviceReport":
    from rich.console import Console

    from opweave.formats.opening import blamed_on
    from opweave.predict.advice import Adviser, default_counts
    from opweave.reports.advice import AdviceReport

    site, notes = read_site(cluster, calibration)
    devices = len(site.cluster.devices)
    notes += step.notes_on(site.cluster.devices)
    if counts and counts[0] > devices:
        raise OpweaveError(
            f"{cluster}: It has {devices} devices, too few for --workers {counts[0]}. Raise a count in it."
        )
    if counts and counts[-1] > devices:
        notes.append(f"The cluster has {devices} devices, so more workers were not tried.")
    with blamed_on(f"{file} on {cluster}"), Console(stderr=True).status("Simulating each option."):
        adviser = Adviser(step, site, global_batch)
        options = adviser.ranked([count for count in counts or default_counts(devices) if count <= devices])
        if not options:
            reasons = {strategy: f"{strategy}: {reason}" for strategy, reason in adviser.dropped}
            raise OpweaveError(f"No option can run. {' '.join(reasons.values())}")
    return AdviceReport(step, options, adviser.dropped, notes)
