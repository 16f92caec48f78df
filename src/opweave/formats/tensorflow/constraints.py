"""Colocation groups and device kinds, as TensorFlow's placer derives them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from opweave.core.groups import Groups
from opweave.formats.tensorflow.nodes import TfNode
from opweave.formats.tensorflow.weights import Weights

_KIND = re.compile(r"(?:^|/)(?:device:(?:xla_)?([a-z_]+)|(cpu|gpu|tpu)(?=:|/|$))")


@dataclass(slots=True)
class Constraints:
    groups: dict[str, str] = field(default_factory=dict)  # A group is named after one of its nodes.
    kinds: dict[str, str] = field(default_factory=dict)
    overruled: list[str] = field(default_factory=list)  # Nodes that asked for another kind than their group has.


def device_kind(device: str) -> str:
    """Both `/gpu:0` and `/job:worker/device:GPU:1` give "gpu". Empty if no kind is named."""
    match = _KIND.search(device.lower())
    return (match[1] or match[2]) if match else ""


def find_constraints(nodes: dict[str, TfNode], weights: Weights, idle: set[str]) -> Constraints:
    groups: Groups[str] = Groups()
    for name, node in nodes.items():
        for other in _located_with(node) + weights.touched.get(name, []):
            groups.join(other, name)
    members = defaultdict(list)
    for name, node in nodes.items():
        members[groups.leader(name)].append(node)

    constraints = Constraints()
    for root, group in members.items():
        if len(group) > 1:
            title = min((node.name for node in group if node.is_variable), key=len, default=root)
            constraints.groups.update({node.name: title for node in group})
        asked = {node.name: kind for node in group if (kind := device_kind(node.device))}
        if asked:
            # Soft placement keeps a variable where it is and moves the operators on it.
            held = [kind for name, kind in asked.items() if nodes[name].is_variable]
            working = [kind for name, kind in asked.items() if name not in idle]
            winner = Counter(held or working or asked.values()).most_common(1)[0][0]
            constraints.kinds.update(dict.fromkeys(asked, winner))
            constraints.overruled += [name for name, kind in asked.items() if kind != winner]
    return constraints


def _located_with(node: TfNode) -> list[str]:
    classes = node.attrs["_class"].list.s if "_class" in node.attrs else []
    return [node.prefix + text[5:].decode(errors="replace") for text in classes if text.startswith(b"loc:@")]
