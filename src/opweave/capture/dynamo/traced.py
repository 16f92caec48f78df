"""A graph from Dynamo, which guards it: what may be recorded from it, and what a recording depends on."""

import copy
import linecache
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.data_writes import inputs_written_through_data
from opweave.capture.dynamo.modes import SET_MODES, ambient_modes, modes_restored
from opweave.capture.dynamo.obstacles import obstacle_in
from opweave.capture.dynamo.selections import creates_a_size, squeezes_by_data
from opweave.capture.dynamo.substitutes import graphs_in, name_of, restore_eager_behaviour
from opweave.capture.dynamo.thread_state import kernel_settings
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.places import dotted_name, name_place, place_of_node
from opweave.capture.record.custom_operators import is_custom_operator
from opweave.capture.record.recorder import CPU, Recorder, is_ordinary
from opweave.capture.record.recurrent import RECURRENT_LAYERS
from opweave.ir.program import Place

Substitutes = Mapping[Any, Callable[..., Any]]  # What to call in the place of a node's target.
_NO_SUBSTITUTES: Substitutes = MappingProxyType({})


class Signature(NamedTuple):
    """What Dynamo's guards leave open, and a recording fixes."""

    lengths: tuple[int, ...]  # The values of Dynamo's symbols.
    layouts: tuple[Hashable, ...]
    settings: tuple[Hashable, ...]


class Symbols(NamedTuple):
    """Dynamo's expressions for a graph's inputs."""

    lengths: dict[int, Any]  # By position among the inputs.
    layouts: list[tuple[list[Any], list[Any]]]  # The sizes and strides of each tensor.


