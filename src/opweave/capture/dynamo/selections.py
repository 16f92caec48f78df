"""Takes sizes that depend on the data out of a graph, where they follow from its inputs alone.

    edges[:, edges[0] != edges[1]]    becomes    edges[:, positions]

Python finds the positions before each call, and their count is then a length like any other. That holds only for a mask
that is exact and cheap to work out, and that nothing in the graph can change.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.substitutes import name_of
from opweave.capture.dynamo.undo import UndoneError
from opweave.capture.dynamo.writes import storage_of, tensor_of, written_storages
from opweave.ir.program import any_overlaps

_IS_GIVEN = "opweave_size_is_given"  # In a node's `meta`.
_VIEWS = """getitem view view_as reshape flatten squeeze unsqueeze t transpose permute expand expand_as
    contiguous detach unbind split chunk select narrow clone"""
_EXACT = """eq ne lt le gt ge invert and_ or_ xor logical_and logical_or logical_not logical_xor isnan isinf isfinite
    any all bool long int to cat stack add sub mul arange ones zeros triu tril"""
_MAY_GIVE_FLOATS = frozenset(_VIEWS.split())
_MAY_LEAD_TO_A_MASK = _MAY_GIVE_FLOATS | frozenset(_EXACT.split()) | {"size", "sym_size"}


def depends_on_data(value: Any) -> bool:
    return bool(_symbols_in(value))


def goes_beyond(result: Any, operands: list[Any]) -> bool:
    """Whether the result has a size or value that only running its operator tells."""
    own = _symbols_in(result)
    return bool(own) and not own <= _symbols_in(operands)


def creates_a_size(node: Node) -> bool:
    return goes_beyond(_example(node), [*map(_example, node.all_input_nodes)]) and _IS_GIVEN not in node.meta


def squeezes_by_data(node: Node) -> bool:
    """Dynamo takes it for granted that such a size is not 1."""
    if name_of(node).strip("_") != "squeeze" or not depends_on_data(tensor := _example(node.all_input_nodes[0])):
        return False
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    return type(dim) is not int or depends_on_data(tensor.shape[dim])


class Selections:
    def __init__(self, graph: Graph, outer: Graph, copies: dict[Node, Node], new_input: Callable[..., Node]) -> None:
        """`outer` runs before each call, and `copies` are its nodes for the graph's inputs. `new_input` takes one of
        its nodes and an example, and adds an input.
        """
        self._graph, self._outer, self._copies, self._new_input = graph, outer, copies, new_input
        self._outside: dict[Hashable, Node] = {}  # Every layer of a graph network makes the same mask.
        self._positions: dict[Node, list[Node]] = {}  # By the mask in `outer`.
        self._counts: dict[Node, Node] = {}  # In `outer`, by the selection.

    def replace_masks(self) -> bool:
        """Returns whether it has replaced any."""
        nodes = list(self._graph.nodes)
        if not any(map(_may_select, nodes)):
            return False
        self._written = written_storages(self._graph)
        for node in nodes:
            if node.target in (effects.step, effects.assign_data):
                break
            if _may_select(node):
                self._replace_mask(node)
        if not self._positions:
            return False
        for node in self._graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            self._move_assumption(node)
        inputs = {copy: tensor for node, copy in self._copies.items() if (tensor := tensor_of(node)) is not None}
        if written := [copy for copy, tensor in inputs.items() if storage_of(tensor) in self._written]:
            read = dict.fromkeys(node for mask in self._positions for node in _ancestors_of(mask) if node in inputs)
            self._outer.call_function(_require_apart, (list(read), written))
        return True

    def _move_assumption(self, assertion: Any) -> None:
        """Dynamo takes two counts for equal where eager may broadcast. If they differ, the function runs plainly."""
        holds = assertion.args[0]
        if isinstance(holds, Node) and (outside := self._moved_number(holds)) is not None:
            self._outer.call_function(_require, (outside,))
            self._graph.erase_node(assertion)
        elif holds is not True:
            for node in self._graph.nodes:  # So the graph counts as one that reads the data.
                node.meta.pop(_IS_GIVEN, None)

    def _moved_number(self, node: Node) -> Node | None:
        if all(map(self._is_known_early, _ancestors_of(node))):
            return self._moved(node)
        if node.target is torch.ops.aten.sym_size.int:
            (tensor,) = node.all_input_nodes
            is_item = tensor.target is operator.getitem and type(_example(tensor.args[0])) is tuple
            return self._counts.get(tensor.all_input_nodes[0] if is_item else tensor)
        operands = {operand: self._moved_number(operand) for operand in node.all_input_nodes}
        if torch.is_tensor(_example(node)) or node.op != "call_function" or None in operands.values():
            return None
        return self._outer.node_copy(node, operands.__getitem__)

    def _replace_mask(self, node: Any) -> None:
        name, first = name_of(node), node.args[0] if node.args else None
        if node.target in (operator.getitem, operator.setitem):
            items = list(node.args[1]) if type(node.args[1]) is tuple else [node.args[1]]
            masks = [at for at, item in enumerate(items) if _is_mask(item)]
            tensors = [item for item in items if isinstance(item, Node) and torch.is_tensor(_example(item))]
            if len(tensors) != 1 or not masks or not (positions := self._positions_in(items[masks[0]])):
                return
            index = (*items[: masks[0]], *positions, *items[masks[0] + 1 :])
            if node.target is operator.setitem:
                node.target, node.args = _assign, (first, tuple(items), index, node.args[2])
            else:
                node.update_arg(1, index)
        elif name in ("nonzero", "where") and len(node.args) == 1 and set(node.kwargs) <= {"as_tuple"}:
            if not (positions := self._positions_in(first)):
                return
            as_tuple = name == "where" or node.kwargs.get("as_tuple", False)
            node.op, node.target, node.args, node.kwargs = "call_function", _as_nonzero, (positions, as_tuple), {}
        elif name == "masked_select" and len(node.args) == 2 and _have_one_shape(*node.args) and not node.kwargs:
            if not (positions := self._positions_in(node.args[1])):
                return
            node.op, node.target, node.args = "call_function", _masked_select, (*node.args, tuple(positions))
        else:
            return
        node.meta[_IS_GIVEN] = True
        self._counts[node] = self._outer.call_function(len, (self._copies[positions[0]],))

    def _positions_in(self, mask: Any) -> list[Node]:
        """Inputs, one for each of its dimensions. Empty if it cannot be known before the call."""
        if not _is_mask(mask) or not all(map(self._is_known_early, _ancestors_of(mask))):
            return []
        if (outside := self._moved(mask)) not in self._positions:
            example, call = _example(mask), self._outer.call_function
            with example.fake_mode as mode, mode.shape_env.ignore_fresh_unbacked_symbols():
                count = mode.shape_env.create_unbacked_symint()
                torch._check(count >= 0)
                examples = [torch.empty(count, dtype=torch.int64, device="cpu") for _ in example.shape]
            found = call(_positions_of, (outside,))
            parts = [call(operator.getitem, (found, dim)) for dim in range(example.dim())]
            length = self._new_input(call(len, (parts[0],)), count)
            self._positions[outside] = list(map(self._new_input, parts, examples))
            for node in (length, *self._positions[outside]):
                node.meta[_IS_GIVEN] = True
        return self._positions[outside]

    def _is_known_early(self, node: Node) -> bool:
        example = _example(node)
        if depends_on_data(example) or not (node.op == "placeholder" or _is_exact(node)):
            return False
        if not isinstance(example, torch.Tensor):
            return node.op != "placeholder" or node in self._copies
        is_plain = example.layout is torch.strided and example.is_cpu and not example.requires_grad
        return is_plain and storage_of(example) not in self._written

    def _moved(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self._copies[node]
        arguments = map_arg((node.args, node.kwargs), self._moved)
        if (key := (node.op, node.target, repr(arguments))) not in self._outside:
            self._outside[key] = self._outer.create_node(node.op, node.target, *arguments)
        return self._outside[key]


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _symbols_in(value: Any) -> set[Any]:
    if isinstance(value, tuple | list):
        return {symbol for item in value for symbol in _symbols_in(item)}
    may_have_any = isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return set(free_unbacked_symbols(value)) if may_have_any else set()


def _is_mask(item: Any) -> bool:
    example = _example(item) if isinstance(item, Node) else None
    return isinstance(example, torch.Tensor) and example.dtype is torch.bool and example.dim() > 0


def _have_one_shape(tensor: Any, mask: Any) -> bool:
    """As far as Dynamo knows. It takes no changing size for 1."""
    own, others = ([type(size) is int and size == 1 for size in _example(node).shape] for node in (tensor, mask))
    return _is_mask(mask) and own == others


def _may_select(node: Any) -> bool:
    """Assigning a tensor through a mask does in its backward pass. An empty mask gives a known size, but is a mask."""
    if node.target not in (operator.getitem, operator.setitem):
        return creates_a_size(node)
    _, index, *values = node.args
    tensors = [tensor_of(value) for value in values if isinstance(value, Node)]
    gives_one_number = bool(values) and not any(tensor is not None and tensor.dim() for tensor in tensors)
    return any(map(_is_mask, index if type(index) is tuple else [index])) and not gives_one_number


def _ancestors_of(node: Node) -> Iterator[Node]:
    """With itself."""
    waiting, seen = [node], {node}
    while waiting:
        yield (current := waiting.pop())
        waiting += [operand for operand in current.all_input_nodes if operand not in seen]
        seen.update(current.all_input_nodes)


def _is_exact(node: Node) -> bool:
    """Indexing by a tensor is not, since it may reject the batch."""
    name, example = name_of(node).partition(".")[0], _example(node)
    if name == "getitem" and any(torch.is_tensor(_example(operand)) for operand in node.all_input_nodes[1:]):
        return False
    gives_floats = isinstance(example, torch.Tensor) and (example.is_floating_point() or example.is_complex())
    is_torchs = node.op == "call_method" or str(node.target.__module__).partition(".")[0] in ("torch", "_operator")
    known = _MAY_GIVE_FLOATS if gives_floats else _MAY_LEAD_TO_A_MASK
    return name in known and is_torchs and "out" not in node.kwargs


def _positions_of(mask: torch.Tensor) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # The graph may leave that mode, and save them for a backward pass.
        return [part.contiguous() for part in mask.nonzero(as_tuple=True)]


def _as_nonzero(positions: list[torch.Tensor], as_tuple: bool) -> Any:
    """With the layout that `nonzero` gives."""
    rows = torch.stack(positions)
    return rows.unbind(0) if as_tuple else rows.t()


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor, positions: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return tensor[positions] if tensor.shape == mask.shape else tensor.masked_select(mask)


def _assign(target: torch.Tensor, with_mask: tuple[Any, ...], with_positions: tuple[Any, ...], value: Any) -> None:
    """Dynamo has not checked that the mask fits. If it may not, eager's own indexing decides."""
    before = list(takewhile(lambda item: not torch.is_tensor(item), with_mask))
    shape = with_mask[len(before)].shape
    fits = all(type(item) is slice for item in before) and target.shape[len(before) :][: len(shape)] == shape
    target[with_positions if fits else with_mask] = value


def _require_apart(read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
    """Another input may be a view of what a mask is made from."""
    others = [(storage.data_ptr(), storage.nbytes(), False) for storage in map(torch.Tensor.untyped_storage, written)]
    for storage in map(torch.Tensor.untyped_storage, read):
        _require(not any_overlaps([(storage.data_ptr(), storage.nbytes(), True), *others]))


def _require(holds: bool) -> None:
    if not holds:
        raise UndoneError
