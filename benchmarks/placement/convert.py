"""Converts research graphs to opweave's graph file.

    python benchmarks/placement/convert.py SOURCE OUTPUT.json

SOURCE is a PipeDream graph.txt (msr-fiddle/pipedream) or a JSON graph of msr-fiddle/dnn-partitioning.
"""

import json
import re
import sys
from pathlib import Path

import msgspec

from opweave.formats.opening import read_bytes
from opweave.formats.records import FileInput, FileOp, GraphFile, Source

_LAYER = re.compile(
    r"(node\d+) -- (\w+).* -- forward_compute_time=(\S+), backward_compute_time=(\S+), "
    r"activation_size=\[?([^\],]+)\]?, parameter_size=([\d.]+)"
)


def from_pipedream(text: str) -> GraphFile:
    """A training step: each layer's forward, input gradient and weight gradient, on one device."""
    ops: dict[str, FileOp] = {}
    for name, kind, forward_ms, backward_ms, sizes, parameter_bytes in _LAYER.findall(text):
        scale = 0.0 if kind.startswith("Input") else 1e-3  # An input's time is data loading.
        half_s, own = float(backward_ms) * scale / 2, {"layer": name, "colocate": name}
        ops[f"F/{name}"] = FileOp(
            name=f"F/{name}",
            seconds=float(forward_ms) * scale,
            type=kind,
            phase="forward",
            output_bytes=sum(map(float, sizes.split(";"))),
            parameter_bytes=float(parameter_bytes),
            **own,
        )
        for letter, phase in (("I", "input_grad"), ("W", "weight_grad")):
            ops[f"{letter}/{name}"] = FileOp(
                name=f"{letter}/{name}", seconds=half_s, phase=phase, inputs=[f"F/{name}"], **own
            )
    for earlier, later in re.findall(r"^\s+(node\d+) -- (node\d+)", text, re.MULTILINE):
        ops[f"F/{later}"].inputs.append(f"F/{earlier}")
        for letter in "IW":
            ops[f"{letter}/{earlier}"].inputs.append(FileInput(f"I/{later}", ops[f"F/{earlier}"].output_bytes))
    return GraphFile(source=Source(kind="PipeDream graph", times="measured"), ops=list(ops.values()))


def from_dnn_partitioning(text: str) -> GraphFile:
    """Times are in ms. Accelerators have the kind "accelerator"; an edge keeps its size, which its cost came from."""
    document = json.loads(text)
    ops = {}
    for node in document["nodes"]:
        seconds = {"cpu": node["cpuLatency"] / 1e3}
        if node["supportedOnFpga"]:
            seconds["accelerator"] = node["fpgaLatency"] / 1e3
        ops[node["id"]] = FileOp(
            name=f"{node['id']}:{node.get('name', '')}",
            seconds=seconds,
            phase="input_grad" if node.get("isBackwardNode") else "forward",
            memory_bytes=node["size"],
            colocate=node.get("colorClass", ""),
        )
    for edge in document["edges"]:
        source = ops[edge["sourceId"]]
        source.output_bytes = max(source.output_bytes, edge["size"])
        ops[edge["destId"]].inputs.append(source.name)
    return GraphFile(source=Source(kind="dnn-partitioning graph", times="measured"), ops=list(ops.values()))


def convert(path: Path) -> GraphFile:
    text = read_bytes(path).decode()
    return from_dnn_partitioning(text) if text.lstrip().startswith("{") else from_pipedream(text)


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(msgspec.json.encode(convert(Path(sys.argv[1]))))