class TracedGraph:
    """Must be made while Dynamo compiles, since it reads what Dynamo then discards."""

    def __init__(self, module: GraphModule, device: torch.device = CPU) -> None:
        self.module, self.device = module, device
        self.stored_as: str | None = None  # The name of its frame in the cache.
        self.is_loaded, self.why_not_stored = False, ""
        self.copied_blocks = 0  # Calls of modules that Dynamo did not have to interpret.
        self.shares_python_with_hooks = False  # See `faithful/hooked_weights.py`.
        placeholders = module.graph.find_nodes(op="placeholder")
        examples: list[Any] = [node.meta.get("example_value") for node in placeholders]
        self.tensor_positions = [i for i, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        aliases = _other_sources()
        self.names = [_input_name(placeholders[i], aliases) for i in self.tensor_positions]
        self._lengths = [i for i, example in enumerate(examples) if isinstance(example, torch.SymInt)]
        self._other_inputs = sorted(set(range(len(examples))) - {*self.tensor_positions, *self._lengths})
        self._varying_shapes = [i for i in self.tensor_positions if _has_symbolic_shape(examples[i])]
        self._is_static = not (self._lengths or self._other_inputs or self._varying_shapes)
        self.touches_gradients = effects.touches_gradients(module)
        differentiates = self.touches_gradients or module.graph.find_nodes(
            op="call_function", target=torch.autograd.grad
        )
        floats = [i for i in self.tensor_positions if examples[i].is_floating_point() or examples[i].is_complex()]
        self.leaves = [i for i in floats if examples[i].is_leaf] if differentiates else []
        cleared = _cleared_first(module)
        self._carriers = [i for i in self.leaves if placeholders[i] not in cleared] if self.touches_gradients else []
        self._is_static &= not self.leaves
        self._takes_only_tensors = len(self.tensor_positions) == len(examples)
        self.mutated = _written_among([examples[i] for i in self.tensor_positions], module)
        self.written_through_data = inputs_written_through_data(module)
        self.has_custom_operators = any(is_custom_operator(node.target) for node in self._nodes())
        made = (node.meta.get("example_value") for node in self._nodes())
        self.dtypes = {example.dtype for example in made if isinstance(example, torch.Tensor)}
        restore_eager_behaviour(module)
        for part in graphs_in(module):  # A lazy one would print an error of its first call, and drop the traceback.
            _LazyGraphModule.force_recompile(part)
        self.places = _places_in(module)
        self.size = sum(node.op.startswith("call") for node in module.graph.nodes)
        self.reads_data = next((self._at(node, "it reads a tensor's value") for node in self._data_dependent()), None)
        self.symbols = _symbols_of(examples, self._lengths)
        self.returns_aliases = _returns_aliases(module, examples)
        values = [*examples, *(getattr(node, "meta", {}).get("example_value") for node in self.output_nodes)]
        self.is_differentiable = any(getattr(value, "requires_grad", False) for value in values[len(examples) :])
        self.uninitialised_outputs = [at for at, node in enumerate(self.output_nodes) if _is_made_empty(node)]
        self._stepped = [node.args[0] for node in module.graph.find_nodes(op="call_function", target=effects.step)]
        self.update_count = len(self._stepped)
        self._repeats = _repeats_among(values, len(examples))
        self._changes_modes = any(name_of(node) in SET_MODES for node in self._nodes())
        made_leaf = "it returns a tensor on which it has called requires_grad_()"
        self.made_leaf = next((self._at(node, made_leaf) for node in self._returned_leaves()), None)
        self.problem = self.reads_data or next(self._problems(), None)

    def with_forward_only(self, module: GraphModule) -> "TracedGraph":
        """For the forward pass of a `BackwardCut`, which has the same inputs."""
        part = copy.copy(self)
        part.module, part.places, part._repeats, part._carriers = module, _places_in(module), {}, []
        if not module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
            part.leaves = []
        part.problem = part.problem or self.made_leaf  # Only the inputs' gradients are delivered.
        flagged = module.graph.find_nodes(op="call_function", target=effects.require_gradient)
        if changed := next((node for node in flagged if self._is_input(node.args[0])), None):
            part.problem = part.problem or self._at(changed, "it changes requires_grad of an input")
        return part

    def signature(self, args: Sequence[Any]) -> Signature:
        if self._is_static:
            return Signature((), (), kernel_settings())
        return Signature(
            tuple([args[i] for i in self._lengths]),
            tuple([(args[i].shape, args[i].stride()) for i in self._varying_shapes]),
            (*kernel_settings(), *[repr(args[i]) for i in self._other_inputs], self._state_of_leaves(args)),
        )

    def _state_of_leaves(self, args: Sequence[Any]) -> tuple[bool, ...] | None:
        """Which have no gradient yet. None if differentiating would run Python that the graph does not show."""
        if self.has_hooked_leaves(args):
            return None
        return tuple([args[i].grad is None for i in self._carriers])

    def has_hooked_leaves(self, args: Sequence[Any]) -> bool:
        return not are_plain_leaves([args[i] for i in self.leaves])

    def is_cleared_first(self, position: int) -> bool:
        """Of a leaf among the inputs: whether the graph drops its gradient before it could use it."""
        return self.touches_gradients and position not in self._carriers

    @property
    def length_positions(self) -> list[int] | None:
        """Of the inputs that are no tensors; None unless all of those are sizes."""
        return None if self._other_inputs else self._lengths

    def tensors(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return list(args) if self._takes_only_tensors else [args[i] for i in self.tensor_positions]

    def with_tensors(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        replaced = list(args)
        for position, tensor in zip(self.tensor_positions, tensors, strict=True):
            replaced[position] = tensor
        return replaced

    @property
    def has_repeats(self) -> bool:
        return bool(self._repeats)

    def with_identities(self, outputs: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        """An output that is an input or an earlier output, as after `contiguous()`, must be that very object."""
        if not self._repeats:
            return outputs
        values = [*args, *outputs]
        return [values[self._repeats.get(position, position)] for position in range(len(args), len(values))]

    def input_problem(self, args: Sequence[Any]) -> str | None:
        for name, position in zip(self.names, self.tensor_positions, strict=True):
            if args[position].device != self.device or not is_ordinary(args[position], self.device):
                where = "the CPU" if self.device == CPU else self.device
                return f"{name or 'an input'} is not a plain dense tensor on {where}"
        if self._state_of_leaves(args) is None:
            return "it takes gradients of a tensor that has hooks or a history"
        return None

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        try:
            with self._keeping_modes():
                return self.module.forward(*args)  # type: ignore[no-any-return]
        except Exception as error:
            self._name_place(error)
            raise

    def _keeping_modes(self) -> AbstractContextManager[None]:
        """In a graph, `with torch.no_grad()` is two calls, and an error between them skips the second."""
        return modes_restored(only_on_error=True) if self._changes_modes else nullcontext()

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

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [effects.optimizers[key] for key in self._stepped if key in effects.optimizers]

    @property
    def fixed_number(self) -> str | None:
        """Why each value of some float needs a program of its own."""
        inputs = self.module.graph.find_nodes(op="placeholder")
        users = [user for i in self._other_inputs for user in inputs[i].users]
        return (
            self._at(users[0], "an operator needs a constant where it is given a number that changes")
            if users
            else None
        )

    @property
    def span(self) -> str:
        """Where it starts in the user's code, as the end of a name."""
        return next(
            (f", from {place.source}" for node, place in self.places.items() if place.source and name_of(node)), ""
        )

    def run_stepwise(
        self,
        args: Sequence[Any],
        before: Callable[[Place, dict[Node, Any]], None],
        substitutes: Substitutes = _NO_SUBSTITUTES,
    ) -> Sequence[Any]:
        """`before` gets the place of each node, and the values so far, which it may replace."""
        places = self.places

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                before(places[node], self.env)
                target = substitutes.get(node.target, node.target)
                return getattr(self, node.op)(target, *self.fetch_args_kwargs_from_env(node))

        interpreter = Interpreter(self.module)
        interpreter.extra_traceback = False
        with self._keeping_modes():
            outputs: Sequence[Any] = interpreter.run(*args)
        interpreter.env.clear()
        return outputs

    def run_recorded(
        self, recorder: Recorder, args: Sequence[Any], substitutes: Substitutes = _NO_SUBSTITUTES
    ) -> Sequence[Any]:
        modes, substitutes = ambient_modes(), {**RECURRENT_LAYERS, **substitutes}
        with recorder:
            outputs = self.run_stepwise(args, lambda place, _: recorder.move_to(place), substitutes)
        if ambient_modes() != modes:
            recorder.refuse("it leaves gradient mode or autocast changed")
        return outputs

    def _nodes(self) -> Iterator[Node]:
        return (node for module in graphs_in(self.module) for node in module.graph.nodes)

    def _data_dependent(self) -> Iterator[Node]:
        nodes = self._nodes()
        return (node for node in nodes if name_of(node) == "item" or creates_a_size(node) or squeezes_by_data(node))

    def _problems(self) -> Iterator[str]:
        for node in self._nodes():
            example = node.meta.get("example_value")
            if obstacle := obstacle_in(node):
                yield self._at(node, obstacle)
            elif node.op == "placeholder" and node.graph is self.module.graph and _joins_autograd_by_write(example):
                yield self._at(next(iter(node.users), node), "it writes in place to an input that needs a gradient")
            elif (
                node.target is effects.require_gradient and not self.touches_gradients and self._is_input(node.args[0])
            ):
                yield self._at(node, "it changes requires_grad of an input")

    def _returned_leaves(self) -> Iterator[Node]:
        """Those that the graph makes. A region's outputs come from autograd's node for it, so they are no leaves."""
        outputs = [getattr(node, "meta", {}).get("example_value") for node in self.output_nodes]
        for node in self.module.graph.nodes:
            sets_flag = node.target is effects.require_gradient or name_of(node) == "requires_grad_"
            if sets_flag or node.kwargs.get("requires_grad") or name_of(node) == "tracable_create_parameter":
                leaf = node.args[0] if sets_flag else node
                example = leaf.meta.get("example_value")
                if any(output is example for output in outputs) and example.requires_grad and not self._is_input(leaf):
                    yield node

    def _is_input(self, node: Any) -> bool:
        inputs = self.module.graph.find_nodes(op="placeholder")
        return any(node.meta.get("example_value") is given.meta.get("example_value") for given in inputs)

    @staticmethod
    def _at(node: Node, problem: str) -> str:
        place = str(place_of_node(node))
        return f"{problem}, at {place}" if place else problem


def _is_made_empty(node: Any) -> bool:
    return isinstance(node, Node) and "empty" in name_of(node).split("_")


def _places_in(module: GraphModule) -> dict[Node, Place]:
    return {node: place_of_node(node)._replace(node=number) for number, node in enumerate(module.graph.nodes)}


def _cleared_first(module: GraphModule) -> set[Node]:
    cleared: set[Node] = set()
    for node in module.graph.nodes:
        if node.target is effects.zero_gradients and node.args[1]:
            cleared.update(node.all_input_nodes)
        elif node.target in effects.ON_GRADIENTS:
            break
    return cleared


def _other_sources() -> dict[Any, str]:
    """For a source of Dynamo's: another way to the same object, which does not lead through an optimizer."""
    aliases: dict[Any, str] = {}
    for guard in TracingContext.get().guards_context.dynamo_guards:
        first = getattr(guard.create_fn, "keywords", {}).get("source_b")
        if first is not None and "param_groups" not in guard.name:
            aliases.setdefault(first, guard.name)
    return aliases


def _input_name(node: Node, aliases: Mapping[Any, str]) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", "")
    name = name() if callable(name) else name
    if "param_groups" not in name:
        return dotted_name(name)
    if source in aliases:  # Dynamo has met it in its optimizer first.
        return dotted_name(aliases[source])
    return f"parameter{dotted_name(name).rpartition('.')[2]}"


def _written_among(inputs: list[Any], module: GraphModule) -> list[int]:
    """By position. After a write through `.data`, only that alias has a new version."""

    def storage_of(tensor: Any) -> int | None:
        return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None

    targets = []
    for node in module.graph.nodes:
        if name_of(node).startswith("_foreach_") and name_of(node).endswith("_"):  # On fake tensors it bumps nothing.
            targets += [item.meta["example_value"] for item in node.args[0]]
        elif getattr(node.meta.get("example_value"), "_version", 0):
            targets.append(node.meta["example_value"])
    written = set(map(storage_of, targets)) - {None}
    return [position for position, tensor in enumerate(inputs) if tensor._version or storage_of(tensor) in written]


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


def _symbols_of(inputs: list[Any], lengths: list[int]) -> Symbols | None:
    """None unless the inputs at `lengths` determine the sizes and strides of all the others."""
    tensors = [example for example in inputs if isinstance(example, torch.Tensor)]
    if not lengths or any(tensor.layout is not torch.strided for tensor in tensors):
        return None

    def expressions(numbers: Iterable[Any]) -> list[Any]:
        return [number if type(number) is int else number.node.expr for number in numbers]

    layouts = [(expressions(tensor.shape), expressions(tensor.stride())) for tensor in tensors]
    symbols = Symbols(dict(zip(lengths, expressions(inputs[i] for i in lengths), strict=True)), layouts)
    used = [number for sizes, strides in layouts for number in (*sizes, *strides)] + list(symbols.lengths.values())
    known = set(symbols.lengths.values())
    return symbols if all(type(number) is int or number.free_symbols <= known for number in used) else None


def _joins_autograd_by_write(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.grad_fn is not None and example._version > 0


def _returns_aliases(module: GraphModule, inputs: list[Any]) -> bool:
    """Autograd would not know that such outputs share memory, should someone write to one later."""

    def storages(examples: Iterable[Any]) -> list[int]:
        dense = [item for item in examples if isinstance(item, torch.Tensor) and item.layout is torch.strided]
        return [item.untyped_storage()._cdata for item in dense if item.requires_grad]

    outputs = storages(node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    return len(set(outputs) - set(storages(inputs))) < len(outputs)
