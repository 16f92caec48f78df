"""Collects, while Dynamo traces a frame, what is needed to store it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables import ConstantVariable, functions
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.descriptions import UnstorableError
from opweave.capture.dynamo.analysis import GraphAnalysis, analyses_of
from opweave.capture.dynamo.faithful.departure import Args, Kwargs, Override
from opweave.capture.dynamo.stored.guard_facts import StoredGuards

_ASKS_FOR_A_SETTING = re.compile(r"^_?(get|is|has|are)_|_(enabled|available|count)$")
Question = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass
class TraceNotes:
    analyses: list[GraphAnalysis] = field(default_factory=list)
    guards: StoredGuards | None = None
    problem: str = ""
    made_up_names: list[str] = field(default_factory=list)  # Of the globals that Dynamo has added for this frame.
    imported_names: list[str] = field(default_factory=list)
    builtins_name: str = ""
    codes: list[CodeType] = field(default_factory=list)
    # Dynamo takes the answers for constants. Torch's are asked for after the trace, during which some of them differ.
    answers: dict[Question, Any] = field(default_factory=dict)
    settings: dict[Question, None] = field(default_factory=dict)

    def overrides(self) -> tuple[Override, ...]:
        return (
            (CheckFunctionManager, "compile_check_fn", self._note_guards),
            (TorchInGraphFunctionVariable, "call_function", self._note_question),
            (functions, "invoke_and_store_as_constant", self._note_marked_call),
        )

    def _note_guards(self, original: Any, manager: Any, builder: Any, guards: Any, *rest: Any) -> Any:
        output = manager.output_graph
        self.analyses, self.codes = analyses_of(output), list(output.tracing_context.traced_code)
        self.made_up_names, self.imported_names = sorted(output.installed_globals), sorted(output.import_sources)
        self.builtins_name = output.name_of_builtins_dict_key_in_fglobals
        try:
            self.guards = StoredGuards.of(guards, output)
        except UnstorableError as error:
            self.problem = str(error)
        return original(manager, builder, guards, *rest)

    def _note_question(self, original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
        result = original(function, tx, args, kwargs)
        is_folded = isinstance(result, ConstantVariable) and all(type(arg) is ConstantVariable for arg in args)
        if is_folded and not kwargs and _ASKS_FOR_A_SETTING.search(getattr(function.value, "__name__", "")):
            values = tuple(arg.as_python_constant() for arg in args)
            self.settings[function.value, values] = None
        return result

    def _note_marked_call(self, original: Any, tx: Any, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Of a function under `assume_constant_result`."""
        result = original(tx, function, name, args, kwargs).realize()
        if kwargs or not all(type(item) is ConstantVariable for item in (result, *args)):
            self.problem = f"the result of {name}() is taken for a constant"
        else:
            self.answers[function, tuple(arg.as_python_constant() for arg in args)] = result.as_python_constant()
        return result
