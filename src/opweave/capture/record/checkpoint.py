"""Activation checkpointing inside a captured graph, as eager does it.

Dynamo's own operator neither restores the random state nor runs a BatchNorm twice, so it is replaced
by the real thing. The recomputation then shows in the recording as ordinary operators.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from opweave.capture.record.recorder import Recorder, active_recorder
from opweave.ir.program import Ref

CHECKPOINT_OPERATORS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint"})


def run_checkpointed(body: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    reentrant = options.get("use_reentrant") in (True, None)
    if reentrant and not any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
        with torch.no_grad():
            return body.forward(*args)
    preserve = options.get("preserve_rng_state", True)
    extra: dict[str, Any] = {"early_stop": False if reentrant else options.get("early_stop", True)}
    recorder = active_recorder()
    if "_checkpoint_context_fn" in body.meta:
        extra["context_fn"] = body.meta["_checkpoint_context_fn"]
    elif recorder is not None and preserve:
        extra["context_fn"] = _noting_random_state(recorder)
    # Dynamo passes buffers as arguments too; as such, autograd would refuse to see them change.
    activations = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return checkpoint(
        lambda *_: body.forward(*args), *activations, use_reentrant=False, preserve_rng_state=preserve, **extra
    )


def _noting_random_state(recorder: Recorder) -> Callable[[], tuple[AbstractContextManager[None], ...]]:
    saved: list[Ref] = []

    @contextmanager
    def forward() -> Iterator[None]:
        saved.append(recorder.note_random_state())
        yield

    class Recomputation(AbstractContextManager[None]):
        """Entered once for every backward pass, which a generator's context cannot be."""

        def __enter__(self) -> None:
            self.replay = recorder.replaying_draws(saved[0])
            self.replay.__enter__()

        def __exit__(self, *_: object) -> None:
            self.replay.__exit__(None, None, None)

    return lambda: (forward(), Recomputation())
