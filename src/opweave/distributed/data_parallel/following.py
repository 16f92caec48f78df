"""Finds the moments at which an eager backward pass has completed a bucket."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from opweave.core.errors import OpweaveError
from opweave.planners.data_parallel import BucketPlan


@contextmanager
def following_autograd(
    parameters: Sequence[torch.Tensor], exchange: BucketPlan, send: Callable[[int], None] | None
) -> Iterator[list[int]]:
    """Counts how often each gradient is accumulated. `send` is told how many of the first buckets are complete."""
    counts, missing = [0] * len(parameters), [len(bucket) for bucket in exchange.buckets]
    sent = 0

    def accumulated(position: int, number: int, _: torch.Tensor) -> None:
        nonlocal sent
        counts[number] += 1
        missing[position] -= counts[number] == 1
        if position < sent:
            raise OpweaveError("A gradient grew after it had been sent: this step runs more backward passes.")
        while send and sent < len(missing) and not missing[sent]:
            send(sent := sent + 1)

    handles = [
        parameters[number].register_post_accumulate_grad_hook(partial(accumulated, position, number))
        for position, bucket in enumerate(exchange.buckets)
        for number in bucket
        if parameters[number].requires_grad
    ]
    try:
        yield counts
    finally:
        for handle in handles:
            handle.remove()
