"""Stores Dynamo's guards without the objects that they look at, and builds them again on those of a new process.

Each guard is kept as its source, such as `model.layers[0].eps`, its kind, and a description of what it found there.
If every source leads to something with the same description, Dynamo builds the same guards on the live objects. So no
guard is dropped, and a kind that is not listed here keeps the frame from being stored.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import DictGetItemSource, DictSubclassGetItemSource, GetItemSource
from torch._guards import ChainedSource, Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from opweave.capture.descriptions import Describer, UnstorableError
from opweave.capture.dynamo.attribute_guards import subject_of

BY_VALUE = ("BOOL_MATCH", "NONE_MATCH", "EQUALS_MATCH", "CONSTANT_MATCH", "CONSTANT_SUBCLASS_MATCH")
BY_IDENTITY = ("ID_MATCH", "NN_MODULE", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH")
# What they expect is among their arguments, so checking them is enough.
_SELF_CONTAINED = "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS NOT_PRESENT_IN_GENERIC_DICT"
_SELF_CONTAINED += " NOT_NONE_MATCH WEAKREF_ALIVE DUPLICATE_INPUT guard_numbers"
# They have no source. What they look at is a part of a stored frame's key.
_OF_THE_THREAD = "GLOBAL_STATE GRAD_MODE DETERMINISTIC_ALGORITHMS TORCH_FUNCTION_STATE DEFAULT_DEVICE DUAL_LEVEL"
_OF_THE_THREAD += " FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS FSDP_TRAINING_STATE"
_ITEMS = (DictGetItemSource, DictSubclassGetItemSource, GetItemSource)
_FACTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(BY_VALUE, lambda describe, value, **_: describe.contents(value)),
    **dict.fromkeys(BY_IDENTITY, lambda describe, value, **_: describe(value)),
    **dict.fromkeys(_SELF_CONTAINED.split(), lambda *_, **__: None),
    "CLOSURE_MATCH": lambda describe, value: describe(value.__code__ if type(value) is FunctionType else value),
    "TYPE_MATCH": lambda describe, value: describe(type(value)),
    "HASATTR": lambda _, value, attr: hasattr(value, attr),
    "SEQUENCE_LENGTH": lambda describe, value: (describe(type(value)), len(value)),
    "EMPTY_NN_MODULE_HOOKS_DICT": lambda _, value: len(value),
    "DICT_KEYS_MATCH": lambda describe, value: describe((type(value), *dict.keys(value))),
    "MAPPING_KEYS_CHECK": lambda describe, value: describe(tuple(value.keys())),
    "TENSOR_MATCH": lambda describe, value: (
        describe(type(value)),
        repr((value.dtype, value.device, value.dim(), value.requires_grad, torch._C._dispatch_keys(value))),
        [name for name in vars(value) if name.startswith("_dynamo_") and name.endswith("indices")],
    ),
}


class StoredGuard(NamedTuple):
    source: Source
    kind: str
    create: Callable[..., Any]


class Scope:
    """The live objects of a frame, as guards see them."""

    def __init__(self, local_names: dict[str, Any], global_names: dict[str, Any]) -> None:
        self.local_names, self.global_names = local_names, global_names
        self._names, self._helpers = {"L": local_names, "G": global_names}, dynamo_guards._get_closure_vars()
        self.found: dict[Source, Any] = {}  # All that has been looked up, with the steps on the way.

    def value_at(self, source: Source) -> Any:
        if source not in self.found and isinstance(source, ChainedSource):
            self._require_key(source)
        return source.get_value(self._names, self._helpers, self.found)

    def _require_key(self, source: Any) -> None:
        """Looking it up would add a missing key to a `defaultdict`."""
        owner = self.value_at(source.base)
        if isinstance(source, _ITEMS) and issubclass(type(owner), dict):
            key = self.value_at(source.index) if isinstance(source.index, Source) else source.index
            if not dict.__contains__(owner, key):
                raise KeyError(key)


@dataclasses.dataclass
class StoredGuards:
    guards: list[StoredGuard]
    layouts: dict[Source, dict[str, list[int | None]]]  # Each tensor's sizes and strides; None for one that may change.
    ordered_dictionaries: set[Source]
    size_conditions: list[str]

    @classmethod
    def of(cls, guards: Iterable[Guard], output: Any) -> "StoredGuards":
        """Once Dynamo has built them."""
        stored = cls([], {}, set(output.guard_on_key_order), [])
        if output.aotautograd_guards:
            raise UnstorableError("it has guards of AOTAutograd's")
        for guard in guards:
            kind, create = guard.create_fn_name(), guard.create_fn
            if kind == "SHAPE_ENV":
                stored.size_conditions = list(guard.code_list or ())
                continue
            if kind not in _FACTS and kind not in _OF_THE_THREAD.split():
                raise UnstorableError(f"it has a guard of the kind {kind}")
            if kind == "TENSOR_MATCH":
                create = GuardBuilder.TENSOR_MATCH  # Without the tensor that it was given.
                layout = output.input_source_to_sizes_strides[guard.originating_source]
                stored.layouts[guard.originating_source] = {
                    name: dynamo_guards.convert_to_concrete_values(numbers) for name, numbers in layout.items()
                }
            stored.guards.append(StoredGuard(guard.originating_source, kind, create))
        return stored

    @property
    def sources(self) -> list[Source]:
        return [subject_of(kind, source, create)[0] for source, kind, create in self.guards if kind in _FACTS]

    def facts(self, scope: Scope, describe: Describer) -> Iterable[Any]:
        """One for each guard that has a source, in the order in which they are safe to ask for."""
        for source, kind, create in self.guards:
            if kind in _FACTS:
                subject, keywords = subject_of(kind, source, create)
                yield _FACTS[kind](describe, scope.value_at(subject), **(keywords if kind == "HASATTR" else {}))

    def have_their_sizes(self, scope: Scope) -> bool:
        """A quick test, before any guard is built."""
        return all(
            size in (None, found)
            for source, layout in self.layouts.items()
            for size, found in zip(layout["size"], scope.value_at(source).shape, strict=True)
        )

    def build(self, code: CodeType, scope: Scope, builtins_name: str, renamed: Callable[[str], str]) -> Any:
        """Dynamo's guard manager, or None if the guards do not hold."""
        guards = [Guard(source, create) for source, _, create in self.guards]
        if self.size_conditions:
            conditions = list(map(renamed, self.size_conditions))
            guards.append(Guard(self.sources[0], partial(_guard_sizes, conditions)))
        state = OutputGraphGuardsState(
            local_scope=scope.local_names,
            global_scope=scope.global_names,
            torch_function_mode_stack=[],
            guard_on_key_order=self.ordered_dictionaries,
            input_source_to_sizes_strides=self.layouts,  # type: ignore[arg-type]
            dual_level=-1,
            functorch_layers=[],
            current_device=None,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=GuardsSet(set(guards)),  # type: ignore[arg-type]
            _aotautograd_guards=[],
            skip_guards_check=True,
            name_of_builtins_dict_key_in_fglobals=builtins_name,
        )
        manager = CheckFunctionManager(code, OutputGraphCommon(state)).guard_manager
        return manager if manager.check(scope.local_names) else None


def _guard_sizes(conditions: Sequence[str], builder: Any, _: Guard) -> None:
    names = {**SYMPY_INTERP, **dynamo_guards._get_closure_vars()}
    builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, closure_vars=names)
