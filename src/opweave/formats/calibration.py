"""The calibration file: what a network and its hosts cost."""

import math

import msgspec

from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.formats.gpu_costs import GpuCosts
from opweave.formats.graph_reader import check_version, parse_json
from opweave.formats.limits import MAX_CLUSTER_BYTES, MAX_QUANTITY
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.problems import explain
from opweave.formats.text import decode_text

CALIBRATION_FORMAT, CALIBRATION_VERSION = "opweave-calibration", 1
_LEAST = {"hosts": 1, "cores_per_host": 1}
_MOST = {"crowding": 100, "straggling": 100, "error": 100}


class Calibration(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str = CALIBRATION_FORMAT
    version: int = CALIBRATION_VERSION
    bandwidth_bytes_per_s: float
    latency_s: float = 0.0
    receive_s_per_byte: float = 0.0
    receive_s_per_message: float = 0.0
    # Of a link in each direction, under other traffic than one stream. None is `bandwidth_bytes_per_s`.
    pair_bandwidth_bytes_per_s: float | None = None  # An all-reduce between two hosts.
    ring_bandwidth_bytes_per_s: float | None = None  # Out to one host, and in from another.
    fan_in_bandwidth_bytes_per_s: float | None = None  # Many into one.
    server_bandwidth_bytes_per_s: float | None = None  # Many into one, which sends to them as well.
    ring_latency_s: float | None = None  # Of each turn. None is `latency_s`.
    has_trees: bool | None = None  # Whether all-reduces take a tree where that is faster. None: those of GPUs do.
    host_bandwidth_bytes_per_s: float | None = None
    copy_bytes_per_s: float | None = None  # Read or written by one core.
    lost_s_per_byte: float | None = None  # Of computing, while a byte goes each way. None is `receive_s_per_byte`.
    hosts: int | None = None
    cores_per_host: int | None = None
    crowding: float = 0.0  # The share by which computing slows for each further rank on a host.
    straggling: float = 0.0  # The standard deviation of workers' computing times, as a share.
    error: float | None = None  # That of the time spent communicating.
    gpu: GpuCosts | None = None  # From past runs of language models.
    notes: list[str] = []  # How it was made.

    @property
    def network(self) -> Link:
        return Link(self.bandwidth_bytes_per_s, self.latency_s)

    def of_its_host(self) -> "Calibration":
        """Without what its traffic would say about a network. The links were then all inside the host."""
        kinds = "pair", "ring", "fan_in", "server"
        unknown = dict.fromkeys([*(f"{kind}_bandwidth_bytes_per_s" for kind in kinds), "ring_latency_s", "error"])
        return msgspec.structs.replace(self, **unknown)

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
        parts = map(msgspec.structs.asdict, (calibration, calibration.gpu or GpuCosts()))
        for field, value in (pair for part in parts for pair in part.items()):
            least = 1e-9 if field.endswith(("bytes_per_s", "_share")) else _LEAST.get(field, 0)
            most = _MOST.get(field, MAX_QUANTITY)
            if isinstance(value, float | int) and not least <= value <= most:
                raise OpweaveError(f"{field} is {value!s:.30}, but must be from {least:g} to {most:g}.")
        return calibration
