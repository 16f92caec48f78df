"""Rewrites the calls that take a changing Python number to take it as a tensor without dimensions.

The tensor has the type that PyTorch would have converted the number to, so that it changes no result's type. Only
float32, float64 and int64 are done: for narrower types, kernels keep a number more precisely than a tensor could.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from opweave.capture.dynamo.substitutes import name_of

NewInput = Callable[[Any, torch.dtype], Node]
_FLOATS = (torch.float32, torch.float64)
_EXACT_ON_INTEGERS = frozenset({"add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# By name: the positions and keywords at which a tensor means what a number does.
_EITHER_SIDE = (0, 1, "other")
# From torch 2.14 on, a limit that is a tensor gives another gradient at a tie than one that is a number.
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max") if torch.__version__ < "2.14" else ()
_PLACES: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "truediv", "true_divide", *_COMPARISONS), _EITHER_SIDE),
    "pow": (0, 1, "exponent"),
    **dict.fromkeys(_CLAMPS, (1, 2, "min", "max")),
    "lerp": (2, "weight"),
    "where": (1, 2, "other"),
    "masked_fill": (2, "value"),
    "fill": (1, "value"),
    "gumbel_softmax": (1, "tau"),
}
_SCALES = {"add": ("alpha", 1), "sub": ("alpha", 1), "addcmul": ("value", 1), "addcdiv": ("value", 1)}
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "as_tensor": 0, "scalar_tensor": 0}
_NOT_IN_PLACE = {operator.iadd: operator.add, operator.isub: operator.sub, operator.imul: operator.mul}
_NOT_IN_PLACE |= {operator.itruediv: operator.truediv, operator.ipow: operator.pow}


def use_tensors_for_numbers(graph: Graph, varying: Collection[Node], new_input: NewInput) -> None:
    """`new_input` makes an input that holds a number, which is one of the `varying` nodes or a constant."""
    inputs: dict[tuple[str, torch.dtype], Node] = {}

    def input_for(number: Any, dtype: torch.dtype) -> Node:
        if (repr(number), dtype) not in inputs:
            inputs[repr(number), dtype] = new_input(number, dtype)
        return inputs[repr(number), dtype]

    for node in list(graph.nodes):
        if node.op.startswith("call") and node not in varying and any(item in varying for item in node.all_input_nodes):
            _Call(node, varying, input_for).rewrite()


class _Call:
    def __init__(self, node: Node, varying: Collection[Node], input_for: NewInput) -> None:
        self._node, self._varying, self._input_for = node, varying, input_for
        self._name = name_of(node).strip("_")
        if node.target in _NOT_IN_PLACE:
            self._name = self._name.removeprefix("i")
        self._arguments: dict[int | str, Any] = dict([*enumerate(node.args), *node.kwargs.items()])

    def rewrite(self) -> None:
        if self._name in ("foreach_mul", "foreach_lerp"):
            self._rewrite_foreach()
        elif (dtype := self._dtype()) is None:
            return
        elif self._name in _FILLS:
            self._rewrite_fill(dtype)
        else:
            self._rewrite_scale(dtype)
            self._rewrite_operands(dtype)

    def _dtype(self) -> torch.dtype | None:
        """The one that the operator computes in."""
        result = self._node.meta.get("example_value")
        if not isinstance(result, torch.Tensor):
            return None
        examples = [item.meta.get("example_value") for item in self._node.all_input_nodes]
        dtype = result.dtype
        if self._name in _COMPARISONS:
            dtype = next(example.dtype for example in examples if isinstance(example, torch.Tensor))
        has_float = any(isinstance(example, torch.SymFloat) for example in examples)
        is_exact = dtype is torch.int64 and not has_float and self._name in (*_EXACT_ON_INTEGERS, *_FILLS)
        return dtype if dtype in _FLOATS or is_exact else None

    def _is_varying(self, item: Any) -> bool:
        return isinstance(item, Node) and item in self._varying

    def _set(self, place: int | str, value: Any) -> None:
        if isinstance(place, int):
            self._node.update_arg(place, value)
        else:
            self._node.update_kwarg(place, value)

    def _before(self, function: Callable[..., Any], *args: Any) -> Node:
        with self._node.graph.inserting_before(self._node):
            node = self._node.graph.call_function(function, args)
        node.meta = {**self._node.meta, "example_value": None}
        return node

    def _rewrite_operands(self, dtype: torch.dtype) -> None:
        places = [place for place in _PLACES.get(self._name, ()) if place in self._arguments]
        if not any(self._is_varying(self._arguments[place]) for place in places):
            return
        for place in places:  # Constants too: `clamp` takes two numbers or two tensors.
            item = self._arguments[place]
            if self._is_varying(item) or type(item) in (int, float):
                self._set(place, self._input_for(item, dtype))
        node = self._node
        if self._is_varying(self._arguments.get(0)):
            node.target = _NOT_IN_PLACE.get(node.target, node.target)  # type: ignore[arg-type]
            if node.target is operator.truediv:  # As `Tensor.__rtruediv__` does.
                node.target, node.args = operator.mul, (self._before(torch.reciprocal, node.args[1]), node.args[0])

    def _rewrite_scale(self, dtype: torch.dtype) -> None:
        keyword, position = _SCALES.get(self._name, ("", 0))
        operands = [item for item in self._node.all_input_nodes if item not in self._varying]
        has_one_type = all(getattr(item.meta.get("example_value"), "dtype", None) is dtype for item in operands)
        if self._is_varying(scale := self._arguments.get(keyword)) and position in self._arguments and has_one_type:
            scaled = self._before(operator.mul, self._arguments[position], self._input_for(scale, dtype))
            self._arguments[position] = scaled
            self._set(position, scaled)
            self._set(keyword, 1)

    def _rewrite_fill(self, dtype: torch.dtype) -> None:
        node, place = self._node, "fill_value" if "fill_value" in self._arguments else _FILLS[self._name]
        if not self._is_varying(number := self._arguments.get(place)) or node.kwargs.get("requires_grad"):
            return
        self._set(place, 0)
        self._set("dtype", dtype)
        with node.graph.inserting_after(node):
            filled = node.graph.call_method("copy_", (node, self._input_for(number, dtype)))
        filled.meta = {**node.meta, "example_value": None}

    def _rewrite_foreach(self) -> None:
        lists = [item for item in self._arguments.values() if isinstance(item, list | tuple)]
        places = [place for place, item in self._arguments.items() if self._is_varying(item)]
        dtypes = {item.meta["example_value"].dtype for tensors in lists for item in tensors}
        if len(places) == 1 and 0 in self._arguments and len(dtypes) == 1 and dtypes <= set(_FLOATS):
            numbers = [self._input_for(self._arguments[places[0]], dtypes.pop())] * len(lists[0])
            self._node.args, self._node.kwargs = (*lists, numbers), {}
