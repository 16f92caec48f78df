"""A graph from Dynamo, which guards it: what may be recorded from it, and what a recording depends on."""

import linecache
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweave.capture.obstacles import obstacle_in
from opweave.capture.places import dotted_name, name_place, place_of_node
from opweave.capture.program import Place
from opweave.capture.recorder import CPU, Recorder, is_ordinary
from opweave.capture.substitutes import graphs_in, name_of, restore_eager_behaviour, unwrap_float


class Signature(NamedTuple):
    """What Dynamo's guards leave open, and a recording fixes."""

    lengths: tuple[int, ...]  # The values of Dynamo's symbols.
    layouts: tuple[Hashable, ...]
    settings: tuple[Hashable, ...]


class TracedGraph:
    """Must be made while Dynamo compiles, since it reads what Dynamo then discards."""

    def __init__(self, module: GraphModule, device: torch.device = CPU) -> None:
        self.module, self.device = module, device
        placeholders = module.graph.find_nodes(op="placeholder")
        examples: list[Any] = [node.meta.get("example_value") for node in placeholders]
        self.tensor_positions = [i for i, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        self.names = [_input_name(placeholders[i]) for i in self.tensor_positions]
        self._lengths = [i for i, example in enumerate(examples) if isinstance(example, torch.SymInt)]
        self._other_inputs = sorted(set(range(len(examples))) - {*self.tensor_positions, *self._lengths})
        self._varying_shapes = [i for i in self.tensor_positions if _has_symbolic_shape(examples[i])]
        self._varying_floats = [i for i in self.tensor_positions if unwrap_float(placeholders[i])]
        self._is_static = not (self._lengths or self._other_inputs or self._varying_shapes or self._varying_floats)
        self._takes_only_tensors = len(self.tensor_positions) == len(examples)
        self.mutated = [number for number, i in enumerate(self.tensor_positions) if examples[i]._version > 0]
        restore_eager_behaviour(module)
        self.places = {
            node: place_of_node(node)._replace(node=number) for number, node in enumerate(module.graph.nodes)
        }
        self.size = sum(node.op.startswith("call") for node in module.graph.nodes)
        self.reads_data = next((self._at(node, "it reads a tensor's value") for node in self._data_dependent()), None)
        self.has_polynomial_sizes = _is_fixed_by(examples, self._lengths) and all(
            _is_polynomial(node.meta.get("example_value")) for node in self._nodes() if node.users
        )
        self.returns_aliases = _returns_aliases(module, examples)
        values = [*examples, *(getattr(node, "meta", {}).get("example_value") for node in self.output_nodes)]
        self._repeats = _repeats_among(values, len(examples))
        self.problem = self.reads_data or next(self._problems(), None)

    def signature(self, args: Sequence[Any]) -> Signature:
        if self._is_static:
            return Signature((), (), _kernel_settings())
        floats = [repr(args[i].tolist()) for i in self._varying_floats]
        return Signature(
            tuple([args[i] for i in self._lengths]),
            tuple([(args[i].shape, args[i].stride()) for i in self._varying_shapes]),
            (*_kernel_settings(), *floats, *[repr(args[i]) for i in self._other_inputs]),
        )

    def tensors(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return list(args) if self._takes_only_tensors else [args[i] for i in self.tensor_positions]

    def with_tensors(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        replaced = list(args)
        for position, tensor in zip(self.tensor_positions, tensors, strict=True):
            replaced[position] = tensor
        return replaced

    def with_identities(self, outputs: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        """An output that is an input or an earlier output, as after `contiguous()`, must be that very object."""
        if not self._repeats:
            return outputs
        values = [*args, *outputs]
        return [values[self._repeats.get(position, position)] for position in range(len(args), len(values))]

    def input_problem(self, args: Sequence[Any]) -> str | None:
        for name, position in zip(self.names, self.tensor_positions, strict=True):
            is_elsewhere = args[position].device != self.device and position not in self._varying_floats
            if is_elsewhere or not is_ordinary(args[position], self.device):
                where = "the CPU" if self.device == CPU else self.device
                return f"{name or 'an input'} is not a plain dense tensor on {where}"
        return None

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        try:
            return self.module.forward(*args)  # type: ignore[no-any-return]
        except Exception as error:
            self._name_place(error)
            raise

    def _name_place(self, error: Exception) -> None:
        """The traceback leads to a line of the graph's generated code, which starts with the node's name."""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_locals.get("self") is self.module:
                assigned = linecache.getline(frame.f_code.co_filename, line).partition("=")[0].partition(":")[0].strip()
                name_place(
                    error, next((place for node, place in self.places.items() if node.name == assigned), Place())
                )

    @property
    def output_nodes(self) -> Sequence[Any]:
        return self.module.graph.output_node().args[0]  # type: ignore[return-value]

    def run_stepwise(self, args: Sequence[Any], before: Callable[[Place, dict[Node, Any]], None]) -> Sequence[Any]:
        """`before` gets the place of each node, and the values so far, which it may replace."""
        places = self.places

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                before(places[node], self.env)
                return getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))

        interpreter = Interpreter(self.module)
        interpreter.extra_traceback = False
        outputs: Sequence[Any] = interpreter.run(*args)
        interpreter.env.clear()
        return outputs

    def run_recorded(self, recorder: Recorder, args: Sequence[Any]) -> Sequence[Any]:
        modes = _ambient_modes()
        with recorder:
            outputs = self.run_stepwise(args, lambda place, _: recorder.move_to(place))
        if _ambient_modes() != modes:
            recorder.refuse("it leaves gradient mode or autocast changed")
        return outputs

    def _nodes(self) -> Iterator[Node]:
        return (node for module in graphs_in(self.module) for node in module.graph.nodes)

    def _data_dependent(self) -> Iterator[Node]:
        for node in self._nodes():
            example = node.meta.get("example_value")
            if name_of(node) == "item" or (isinstance(example, torch.Tensor) and free_unbacked_symbols(example)):
                yield node

    def _problems(self) -> Iterator[str]:
        for node in self._nodes():
            example = node.meta.get("example_value")
            if obstacle := obstacle_in(node):
                yield self._at(node, obstacle)
            elif node.op == "placeholder" and node.graph is self.module.graph and _joins_autograd_by_write(example):
                yield self._at(next(iter(node.users), node), "it writes in place to an input that needs a gradient")

    @staticmethod
    def _at(node: Node, problem: str) -> str:
        place = str(place_of_node(node))
        return f"{problem}, at {place}" if place else problem


def _kernel_settings() -> tuple[Hashable, ...]:
    """These choose operators or kernels without Dynamo's guards knowing. A forked child has no loaded programs."""
    attention = torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled()
    return os.getpid(), torch._C._get_mkldnn_enabled(), *attention


def _input_name(node: Node) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", "")
    return dotted_name(name() if callable(name) else name)


def _repeats_among(values: list[Any], start: int) -> dict[int, int]:
    """For each tensor from `start` on that has come before: its position, and its first one."""
    first: dict[int, int] = {}
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, torch.Tensor)}
    firsts = {position: first.setdefault(id(tensor), position) for position, tensor in tensors.items()}
    return {position: earlier for position, earlier in firsts.items() if position >= start and earlier < position}


