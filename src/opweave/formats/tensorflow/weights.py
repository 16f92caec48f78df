"""Which nodes hold weights, and which nodes read or update them."""

import re
from dataclasses import dataclass

from opweave.formats.tensorflow.nodes import CONSTANTS, FORWARDERS, TfNode
from opweave.formats.tensorflow.shapes import Shapes
from opweave.formats.tensorflow.tensors import FLOAT_TYPES

OPTIMIZERS = (
    "(?i:Adam|AdamW|Adamax|Nadam|Adagrad|Adadelta|Adafactor|RMSProp|SGD|Ftrl|Lamb|Lion)|Momentum|GradientDescent"
)
APPLY = re.compile("(Resource)?(Sparse)?Apply")

_TAKES_VARIABLE = re.compile("Assign|Resource|Scatter(Nd)?[A-Z]|(Sparse)?Apply|ReadVariableOp|Var|IsVariable|CountUpTo")
_NOT_TRAINED = re.compile(
    rf"(^|/)({OPTIMIZERS}|beta[12]_power|moving_mean|moving_variance|ExponentialMovingAverage|global_step"
    r"|learning_rate|total|count)(_\d+)?(/|$)"
)
_MIN_FROZEN_ELEMENTS = 16  # Smaller constants are settings, such as a rate or an epsilon.


@dataclass(slots=True)
class Weights:
    parameters: set[str]  # Trainable variables, or a frozen graph's constants.
    holder: dict[str, str]  # The variable or frozen constant that a node hands on, unchanged.
    touched: dict[str, list[str]]  # The variables that a node takes by reference or by handle.

    def is_weight(self, name: str) -> bool:
        return name in self.holder


def find_weights(nodes: dict[str, TfNode], shapes: Shapes, trainable: frozenset[str] | None) -> Weights:
    """`trainable` is the file's own list, if it has one."""
    variables = {name for name, node in nodes.items() if node.is_variable}
    floats = {name for name in nodes if shapes.of((name, 0)).dtype in FLOAT_TYPES}
    frozen = set()
    if not variables & floats:
        constants = (name for name in floats if nodes[name].op in CONSTANTS)
        frozen = {name for name in constants if shapes.of((name, 0)).elements >= _MIN_FROZEN_ELEMENTS}

    holder = {name: name for name in variables | frozen}
    reference = {name: name for name in variables}
    touched: dict[str, list[str]] = {}
    slots: set[str] = set()
    for name, node in nodes.items():
        first = node.inputs[0][0] if node.inputs else ""
        if first in holder and (node.op in FORWARDERS or node.op in ("ReadVariableOp", "Cast")):
            holder[name] = holder[first]
        if node.op in FORWARDERS and first in reference:
            # Identity turns a reference into a value, but leaves a handle a handle.
            if node.op.startswith("Ref") or nodes[reference[first]].is_variable_handle:
                reference[name] = reference[first]
        elif _TAKES_VARIABLE.match(node.op):
            sources = node.inputs if APPLY.match(node.op) else node.inputs[:1]
            touched[name] = [reference[source] for source, _ in sources if source in reference]
            slots.update(touched[name][1:])

    if trainable is None:
        parameters = {name for name in variables & floats - slots if not _NOT_TRAINED.search(name)}
    else:
        parameters = variables & trainable
    return Weights(parameters | frozen, holder, touched)
