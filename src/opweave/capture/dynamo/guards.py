"""Closes the gaps in Dynamo's guards. Call these from a backend, which runs before the guards are built."""

import inspect
from types import CodeType, FunctionType
from typing import NoReturn

import torch._dynamo
from torch._dynamo.exc import SkipFrame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.misc import RandomVariable
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule
from torch.optim import Optimizer

from opweave.capture.dynamo.obstacles import tensor_method_of
from opweave.capture.dynamo.substitutes import graphs_in
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.record.recorder import CPU


def guarded_graph(module: GraphModule, device: torch.device = CPU) -> TracedGraph:
    """Every front end takes Dynamo's graph through this. Raises `UncapturableError` if no guard could keep it right."""
    if _freezes_python_generator():
        raise UncapturableError("it advances a generator of Python's random module, whose state Dynamo would freeze")
    _tighten_guards(module)
    return TracedGraph(module, device)


def _tighten_guards(module: GraphModule) -> None:
    """Otherwise a hook that is added later goes unnoticed, and so does a method that is replaced on its class."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        is_on_hooks = guard.inner_create_fn() is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        if is_on_hooks and guard.name.endswith("_with_kwargs"):  # It only describes the hooks in another table.
            guards.inner.discard(guard)
        elif is_on_hooks:
            guards.add(Guard(guard.originating_source, GuardBuilder.SEQUENCE_LENGTH))
    home = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for moment in ("forward", "forward_pre", "backward", "backward_pre"):
        guards.add(AttrSource(home, f"_global_{moment}_hooks").make_guard(GuardBuilder.SEQUENCE_LENGTH))
    output = InstructionTranslator.current_tx().output
    for kind, names in _methods_used(module).items():
        owner = GlobalSource(output.install_global_by_id("__opweave_class", kind))
        for name in names:
            method, source = inspect.getattr_static(kind, name), AttrSource(owner, name)
            if isinstance(method, classmethod):
                source = AttrSource(source, "__func__")
            guards.add(source.make_guard(GuardBuilder.ID_MATCH))
            if _code_of(method):
                guards.add(AttrSource(source, "__code__").make_guard(GuardBuilder.ID_MATCH))


def _methods_used(module: GraphModule) -> dict[type, set[str]]:
    """By the class of the object that they were called on, which may come to override what it inherits."""
    traced = set(TracingContext.get().traced_code)
    effects = InstructionTranslator.current_tx().output.side_effects
    variables = effects.id_to_variable.values()
    kinds = {variable.value_type for variable in variables if isinstance(variable, UserDefinedObjectVariable)}
    made_and_dropped = {type(item) for item in effects.keepalive if id(item) not in effects.id_to_variable}
    used: dict[type, set[str]] = {}
    for kind in kinds | made_and_dropped:
        members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
        used[kind] = {name for name, member in members.items() if _code_of(member) in traced}
        if issubclass(kind, torch.nn.Module):
            used[kind] |= {"__call__", "_call_impl"}  # Dynamo goes straight to `forward`.
        if issubclass(kind, Optimizer):
            used[kind].add("zero_grad")  # It is a node of the graph, and is not traced.
    nodes = (node for part in graphs_in(module) for node in part.graph.nodes)
    used[torch.Tensor] = set(filter(None, map(tensor_method_of, nodes)))
    return {kind: names for kind, names in used.items() if names}


def _code_of(member: object) -> CodeType | None:
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member  # type: ignore[attr-defined]
    return function.__code__ if type(function) is FunctionType else None


def _freezes_python_generator() -> bool:
    """Such a graph would repeat, on every call, the draws that were made while it was traced."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return any(
        isinstance(variable, RandomVariable) and variable.source is not None and effects.is_modified(variable)
        for variable in effects.id_to_variable.values()
    )


def skip_function(reason: str) -> NoReturn:
    """Have Dynamo run the function it is compiling as plain Python, and look at the functions it calls instead."""
    raise SkipFrame(reason)
