"""`opweave calibrate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.options import Html, Json, show
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically

if TYPE_CHECKING:
    from opweave.reports.calibration import FitReport


def calibrate(
    runs: Annotated[Path | None, typer.Option("--from", metavar="CSV", help="Fit past runs instead.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="For past runs of configs: the GPUs that they used.")] = None,
    output: Annotated[Path | None, typer.Option(help="Save the calibration, for predict and advise.")] = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Measure what training's traffic costs on your hosts: torchrun --nnodes 2 ... -m opweave calibrate."""
    if cluster and not runs:
        raise OpweaveError("--cluster describes the GPUs of past runs, so it needs --from.")
    if runs or os.environ.get("RANK", "0") == "0":
        check_outputs(html, output, inputs=(runs, cluster))

    import msgspec

    from opweave.reports.calibration import CalibrationReport

    if runs:
        report: CalibrationReport = _fitted(runs, cluster, (html, output))
    else:
        from opweave.runtime.comm.calibration import measure_calibration

        if (calibration := measure_calibration()) is None:
            return
        report = CalibrationReport(calibration)
    if output:
        write_atomically(output, msgspec.json.format(msgspec.json.encode(report.calibration)))
    show(report, report.facts, as_json, html)


def _fitted(runs: Path, cluster: Path | None, outputs: tuple[Path | None, ...]) -> "FitReport":
    from opweave.formats.cluster_file import read_cluster
    from opweave.formats.opening import blamed_on
    from opweave.formats.past_runs import read_past_runs
    from opweave.predict.decoder.fit import fit_gpu_costs
    from opweave.predict.fit import fit_calibration
    from opweave.reports.calibration import FitReport

    past, notes = read_past_runs(runs)
    for profile in {run.profile for run in past}:
        check_outputs(*outputs, inputs=(profile,))
    machines = read_cluster(cluster) if cluster else None
    with blamed_on(runs):
        if not past[0].decoder:
            unused = ["--cluster matters only for configs. Give these runs' hosts under per_host."] if machines else []
            return FitReport(fit_calibration(past), notes + unused)
        if machines is None:
            raise OpweaveError("Its runs are of configs, so --cluster has to say which GPUs they used.")
        return FitReport(fit_gpu_costs(past, machines), notes)
