"""A TrainStep detaches the tensors that `loss_fn` stores. That is right only if its backward pass frees their graphs.

Otherwise a later loss can pass gradients through them, so the step must run eagerly.
"""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import VariableTracker

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful.departure import example_of
from opweave.capture.record.lineage import autograd_nodes


def stores_live_history(module: torch.fx.GraphModule) -> bool:
    """Call this from the backend of a whole step."""
    stored = _stored_tensors(InstructionTranslator.current_tx().output.side_effects)
    if any(tensor.is_leaf for tensor in stored):  # It was made by `requires_grad_()`.
        return True
    if not stored or module.graph.find_nodes(op="get_attr"):  # The histories of a subgraph's results are not real.
        return False
    passes = module.graph.find_nodes(op="call_function", target=effects.backward)
    losses = [loss.meta["example_value"] for node in passes for loss in node.args[0]]
    used_up = set(filter(_saves_tensors, autograd_nodes(losses)))
    return any(used_up.isdisjoint(autograd_nodes([tensor])) for tensor in stored)


def _stored_tensors(side_effects: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(variable: Any) -> None:
        if variable.is_realized() and variable.is_tensor() and variable.source is None:
            found.append(example_of(variable))

    for holder in side_effects.id_to_variable.values():
        if holder.source is not None and side_effects.is_modified(holder):
            VariableTracker.visit(note, [vars(holder).get("items"), side_effects.store_attr_mutations.get(holder)])
    return [tensor for tensor in found if tensor.requires_grad]


def _saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))
