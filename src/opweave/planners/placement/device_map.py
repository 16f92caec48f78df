"""Placement of whole PyTorch modules, as Hugging Face's `device_map` expresses it.

A block is an element of a numbered container, such as `layers.3`, or else a module with no other inside it. Under a
map, inputs move only as they enter a block. So an operator between blocks stays where its inputs are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph
from opweave.core.groups import Groups
from opweave.core.plan import Plan


class Blocks:
    def __init__(self, graph: Graph, tensor_names: Sequence[str], first_uses: Mapping[str, str]) -> None:
        """`tensor_names` are the keys of the model's `state_dict`. `first_uses` names an operator for each weight."""
        modules = {op.layer for op in graph.ops} | {name.rpartition(".")[0] for name in tensor_names}
        if not any(op.layer for op in graph.ops):
            raise OpweaveError("A device_map needs a profile of a PyTorch model, whose operators name their modules.")
        self._graph, self._tensor_names, self._first_uses = graph, tensor_names, first_uses
        self._outer = {module.rsplit(".", depth)[0] for module in modules for depth in range(1, module.count(".") + 1)}
        holders = tensor_names or [f"{op.layer}." for op in graph.ops if op.parameter_bytes]
        self._holders = {name.rsplit(".", depth)[0] for name in holders for depth in range(1, name.count(".") + 1)}
        unfused = (op for op in graph.ops if "+" not in op.type)
        self._outer -= {  # One that reads its children's weights itself, as attention does, cannot be split.
            op.layer for op in unfused if op.colocate.removeprefix(f"{op.layer}.").count(".") and op.parameter_bytes
        }

    def colocated(self) -> Graph:
        """The graph with each block's operators in one group."""
        groups: Groups[str | int] = Groups()
        for number, op in enumerate(self._graph.ops):
            block = self._block(op.layer)
            others: list[str | int] = list(op.inputs) if op.phase == "forward" and not block else []
            for other in others + [name for name in (block, op.colocate) if name]:
                groups.join(other, number)
        names = [groups.leader(number) for number in range(len(self._graph.ops))]
        ops = (
            replace(op, colocate=name if isinstance(name, str) else self._graph.ops[name].name)
            for op, name in zip(self._graph.ops, names, strict=True)
        )
        return replace(self._graph, ops=tuple(ops))

    def device_map(self, plan: Plan, is_gpu: Sequence[bool]) -> dict[str, int | str]:
        """GPUs are numbered from 0 and other devices are "cpu". What never ran goes with the first block."""
        gpus = [number for number, is_one in enumerate(is_gpu) if is_one]
        labels: list[int | str] = [gpus.index(number) if number in gpus else "cpu" for number in range(len(is_gpu))]
        of_op = {op.name: labels[device] for op, (device,) in zip(self._graph.ops, plan.lanes, strict=True)}
        placed: dict[str, int | str] = {}
        of_group: dict[str, int | str] = {}
        for op in self._graph.ops:
            of_group.setdefault(op.colocate, of_op[op.name])
            of_group.setdefault(op.layer, of_op[op.name])
            if block := self._block(op.layer):
                placed[block] = of_op[op.name]
        # A fused operator may read the weights of several modules, and is named after only one of them.
        has_forward = {self._block(op.layer) for op in self._graph.ops if op.phase == "forward"} - {""}
        for name, user in self._first_uses.items():
            block = self._block(name.rpartition(".")[0]) or name
            if block not in has_forward and user in of_op:
                placed[block] = of_op[user]
        first = labels[plan.lanes[0][0]]
        for name in self._tensor_names:
            module = name.rpartition(".")[0]
            placed.setdefault(self._block(module) or name, of_group.get(name, of_group.get(module, first)))
        return placed

    def _block(self, module: str) -> str:
        """Empty for a module that lies between blocks. So does one without tensors, which may not be the model's."""
        steps = module.split(".")
        for depth, step in enumerate(steps, 1):
            if step.isdigit() or ".".join(steps[:depth]) not in self._outer:
                block = ".".join(steps[:depth])
                return block if block in self._holders or not self._holders else ""
        return ""


def caveats_of(device_map: Mapping[str, int | str]) -> list[str]:
    devices = set(device_map.values())
    if "cpu" not in devices or not any(isinstance(device, int) for device in devices):
        return []
    return [
        'Beside a GPU, Accelerate takes "cpu" to mean offloading: such a block runs on the GPU, and its weights cannot '
        "be trained. To run the plan that was timed, move the blocks and their inputs with .to()."
    ]
