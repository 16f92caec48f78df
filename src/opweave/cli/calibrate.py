"""`opweave calibrate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import Html, Json, show
from opweave.core.files import check_outputs, write_atomically


def calibrate(
    runs: Annotated[Path | None, typer.Option("--from", metavar="CSV", help="Fit past runs instead.")] = None,
    output: Annotated[Path | None, typer.Option(help="Save the calibration, for predict and advise.")] = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Measure what training's traffic costs on your hosts: torchrun --nnodes 2 ... -m opweave calibrate."""
    if runs or os.environ.get("RANK", "0") == "0":
        check_outputs(html, output, inputs=(runs,))

    import msgspec

    from opweave.reports.calibration import CalibrationReport, FitReport

    if runs:
        from opweave.formats.opening import blamed_on
        from opweave.formats.past_runs import read_past_runs
        from opweave.predict.fit import fit_calibration

        past, notes = read_past_runs(runs)
        for profile in {run.profile for run in past}:
            check_outputs(html, output, inputs=(profile,))
        with blamed_on(runs):
            fit = fit_calibration(past)
        report: CalibrationReport = FitReport(fit, notes)
    else:
        from opweave.runtime.comm.calibration import measure_calibration

        if (calibration := measure_calibration()) is None:
            return
        report = CalibrationReport(calibration)
    if output:
        write_atomically(output, msgspec.json.format(msgspec.json.encode(report.calibration)))
    show(report, report.facts, as_json, html)