def _has_symbolic_shape(example: Any) -> bool:
    return example.layout is torch.strided and any(
        type(size) is not int for size in (*example.shape, *example.stride())
    )


def _is_polynomial(example: Any) -> bool:
    """Whether a value's sizes are sums and products of lengths, with no division, minimum or comparison."""
    if isinstance(example, torch.Tensor):
        return _is_polynomial(tuple(example.shape))
    if isinstance(example, tuple | list):
        return all(map(_is_polynomial, example))
    if isinstance(example, torch.SymInt):
        return bool(example.node.expr.is_polynomial())
    return not isinstance(example, torch.SymBool | torch.SymFloat) or not example.node.expr.free_symbols


def _is_fixed_by(inputs: list[Any], lengths: list[int]) -> bool:
    """Whether the inputs at `lengths` determine the sizes and strides of all the others."""
    known = {inputs[i].node.expr for i in lengths}
    tensors = [example for example in inputs if isinstance(example, torch.Tensor) and _has_symbolic_shape(example)]
    numbers: list[Any] = [
        number for tensor in tensors for number in (*tensor.shape, *tensor.stride()) if type(number) is not int
    ]
    return all(_is_polynomial(number) and number.node.expr.free_symbols <= known for number in numbers)


def _joins_autograd_by_write(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.grad_fn is not None and example._version > 0


def _returns_aliases(module: GraphModule, inputs: list[Any]) -> bool:
    """Autograd would not know that such outputs share memory, should someone write to one later."""

    def storages(examples: Iterable[Any]) -> list[int]:
        dense = [item for item in examples if isinstance(item, torch.Tensor) and item.layout is torch.strided]
        return [item.untyped_storage()._cdata for item in dense if item.requires_grad]

    outputs = storages(node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    return len(set(outputs) - set(storages(inputs))) < len(outputs)


def _ambient_modes() -> tuple[Any, ...]:
    autocasts = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *autocasts
