"""Closes the gaps in Dynamo's guards. Call these from a backend, which runs before the guards are built."""

import torch._dynamo
from torch._dynamo.exc import SkipFrame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import RandomVariable
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule

from opweave.capture.dynamo import UncapturableError, loss_position
from opweave.capture.recorder import CPU
from opweave.capture.traced import TracedGraph

FROZEN_PYTHON_GENERATOR = "it advances a generator of Python's random module, whose state Dynamo would freeze"


def tighten_guards() -> None:
    """Otherwise a hook added later goes unnoticed, and before torch 2.13 so does freezing a parameter."""
    if torch.__version__ < "2.13":
        torch._dynamo.config.use_recursive_dict_tags_for_guards = False
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        if guard.inner_create_fn() is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            guards.add(Guard(guard.originating_source, GuardBuilder.SEQUENCE_LENGTH))
    home = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        guards.add(AttrSource(home, f"_global_{kind}_hooks").make_guard(GuardBuilder.SEQUENCE_LENGTH))


def traced_whole(module: GraphModule, device: torch.device = CPU) -> tuple[TracedGraph, int | None]:
    """A whole step's graph, with its guards tightened; and which output is the loss, if a tensor is there."""
    if freezes_python_generator():
        raise UncapturableError(FROZEN_PYTHON_GENERATOR)
    tighten_guards()
    traced = TracedGraph(module, device)
    if traced.reads_data:
        raise UncapturableError(traced.reads_data)
    return traced, loss_position(module)


def freezes_python_generator() -> bool:
    """Such a graph would repeat, on every call, the draws that were made while it was traced."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return any(
        isinstance(variable, RandomVariable) and variable.source is not None and effects.is_modified(variable)
        for variable in effects.id_to_variable.values()
    )


def skip_function(reason: str) -> None:
    """Have Dynamo run the function it is compiling as plain Python, and look at the functions it calls instead."""
    raise SkipFrame(reason)
