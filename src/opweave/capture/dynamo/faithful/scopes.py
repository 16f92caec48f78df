"""Dynamo looks for a function's globals in the module of their name. After `exec` or `runpy`, that is another one."""

from typing import Any

from torch._dynamo import symbolic_convert

from opweave.capture.dynamo.faithful.departure import DepartureError, Override


def _find_global(original: Any, tx: Any, name: str) -> Any:
    scope = tx.f_globals
    if "__name__" not in scope or _is_its_modules(scope):
        return original(tx, name)
    if tx.current_instruction.opname == "STORE_GLOBAL":
        raise DepartureError("it assigns to a global of code that is in no module")
    module_name = scope.pop("__name__")  # Dynamo then takes the dictionary itself.
    try:
        return original(tx, name)
    finally:
        scope["__name__"] = module_name


def _is_its_modules(scope: dict[str, Any]) -> bool:
    try:
        return vars(symbolic_convert._import_module(scope["__name__"])) is scope
    except (ImportError, ValueError):
        return False


OVERRIDES: tuple[Override, ...] = (
    (symbolic_convert.InliningInstructionTranslator, "get_globals_source_and_value", _find_global),
)
