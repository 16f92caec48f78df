"""What a calibration found."""

from typing import Any

import msgspec
from rich.console import Group, RenderableType

from opweave.core.units import format_bytes_per_s, format_seconds
from opweave.formats.calibration import Calibration
from opweave.predict.fit import Fit
from opweave.reports.tables import plain, summary, table


class CalibrationReport:
    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.facts: dict[str, Any] = msgspec.structs.asdict(calibration)

    def __rich__(self) -> RenderableType:
        found = self.calibration
        link = f"{format_bytes_per_s(found.bandwidth_bytes_per_s)}, with a latency of {format_seconds(found.latency_s)}"
        per_megabyte, per_message = (
            format_seconds(found.receive_s_per_byte * 1e6),
            format_seconds(found.receive_s_per_message),
        )
        rows = [("receiving", f"{per_megabyte} a megabyte, and {per_message} a message")]
        return Group(
            plain(f"The link carries {link}.", "bold"), summary(rows + [("note", note) for note in found.notes])
        )


class FitReport(CalibrationReport):
    def __init__(self, fit: Fit, reading_notes: list[str]) -> None:
        super().__init__(msgspec.structs.replace(fit.calibration, notes=fit.calibration.notes + reading_notes))
        self.facts |= {"mean_error": fit.mean_error, "worst_error": fit.worst_error, "undetermined": fit.undetermined}
        self.facts["runs"] = [
            {
                "line": run.line,
                "model": run.model,
                "strategy": run.strategy,
                "workers": run.workers,
                "measured_steps_per_s": run.steps_per_s,
                "fitted_steps_per_s": fitted,
                "error": fitted / run.steps_per_s - 1,
            }
            for run, fitted in zip(fit.runs, fit.steps_per_s, strict=True)
        ]

    def __rich__(self) -> RenderableType:
        headings = ("line", "model", "strategy", "workers", "steps/s", "fitted", "error")
        forms = ("d", "s", "s", "d", ".4g", ".4g", "+.1%")
        rows = [list(map(format, run.values(), forms)) for run in self.facts["runs"]]
        return Group(super().__rich__(), "", table(headings, rows))
