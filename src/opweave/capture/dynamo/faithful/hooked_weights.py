"""A graph runs hooks on weights in its middle, but reads Python's objects before it and changes them after it.

So a hook would miss what the function has just stored, and the function what a hook has stored. Where that could
happen, the backward pass has to be a graph break.
"""

from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from opweave.capture.dynamo.faithful.restarts import Break, trace_again_with
from opweave.capture.hooks import has_users_hooks

_GUARDS_BEFORE = "opweave_guards_before_backward"  # An attribute of Dynamo's OutputGraph.
_ON_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "TENSOR_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "guard_numbers")
_OF_TORCH = ("param_groups", "._parameters", "._modules", "_hooks", "G['__import_torch", "G['torch']", "G['nn']")


def note_backward(tx: Any) -> None:
    if _GUARDS_BEFORE not in vars(tx.output):
        setattr(tx.output, _GUARDS_BEFORE, set(map(id, tx.output.guards)))


def reads_after_backward() -> bool:
    """For a backend: whether the function looks at a new value of the user's after its first backward pass."""
    output = InstructionTranslator.current_tx().output
    if (earlier := vars(output).get(_GUARDS_BEFORE)) is None:
        return False
    later = [guard for guard in output.guards if id(guard) not in earlier]
    names = [guard.name for guard in later if guard.create_fn_name() in _ON_VALUES]
    return any(not any(part in name for part in _OF_TORCH) for name in names)


def break_if_weights_get_hooks(module: GraphModule, positions: list[int]) -> None:
    """For a backend: now, or by a guard once they do. `positions` are the leaves' among the inputs."""
    inputs = module.graph.find_nodes(op="placeholder")
    leaves = [argument for at in positions if (argument := inputs[at].meta.get("grapharg")) and argument.source]
    if has_users_hooks([leaf.example for leaf in leaves]):
        trace_again_with(Break.AT_GRADIENTS)
    for leaf in leaves:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            kind = GuardBuilder.NONE_MATCH if getattr(leaf.example, name) is None else GuardBuilder.SEQUENCE_LENGTH
            install_guard(AttrSource(leaf.source, name).make_guard(kind))
