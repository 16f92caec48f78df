"""`opweave demo`."""

import json
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from opweave.cli.options import Html, Json, Trace
from opweave.core.files import check_outputs

_CURVE_POINTS = 5


def demo(
    steps: Annotated[int, typer.Option(min=50, help="Training steps for each of the two runs.")] = 300,
    as_json: Json = False,
    html: Html = None,
    trace: Trace = None,
    output: Annotated[Path | None, typer.Option(help="Save the profile: the graph with measured costs.")] = None,
) -> None:
    """Train a small language model eagerly and scheduled, and compare the two."""
    check_outputs(html, trace, output)

    from rich.console import Console
    from rich.progress import Progress, TextColumn
    from rich.table import Table

    from opweave.demo.training import SideBySideTraining

    comparison = SideBySideTraining()
    notes = Console(stderr=True, highlight=False)
    notes.print(f"Training {comparison.description}, eagerly and scheduled in turns.")
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[losses]}"), console=notes) as progress:
        task = progress.add_task("profiling", total=steps, losses="")
        while (done := len(comparison.losses)) < steps:
            comparison.advance(min(5, steps - done))
            losses = f"loss {comparison.eager_losses[-1]:.3f} eager, {comparison.losses[-1]:.3f} scheduled"
            stage = "training" if comparison.step.settled else "profiling"
            progress.update(task, completed=len(comparison.losses), description=stage, losses=losses)

    report = comparison.report()
    if as_json:
        print(json.dumps(comparison.to_dict()))
    else:
        table = Table("steps", "eager loss", "scheduled loss", box=None, pad_edge=False)
        for start, end in pairwise([0, 1, *(point * steps // _CURVE_POINTS for point in range(1, _CURVE_POINTS + 1))]):
            means = (f"{fmean(curve[start:end]):.4f}" for curve in (comparison.eager_losses, comparison.losses))
            table.add_row(f"{start + 1}-{end}" if start else "1", *means)
        Console(highlight=False).print(table, "", report, sep="\n")
    for target, save in ((html, report.save), (trace, report.save_trace), (output, report.save_profile)):
        if target:
            save(target)
