"""The calibration file: what a network and its hosts cost."""

import math

import msgspec

from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.formats.graph_reader import check_version, parse_json
from opweave.formats.limits import MAX_CLUSTER_BYTES, MAX_QUANTITY
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.problems import explain
from opweave.formats.text import decode_text

CALIBRATION_FORMAT, CALIBRATION_VERSION = "opweave-calibration", 1


class Calibration(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str = CALIBRATION_FORMAT
    version: int = CALIBRATION_VERSION
    bandwidth_bytes_per_s: float
    latency_s: float = 0.0
    receive_s_per_byte: float = 0.0
    receive_s_per_message: float = 0.0
    notes: list[str] = []  # How it was made.

    @property
    def network(self) -> Link:
        return Link(self.bandwidth_bytes_per_s, self.latency_s)

    @property
    def receiving(self) -> Link:
        return Link(1 / self.receive_s_per_byte if self.receive_s_per_byte else math.inf, self.receive_s_per_message)


def read_calibration(path: FilePath) -> Calibration:
    with blamed_on(path):
        text = decode_text(read_bytes(path, MAX_CLUSTER_BYTES))
        document = parse_json(text) if text and text.lstrip().startswith("{") else None
        if not isinstance(document, dict) or document.get("format") != CALIBRATION_FORMAT:
            raise OpweaveError(
                f'This is not a calibration, which has "format": "{CALIBRATION_FORMAT}". opweave calibrate makes one.'
            )
        check_version(document, CALIBRATION_VERSION, "calibration")
        try:
            calibration = msgspec.convert(document, Calibration)
        except msgspec.ValidationError as error:
            raise OpweaveError(explain(error, document, Calibration)) from None
        for field, value in msgspec.structs.asdict(calibration).items():
            least = 1e-9 if field == "bandwidth_bytes_per_s" else 0
            if isinstance(value, float) and not least <= value <= MAX_QUANTITY:
                raise OpweaveError(f"{field} is {value:g}, but must be from {least:g} to {MAX_QUANTITY:g}.")
        return calibration
