"""What a worker and a server say to each other. Weights and gradients follow as tensors, a part at a time.

    Pull  ->  [Buffers], weights, end   at the start of a call that follows an update
    Push, gradients  ->  Updated        in a call that updates
        ... -> a server's squared norm of the mean; the whole norm -> ...      in between, if the servers clip
    Fetch ->  State                     for synchronize()
    Close ->  State, once all workers have left

A server that has to keep a worker waiting says `None` now and then, so that silence always means a stall.
"""

from typing import Any, NamedTuple

import torch

Buffers = dict[int, torch.Tensor]  # By position in the model.
Settings = list[dict[str, Any]]  # By parameter group.


class Pull(NamedTuple):
    parts: list[int]
    changed: bool  # Whether the worker's model or optimizer was changed before its first call.
    buffers: Buffers | None  # In synchronous training, if any can affect results: the first worker's, else empty.
    took_s: float | None  # From asking for the pull before until its end came.
    hooks: int  # How many pieces of code run around the steps of the worker's optimizers.


class Push(NamedTuple):
    parts: list[int]
    settings: Settings
    settled: bool
    restarted: list[int]  # The parts whose optimizer state the worker has removed.
    max_norm: float | None  # If the servers clip.


class Updated(NamedTuple):
    staleness: float  # How many other updates its parts had had since the pull, on average.
    settled: bool  # Of all workers that took part.


class Fetch(NamedTuple):
    """Asks for the weights and the optimizer's state."""


class Close(NamedTuple):
    buffers: Buffers
    restarted: list[int]


class State(NamedTuple):
    parts: dict[int, tuple[torch.Tensor, dict[str, Any]]]
    buffers: Buffers


class Stop(NamedTuple):
    """From either side, at any time; its last message."""

    reason: str
