"""Turns the checks of torch.distributions, which branch on a tensor, into operators of the graph."""

from typing import Any

from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch.distributions import Distribution

from opweave.capture.dynamo.faithful.departure import DepartureError
from opweave.capture.record.conditions import require

_CHECKS_PARAMETERS, _CHECKS_SAMPLES = Distribution.__init__.__code__, Distribution._validate_sample.__code__


def is_validating(tx: Any) -> bool:
    return _checking_frame(tx).f_code in (_CHECKS_PARAMETERS, _CHECKS_SAMPLES)


def _checking_frame(tx: Any) -> Any:
    """Newer releases make the check itself in a helper."""
    return tx.parent if tx.parent and tx.f_code.co_name == "_all_true_or_runtime_assert" else tx


def validate(tx: Any, valid: Any) -> Any:
    """Stands for `torch._is_all_true(valid)`. The message names the distribution, where eager's prints it whole."""
    frame = _checking_frame(tx)
    known = frame.symbolic_locals
    value, distribution = known["value"].realize(), known["self"].python_type().__name__
    if not isinstance(valid.realize(), TensorVariable) or not isinstance(value, TensorVariable):
        raise DepartureError("a distribution checks a value that is not a tensor")
    if frame.f_code is _CHECKS_PARAMETERS:
        subject, constraint = f"parameter {known['param'].as_python_constant()}", _described(known["constraint"])
        demand = f"of distribution {distribution} to satisfy the constraint {constraint}"
    else:
        subject = "value argument"
        demand = f"to be within the support ({_described(known['support'])}) of the distribution {distribution}"
    message = f"Expected {subject} (Tensor of shape {{shape}}) {demand}, but found invalid values:\n{{values}}"
    tx.output.create_proxy("call_function", require, (valid.as_proxy(), value.as_proxy(), "ValueError", message), {})
    return ConstantVariable.create(True)


def _described(constraint: Any) -> str:
    """One that was made during the trace has no attributes to print."""
    try:
        return repr(constraint.realize().value)
    except AttributeError:
        return f"{constraint.python_type().__name__.lstrip('_')}(...)"
