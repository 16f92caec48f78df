"""The only differences from eager that pass. None can change what a model learns.

Never looked at:
- The wording of an error, and warnings. An error's type is compared.
- The class of a `grad_fn`. Whether a tensor has one is compared.
- The sign of a zero, unless a program computes something from it.

Rounding is judged in `comparison.py`. The rest is the list below.
"""

from generator.observation import ABSENT, RAISED_IN_BACKWARD


def stored_tensors_are_detached(front_end, difference, expected):
    """TrainStep documents that the tensors which `loss_fn` stores lose their graph, which it has used up."""
    is_computed = expected.get((difference.path, "history")) == "computed"
    is_gradient_of_computed = expected.get((difference.path.removesuffix(".grad"), "history")) == "computed"
    is_empty_gradient = is_gradient_of_computed and difference.got in (None, "NoneType")  # A leaf has that slot.
    return front_end == "TrainStep" and ((is_computed and difference.aspect == "history") or is_empty_gradient)


def a_failed_call_leaves_no_gradient(front_end, difference, expected):
    """As the guide says of a backward pass that raises, and of a batch that is rejected after an update.

    A gradient that the next call should have added to would show there, in the weights.
    """
    if (difference.path, difference.aspect) == RAISED_IN_BACKWARD:
        return True
    may_follow_an_update = front_end == "compile" and expected.get(("result", "error")) is not None
    is_missing = difference.got is None or difference.got is ABSENT or str(difference.got) == "NoneType"
    is_missing_gradient = is_missing and difference.path.endswith(".grad")
    return is_missing_gradient and (may_follow_an_update or expected.get(RAISED_IN_BACKWARD, False))


ALLOWED = (stored_tensors_are_detached, a_failed_call_leaves_no_gradient)
