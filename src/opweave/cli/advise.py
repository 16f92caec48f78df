"""`opweave advise`."""

from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import CostsPath, GraphPath, Html, Json, Output, check_count, check_outputs, show
from opweave.cli.scaling import (
    BatchSize,
    CalibrationPath,
    Loading,
    parse_workers,
    read_site,
    read_step,
)
from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically


def advise(
    file: GraphPath,
    cluster: Annotated[Path, typer.Option(help="A TOML file of devices, links and prices.")],
    workers: Annotated[str | None, typer.Option(help="The counts to try, such as 1-16. Else up to all.")] = None,
    global_batch: Annotated[int | None, typer.Option(help="Keep this many samples in each update.")] = None,
    calibration: CalibrationPath = None,
    batch_size: BatchSize = None,
    loading: Loading = None,
    costs: CostsPath = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save the winner's synthetic trace, for Perfetto.")] = None,
    output: Output = None,
) -> None:
    """Rank data parallel, pipeline, model parallel and parameter servers, and print the code for the fastest."""
    check_count("--global-batch", global_batch, 2**40)
    counts = None if workers is None else parse_workers(workers)
    check_outputs(html, trace, output, inputs=(file, costs, cluster, calibration))

    import msgspec
    from rich.console import Console

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.opening import blamed_on
    from opweave.predict.advice import Adviser, default_counts
    from opweave.reports.advice import AdviceReport

    site, notes = read_site(cluster, calibration)
    step, devices = read_step(file, costs, batch_size, loading), len(site.cluster.devices)
    notes += step.notes_on(site.cluster.devices)
    if counts and counts[0] > devices:
        raise OpweaveError(
            f"{cluster}: It has {devices} devices, too few for --workers {workers}. Raise a count in it."
        )
    if counts and counts[-1] > devices:
        notes.append(f"The cluster has {devices} devices, so more workers were not tried.")
    with blamed_on(f"{file} on {cluster}"), Console(stderr=True).status("Simulating each option."):
        adviser = Adviser(step, site, global_batch)
        options = adviser.ranked([count for count in counts or default_counts(devices) if count <= devices])
        if not options:
            reasons = {strategy: f"{strategy}: {reason}" for strategy, reason in adviser.dropped}
            raise OpweaveError(f"No option can run. {' '.join(reasons.values())}")
    report = AdviceReport(step, options, adviser.dropped, notes)
    if trace and (draw := options[0].point.draw):
        graph, timeline, rows = draw()
        write_atomically(trace, encode_trace([(graph, timeline)], rows, [report.finding, *report.facts["notes"]]))
    if output:
        write_atomically(output, msgspec.json.encode(report.facts))
    show(report, report.facts, as_json, html)
