"""Spares a trace the work that changes nothing in its graph or its guards."""

from typing import Any

import torch
from torch._dynamo import convert_frame, guards, output_graph, symbolic_convert
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes

from opweave.capture import fake_results
from opweave.capture.dynamo.faithful.departure import Override
from opweave.machine.collector import collector_paused


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    with collector_paused():
        return original(*args, **kwargs)


def _describe_guard(original: Any, code: str, guard: Any) -> Any:
    """Without a line of the user's, Dynamo would format its own stack for each guard."""
    return original(code, guard if guard is not None and guard.user_stack else None)


def _time_guards(*_: Any) -> float:
    """Dynamo would flush the processor's caches to time each graph's guards, only for its log."""
    return 0.0


def _name_function(*_: Any) -> None:
    """Dynamo would tokenize each source file that it enters, only for its log."""


def _refuse_functorch(original: Any, tx: Any) -> None:
    """Dynamo would first import all of its backends, and with them AOTAutograd and networkx."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        original(tx)


def _files_to_pass_over(_: Any) -> Any:
    """Dynamo would import parts of Inductor and of the exporter, only to leave their names out of its log."""
    return guards.uninteresting_files()


def _name_side_effects(original: Any, output: Any, **options: Any) -> Any:
    """Without options, Dynamo asks only to keep the answer for the exporter, which it would import."""
    return original(output, **options) if options else []


OVERRIDES: tuple[Override, ...] = (
    (FakeTensorMode, "dispatch", fake_results.dispatch),
    (convert_frame, "_compile", _compile),
    (guards, "get_verbose_code_part", _describe_guard),
    (guards, "profile_guard_manager", _time_guards),
    (symbolic_convert, "get_funcname", _name_function),
)
_SPARING_IMPORTS: tuple[Override, ...] = (
    (symbolic_convert.InstructionTranslator, "_throw_if_in_functorch", _refuse_functorch),
    (output_graph, "uninteresting_files", _files_to_pass_over),
    (symbolic_shapes, "uninteresting_files", _files_to_pass_over),
    (output_graph.OutputGraph, "get_replayed_side_effect_source_refs", _name_side_effects),
)
OVERRIDES += tuple(override for override in _SPARING_IMPORTS if hasattr(*override[:2]))  # Not every release has each.
