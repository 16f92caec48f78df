"""Reads the cluster file. docs/formats.md lists its fields."""

import math
import tomllib

import msgspec

from opweave.core.cluster import Cluster, Device, Link
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.units import parse_bytes, parse_bytes_per_s, parse_flops, parse_seconds
from opweave.formats.limits import MAX_CLUSTER_BYTES, MAX_DEVICES
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.problems import explain, suggestion
from opweave.formats.text import decode_text

_FORMAT, _VERSION = "opweave-cluster", 1


class _Network(msgspec.Struct, forbid_unknown_fields=True):
    bandwidth: float | str = math.inf
    latency: float | str = 0.0
    contention: bool = True


class _Device(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    kind: str | None = None
    count: int | None = None
    speed: float = 1.0
    memory: float | str = math.inf
    per_host: int = 1
    host_bandwidth: float | str | None = None
    price_per_hour: float | None = None
    flops: float | str | None = None
    memory_bandwidth: float | str | None = None


class _Link(msgspec.Struct, forbid_unknown_fields=True):
    between: tuple[str, str]
    bandwidth: float | str | None = None
    latency: float | str | None = None


class _ClusterFile(msgspec.Struct, forbid_unknown_fields=True):
    format: str = _FORMAT
    version: int = _VERSION
    network: _Network = msgspec.field(default_factory=_Network)
    device: list[_Device] = []
    link: list[_Link] = []


def read_cluster(path: FilePath, host_bytes_per_s: float = math.inf) -> Cluster:
    """`host_bytes_per_s` is for the devices that give no `host_bandwidth`."""
    with blamed_on(path):
        text = decode_text(read_bytes(path, MAX_CLUSTER_BYTES))
        if text is None:
            raise OpweaveError("This is not text; a cluster file is TOML.")
        return parse_cluster(text, host_bytes_per_s)


def parse_cluster(text: str, host_bytes_per_s: float = math.inf) -> Cluster:
    try:
        document = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except ValueError as error:
        raise OpweaveError(f"Not valid TOML: {error}.") from None
    if document.get("format", _FORMAT) != _FORMAT:
        raise OpweaveError(f'The format is {document["format"]!r:.60}, but a cluster has "{_FORMAT}" or none.')
    if isinstance(version := document.get("version"), int) and version > _VERSION:
        raise OpweaveError(
            f"Format version {version} is newer than the {_VERSION} that this opweave reads. Upgrade it."
        )
    if isinstance(document.get("device"), dict):
        raise OpweaveError("Write [[device]], with two brackets, above each device.")
    try:
        file = msgspec.convert(document, _ClusterFile)
    except msgspec.ValidationError as error:
        raise OpweaveError(explain(error, document, _ClusterFile)) from None
    network = _link(file.network.bandwidth, file.network.latency, "the network")
    devices = _devices(file.device, host_bytes_per_s)
    return Cluster(tuple(devices), network, file.network.contention, _links(file.link, devices, network))


def _link(bandwidth: float | str, latency: float | str, owner: str) -> Link:
    return Link(
        parse_bytes_per_s(bandwidth, f"The bandwidth of {owner}"), parse_seconds(latency, f"The latency of {owner}")
    )


def _devices(entries: list[_Device], host_bytes_per_s: float) -> list[Device]:
    if not entries:
        raise OpweaveError("There is no [[device]].")
    devices: list[Device] = []
    for position, entry in enumerate(entries, 1):
        name = entry.name or entry.kind
        if not name:
            raise OpweaveError(f"Device {position} has no name.")
        count = 1 if entry.count is None else entry.count
        for key, value, least, most in (
            ("count", count, 1, MAX_DEVICES),
            ("per_host", entry.per_host, 1, MAX_DEVICES),
            ("speed", entry.speed, 1e-9, 1e18),
            ("price_per_hour", entry.price_per_hour or 0, 0, 1e18),
        ):
            if not least <= value <= most:
                raise OpweaveError(f"The {key} of {name!r} must be from {least:g} to {most:g}, not {value}.")
        if len(devices) + count > MAX_DEVICES:
            raise OpweaveError(f"There are more than {MAX_DEVICES} devices.")
        memory = math.inf if entry.memory == math.inf else parse_bytes(entry.memory, f"The memory of {name!r}", 0)
        inside = host_bytes_per_s
        if entry.host_bandwidth is not None:
            inside = parse_bytes_per_s(entry.host_bandwidth, f"The host_bandwidth of {name!r}")
        flops = None if entry.flops is None else parse_flops(entry.flops, f"The flops of {name!r}")
        memory_bytes_per_s = None
        if entry.memory_bandwidth is not None:
            memory_bytes_per_s = parse_bytes_per_s(entry.memory_bandwidth, f"The memory_bandwidth of {name!r}")
        first_host = devices[-1].host + 1 if devices else 0
        devices += [
            Device(
                name if entry.count is None else f"{name}{number}",
                first_host + number // entry.per_host,
                (entry.kind or name).lower(),
                entry.speed,
                memory,
                inside,
                entry.price_per_hour,
                flops,
                memory_bytes_per_s,
            )
            for number in range(count)
        ]
    seen: set[str] = set()
    for device in devices:
        if device.name in seen:
            raise OpweaveError(f"Duplicate name: two devices are called {device.name!r}.")
        seen.add(device.name)
    return devices


def _links(entries: list[_Link], devices: list[Device], network: Link) -> dict[tuple[int, int], Link]:
    numbers = {device.name: number for number, device in enumerate(devices)}
    links: dict[tuple[int, int], Link] = {}
    for entry in entries:
        owner = "the link between {!r} and {!r}".format(*entry.between)
        for name in entry.between:
            if name not in numbers:
                raise OpweaveError(f"There is no device {name!r} for {owner}.{suggestion(name, numbers)}")
        one, other = sorted(numbers[name] for name in entry.between)
        if one == other or (one, other) in links:
            raise OpweaveError(f"T{owner[1:]} {'joins a device to itself' if one == other else 'is given twice'}.")
        usual = Link(devices[one].host_bytes_per_s) if devices[one].host == devices[other].host else network
        links[one, other] = _link(
            usual.bytes_per_s if entry.bandwidth is None else entry.bandwidth,
            usual.latency_s if entry.latency is None else entry.latency,
            owner,
        )
    return links
