"""Changes to Python's objects that Dynamo would drop, or would not notice between calls."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch._dynamo import guards, symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GetItemSource, WeakRefCallSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    TensorVariable,
    UnspecializedNNModuleVariable,
    UserDefinedClassVariable,
    UserFunctionVariable,
    builder,
)
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from opweave.capture.dynamo.attribute_guards import guard_presence
from opweave.capture.dynamo.faithful import function_names
from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, function_behind
from opweave.capture.dynamo.faithful.logs import LogVariable
from opweave.capture.dynamo.faithful.numbers.expectations import expect
from opweave.capture.dynamo.faithful.numbers.terms import Given
from opweave.capture.dynamo.stored.guard_facts import Scope
from opweave.capture.private_api import READ_ATTRIBUTE

_TABLES_OF_A_MODULE = ("._modules", "._parameters", "._buffers", "_hooks", "_with_kwargs", ".__dict__")
_GUARDED_OTHERWISE = (torch.Tensor, CellType, FunctionType, ModuleType)


def guard_absent_from_instance(variable: Any, name: str) -> None:
    if variable.source is not None:
        install_guard(variable.source.make_guard(partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)))


def _read_from_module(original: Any, module: Any, tx: Any, name: str) -> Any:
    """An entry in the instance's dictionary would hide a submodule, parameter or buffer of that name."""
    own = vars(module.value)
    is_registered = any(name in own.get(table, ()) for table in ("_modules", "_parameters", "_buffers"))
    if is_registered and name not in own and can_be_guarded(module.source):
        guard_absent_from_instance(module, name)
    return original(module, tx, name)


def _source_of_function(original: Any, function: Any) -> Any:
    """Without a source, as for a method of an object made in the trace, Dynamo copies its closure and defaults."""
    source, real = original(function), function.fn
    if source is not None or str(real.__module__).partition(".")[0] in ("torch", "opweave"):
        return source
    defaults = [*(real.__defaults__ or ()), *(real.__kwdefaults__ or {}).values()]
    if set(real.__code__.co_freevars) <= {"__class__"} and not any(isinstance(d, list | dict | set) for d in defaults):
        return None
    home = InstructionTranslator.current_tx().import_source(function_names.__name__)
    return WeakRefCallSource(AttrSource(AttrSource(home, "functions"), function_names.name_for(real)))


def _bind_arguments(original: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo guards a closure's contents only where it first meets them. Another layer may get another closure."""
    source, real, effects = function.get_source(), function.fn, tx.output.side_effects
    if can_be_guarded(source) and str(real.__module__).partition(".")[0] not in ("torch", "opweave"):
        for position, (name, cell) in enumerate(zip(real.__code__.co_freevars, real.__closure__ or (), strict=True)):
            first = getattr(effects[cell].pre_existing_contents, "source", None) if cell in effects else None
            if name != "__class__" and can_be_guarded(first):
                contents = AttrSource(GetItemSource(AttrSource(source, "__closure__"), position), "cell_contents")
                if contents.name != first.name:  # type: ignore[union-attr]
                    install_guard(contents.make_guard(partial(GuardBuilder.DUPLICATE_INPUT, source_b=first)))
    return original(function, tx, *args, **kwargs)


def _wrap_object(original: Any, wrapper: Any, value: Any) -> Any:
    """Dynamo would not notice that `torch.Tensor.sin` in an attribute has become `torch.Tensor.cos`."""
    if type(value) in (MethodDescriptorType, WrapperDescriptorType) and can_be_guarded(wrapper.source):
        wrapper.install_guards(GuardBuilder.ID_MATCH)
    return original(wrapper, value)


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Dynamo takes it for granted that a function never gains an attribute, such as a counter."""
    called = function_behind(function)
    if (called is getattr or called is hasattr) and len(args) > 1 and args[1].is_python_constant():
        owner = args[0].realize()
        if type(owner) is UserFunctionVariable and owner.source and can_be_guarded(owner.source):
            guard_presence(owner.source, args[1].as_python_constant())
    original(tx, function, args, kwargs)


def _store_attribute(original: Any, effects: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(owner, UserDefinedClassVariable):
        raise DepartureError("it sets an attribute of a class")  # Dynamo's instances would go on seeing the old one.
    return original(effects, owner, *args, **kwargs)


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name in ("__delattr__", "__setattr__"):
        raise DepartureError("it deletes or sets an attribute of a tensor")
    return original(tensor, tx, name, args, kwargs)


def _guard_for_two_names(original: Any, first: Any, second: Any) -> Any:
    """Dynamo does not guard that two names are one object, if one of them is global and the other is not."""
    guard = original(first, second)
    if guard is None and first != second and can_be_guarded(first) and can_be_guarded(second):
        return partial(GuardBuilder.DUPLICATE_INPUT, source_b=second)
    return guard


def can_be_guarded(source: Any) -> bool:
    return source is not None and source.guard_source.name.startswith(("LOCAL", "GLOBAL"))


def is_users_source(source: Any) -> bool:
    return can_be_guarded(source) and not source.name.endswith(_TABLES_OF_A_MODULE)


def _write_changes_back(original: Any, effects: Any, *args: Any, **kwargs: Any) -> Any:
    """Nor does it guard that two objects stay two. That matters once the function changes one of them."""
    by_type = defaultdict(list)
    for item in effects.keepalive:
        variable = effects.id_to_variable.get(id(item))
        if variable is not None and _is_users_object(item, variable):
            by_type[type(item)].append(variable)
    for variables in by_type.values():
        if len(variables) > 1 and any(type(item) is LogVariable or effects.is_modified(item) for item in variables):
            guard_distinct(InstructionTranslator.current_tx(), variables)
    return original(effects, *args, **kwargs)


def guard_distinct(tx: Any, variables: Iterable[Any]) -> None:
    """Those that are one object now have a guard of Dynamo's."""
    scope = Scope(tx.output.local_scope, tx.output.global_scope)
    sources = {id(scope.value_at(variable.source)): variable.source for variable in variables}
    expect(tx, _are_distinct, tuple(map(Given, sources.values())), True)


def _is_users_object(item: Any, variable: Any) -> bool:
    is_older_than_the_call = isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
    if not is_older_than_the_call or type(item) is object or isinstance(item, _GUARDED_OTHERWISE):
        return False
    return is_users_source(variable.source)


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def _is_never(*_: Any) -> bool:
    return False


OVERRIDES: tuple[Override, ...] = (
    (UnspecializedNNModuleVariable, READ_ATTRIBUTE, _read_from_module),
    (UserFunctionVariable, "get_source", _source_of_function),
    (UserFunctionVariable, "bind_args", _bind_arguments),
    (builder.VariableBuilder, "_wrap", _wrap_object),
    (InstructionTranslatorBase, "call_function", _call),
    (TensorVariable, "call_method", _call_tensor_method),
    (builder, "make_dupe_guard", _guard_for_two_names),
    (guards, "is_from_optimizer_source", _is_never),  # Or nothing guards that an optimizer has the model's parameters.
    (symbolic_convert, "is_stdlib", _is_never),  # Or nothing guards the standard library's globals.
    (SideEffects, "store_attr", _store_attribute),
    (SideEffects, "codegen_update_mutated", _write_changes_back),
)
