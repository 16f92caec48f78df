"""The overrides for what a graph cannot do at the right time: raise, reach a handler, or read a value later."""

from opweave.capture.dynamo.faithful import backward_reads, changes, conversion, failures, shape_rules
from opweave.capture.dynamo.faithful.departure import Override


def overrides(is_users: bool, is_whole: bool, is_function: bool) -> tuple[Override, ...]:
    """`is_users` under the backend, and `is_function` unless a pipeline traces its `loss_fn`."""
    is_our_whole_call = is_whole and not is_users
    is_whole_step = is_our_whole_call and not is_function
    return (
        *conversion.overrides(is_users),
        *shape_rules.OVERRIDES,
        *changes.OVERRIDES,
        *failures.overrides(can_undo=is_our_whole_call),
        *backward_reads.overrides(is_our_whole_call, has_backward=is_whole_step),
    )
