"""What part each node plays in a step: none at all, forward, gradient or update; and in which layer."""

import re

from opweave.core.graph import Phase
from opweave.formats.tensorflow.functions import CALLS
from opweave.formats.tensorflow.nodes import CONSTANTS, FORWARDERS, TfNode, consumers_of, words
from opweave.formats.tensorflow.shape_rules import FILTER_GRADIENTS, MATRIX_PRODUCTS
from opweave.formats.tensorflow.weights import APPLY, OPTIMIZERS, Weights

_GRADIENT_SCOPE = re.compile(r"(?:^|/)(?:gradients|gradient_tape)(?:_\d+)?/")
_GRADIENT_OF = re.compile(r"(.*?)_grad(?:_\d+)?/")
_OPTIMIZER_SCOPE = re.compile(rf"(^|/)({OPTIMIZERS})(_\d+)?/")
_SUMMARY_SCOPE = re.compile(r"(^|/)summaries(_\d+)?/")

_RESTORES = words("Restore RestoreV2 RestoreSlice")
_SETUP = _RESTORES | words("""Save SaveV2 SaveSlices MergeV2Checkpoints ShardedFilename VarIsInitializedOp
    IsVariableInitialized InitializeTable InitializeTableV2 InitializeTableFromTextFileV2 LookupTableImportV2""")
_ASSIGNMENTS = words("Assign AssignVariableOp")
_HANDS_ON_GRADIENT = FORWARDERS | words("Reshape AddN Cast")


def outside_the_step(nodes: dict[str, TfNode], unused_calls: frozenset[str]) -> set[str]:
    """Initialisers, savers and restorers, and whatever serves only them."""
    consumers = consumers_of(nodes, control=True)
    fixed: set[str] = set()  # Computed from constants and random numbers alone.
    restored: set[str] = set()
    idle: set[str] = set()
    for name, node in nodes.items():
        sources = [source for source, _ in node.inputs]
        if node.op in CONSTANTS or (sources and fixed.issuperset(sources)):
            fixed.add(name)
        if node.op in _RESTORES or not restored.isdisjoint(sources):
            restored.add(name)
        is_initialiser = False
        if node.op in _ASSIGNMENTS and len(sources) == 2 and not node.prefix:
            is_given = sources[1] in fixed or nodes[sources[1]].op == "Placeholder"
            is_last = all(other.op == "NoOp" for other in consumers[name])
            is_initialiser = name == f"{sources[0]}/Assign" or (is_given and is_last)
        is_checkpoint_call = node.op in CALLS and "f" in node.attrs and "_traced_" in node.attrs["f"].func.name
        waits_for = [other for other in node.predecessors() if nodes[other].op not in CONSTANTS]
        follows_idle = waits_for and idle.issuperset(waits_for) and node.op in ("NoOp", "Identity")
        is_setup = node.op in _SETUP or name in restored or name in unused_calls
        if is_setup or is_initialiser or is_checkpoint_call or follows_idle:
            idle.add(name)
    for name, node in reversed(nodes.items()):
        if not node.is_variable and consumers[name] and all(other.name in idle for other in consumers[name]):
            idle.add(name)
    return idle


def find_phases(nodes: dict[str, TfNode], idle: set[str], weights: Weights) -> dict[str, Phase]:
    """Nodes outside the step, and summaries, have no phase."""
    phases: dict[str, Phase] = {}
    past_gradient: set[str] = set()
    for name, node in nodes.items():
        if name in idle or node.op.endswith("Summary") or _SUMMARY_SCOPE.search(name):
            continue
        if APPLY.match(node.op):
            phases[name] = "update"
        elif _GRADIENT_SCOPE.search(name):
            phases[name] = "input_grad"
        elif _OPTIMIZER_SCOPE.search(name) or _follows(node, past_gradient):
            phases[name] = "update"
        else:
            phases[name] = "forward"
            continue
        if phases[name] == "input_grad" or not past_gradient.isdisjoint(node.predecessors()):
            past_gradient.add(name)

    consumers = consumers_of(nodes, control=False)
    for name, node in reversed(nodes.items()):
        readers = [other for other in consumers[name] if other.name in phases]
        if phases.get(name) == "update" and name in past_gradient and not APPLY.match(node.op):
            if any(phases[other.name] in ("input_grad", "weight_grad") for other in readers):
                phases[name] = "input_grad"  # A tape sums gradients outside its scope.
        elif phases.get(name) == "input_grad":
            ends_in_update = readers and all(
                phases[other.name] == "update"
                or (phases[other.name] == "weight_grad" and other.op in _HANDS_ON_GRADIENT)
                for other in readers
            )
            if ends_in_update or _is_weight_gradient(node, nodes, weights):
                phases[name] = "weight_grad"
    return phases


def _follows(node: TfNode, gradients: set[str]) -> bool:
    """A loop's forward pass waits for pushes in the gradient scope, so a control edge alone proves little."""
    ends_step = node.op in ("NoOp", "Assign", "AssignAdd", "AssignVariableOp", "AssignAddVariableOp")
    return any(name in gradients for name in (node.predecessors() if ends_step else dict(node.inputs)))


def _is_weight_gradient(node: TfNode, nodes: dict[str, TfNode], weights: Weights) -> bool:
    if node.op not in MATRIX_PRODUCTS:
        return node.op in FILTER_GRADIENTS or node.op == "BiasAddGrad"
    # Of the two gradients of a product with a weight, the weight's is the one that does not read it.
    forward = nodes.get(node.prefix + _forward_name(node))
    if forward is None or not any(weights.is_weight(source) for source, _ in forward.inputs):
        return False
    return not any(weights.is_weight(source) for source, _ in node.inputs)


def _forward_name(node: TfNode) -> str:
    """`train/gradients/dense/MatMul_grad/MatMul_1` gives `dense/MatMul`; a forward node gives its own name."""
    *scopes, name = _GRADIENT_SCOPE.split(node.local_name)
    match = _GRADIENT_OF.match(name) if scopes else None
    return match[1] if match else name


def layer_of(node: TfNode) -> str:
    return _forward_name(node).rpartition("/")[0]
