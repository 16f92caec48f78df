"""Guards that Dynamo leaves out on a dictionary's keys: their order, a missing one, and those of `vars()`."""

from collections import OrderedDict
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, UserDefinedObjectVariable, builder, dicts

from opweave.capture.dynamo.attribute_guards import guard_presence
from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override
from opweave.capture.dynamo.faithful.numbers.expectations import expect
from opweave.capture.dynamo.faithful.numbers.terms import Given
from opweave.capture.dynamo.faithful.objects import can_be_guarded, guard_absent_from_instance, is_users_source


def _wrap_object(original: Any, wrapper: Any, value: Any) -> Any:
    """`move_to_end()` does not change the order that Dynamo's guards look at."""
    variable, source = original(wrapper, value), wrapper.source
    if isinstance(value, OrderedDict) and len(value) > 1 and is_users_source(source):
        expect(wrapper.tx, _order_of, (Given(source),), _order_of(value))
    return variable


def _order_of(table: OrderedDict[Any, Any]) -> list[Any]:
    return [key if isinstance(key, str | int | tuple) else id(key) for key in OrderedDict.keys(table)]


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    known = vars(function.realize())
    names = known.get("name"), known.get("method_name"), getattr(known.get("descriptor"), "__name__", None)
    if "move_to_end" in names:  # Each release has its own kind of variable for a method.
        raise DepartureError("it calls move_to_end()")
    original(tx, function, args, kwargs)


def _guard_keys(original: Any, table: Any) -> None:
    """Dynamo guards their order only in a loop, though copying and unpacking depend on it too."""
    if len(table.items) > 1 and is_users_source(table.source):
        InstructionTranslator.current_tx().output.guard_on_key_order.add(table.source)
    original(table)


def _look_up(original: Any, table: Any, tx: Any, key: Any) -> Any:
    """A `KeyError` that is handled, as in `os.environ.get`, holds only while the key is missing."""
    if key not in table:
        table.install_dict_contains_guard(tx, [key])
        if not key.is_python_constant():
            table.install_dict_keys_match_guard()
    return original(table, tx, key)


def guard_attribute(owner: Any, key: Any) -> None:
    """On whether it is in the owner's `__dict__`."""
    name = key.as_python_constant() if key.is_python_constant() else None
    if _is_guardable_object(owner) and isinstance(name, str):
        if name in vars(owner.value):
            guard_presence(owner.source, name)
        else:
            guard_absent_from_instance(owner, name)


def _guard_attribute(original: Any, table: Any, tx: Any, args: Args) -> None:
    guard_attribute(table.items.item, args[0])
    original(table, tx, args)


def _guard_all_attributes(original: Any, table: Any) -> None:
    if _is_guardable_object(owner := table.items.item):
        expect(InstructionTranslator.current_tx(), _names_in, (Given(owner.source),), _names_in(owner.value))
    original(table)


def _call_method_of_attributes(original: Any, table: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "copy":
        table.install_dict_keys_match_guard()
    return original(table, tx, name, args, kwargs)


def _is_guardable_object(owner: Any) -> bool:
    return isinstance(owner, UserDefinedObjectVariable) and can_be_guarded(owner.source)


def _names_in(owner: Any) -> list[str]:
    return list(vars(owner))


OVERRIDES: tuple[Override, ...] = (
    (InstructionTranslatorBase, "call_function", _call),
    (builder.VariableBuilder, "_wrap", _wrap_object),
    (ConstDictVariable, "install_dict_keys_match_guard", _guard_keys),
    (ConstDictVariable, "getitem_const_raise_exception_if_absent", _look_up),
)
if hasattr(dicts, "DunderDictVariable"):  # From torch 2.12 on.
    OVERRIDES += (
        (dicts.DunderDictVariable, "install_dict_contains_guard", _guard_attribute),
        (dicts.DunderDictVariable, "install_dict_keys_match_guard", _guard_all_attributes),
        (dicts.DunderDictVariable, "call_method", _call_method_of_attributes),
    )
