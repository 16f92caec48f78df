"""What a calibration found."""

from typing import Any

import msgspec
from rich.console import Group, RenderableType

from opweave.core.units import format_bytes_per_s, format_number, format_seconds
from opweave.formats.calibration import Calibration
from opweave.formats.gpu_costs import GpuCosts
from opweave.predict.fit import Fit
from opweave.reports.tables import plain, summary, table

_RATES = {
    "pair_bandwidth_bytes_per_s": "all-reduce of two",
    "ring_bandwidth_bytes_per_s": "in a ring",
    "fan_in_bandwidth_bytes_per_s": "many into one",
    "server_bandwidth_bytes_per_s": "a busy server",
    "host_bandwidth_bytes_per_s": "inside a host",
}


def _gpu_rows(costs: GpuCosts, found: Calibration) -> list[tuple[str, str]]:
    rows = [
        ("small products", f"a square one of side {3 * costs.product_side:,.0f} reaches half of that"),
        ("fused attention", f"{costs.attention_share:.0%} of the peak"),
        ("memory", f"{costs.memory_share:.0%} of its bandwidth, and {costs.update_share:.0%} in the optimizer"),
        ("launches", f"{format_seconds(costs.launch_s)} an operator, and {format_seconds(costs.kernel_s)} on the GPU"),
        (
            "inside a host",
            f"{costs.inside_share:.0%} of the bandwidth, {format_seconds(costs.inside_latency_s)} a turn",
        ),
    ]
    if found.hosts != 1:
        rate = format_bytes_per_s(found.bandwidth_bytes_per_s * costs.network_share)
        rows.append(("between hosts", f"{rate}, {format_seconds(found.latency_s + costs.network_latency_s)} a turn"))
    return [
        *rows,
        ("overlap", f"computing hides {max(1 - costs.blocking, 0):.0%} of the replicas' collectives"),
        ("stragglers", f"GPUs' times vary by {costs.straggling:.1%}"),
        ("error", f"a prediction's standard deviation is {costs.error:.0%}"),
    ]


class CalibrationReport:
    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.facts: dict[str, Any] = msgspec.to_builtins(calibration)

    def __rich__(self) -> RenderableType:
        found = self.calibration
        if found.gpu:
            finding = f"Large products reach {found.gpu.product_share:.0%} of the GPUs' peak."
            return Group(plain(finding, "bold"), summary(_gpu_rows(found.gpu, found), found.notes))
        link = f"{format_bytes_per_s(found.bandwidth_bytes_per_s)}, with a latency of {format_seconds(found.latency_s)}"
        per_megabyte = format_seconds(found.receive_s_per_byte * 1e6)
        per_message = format_seconds(found.receive_s_per_message)
        rates = {title: getattr(found, field) for field, title in _RATES.items()}
        rows = [(title, format_bytes_per_s(rate)) for title, rate in rates.items() if rate]
        rows.append(("receiving", f"{per_megabyte} a megabyte, and {per_message} a message"))
        if found.lost_s_per_byte is not None:
            rows.append(("computing", f"loses {format_seconds(found.lost_s_per_byte * 1e6)} for a megabyte each way"))
        if found.crowding:
            rows.append(("sharing a host", f"each further rank slows computing by {found.crowding:.0%}"))
        if found.straggling:
            rows.append(("stragglers", f"workers' times vary by {found.straggling:.1%}"))
        return Group(plain(f"The link carries {link}.", "bold"), summary(rows, found.notes))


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
        rows = [
            [*map(str, named), format_number(measured, 4), format_number(fitted, 4), f"{error:+.1%}"]
            for *named, measured, fitted, error in (run.values() for run in self.facts["runs"])
        ]
        loose = self.facts["undetermined"] if self.calibration.gpu else []  # Other fits' notes explain theirs.
        doubts = [summary([("least sure", ", ".join(loose))])] if loose else []
        return Group(super().__rich__(), *doubts, "", table(headings, rows))
