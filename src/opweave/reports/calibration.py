"""What a calibration found."""

from typing import Any

import msgspec
from rich.console import Group, RenderableType

from opweave.core.units import format_bytes_per_s, format_seconds
from opweave.formats.calibration import Calibration
from opweave.reports.page import plain, summary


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
