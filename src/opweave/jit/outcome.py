"""How one call has run, for whoever books it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opweave.jit.contests import Contest
from opweave.search.trial import Trial

if TYPE_CHECKING:
    from opweave.jit.captured_graph import CapturedGraph


class Outcome(NamedTuple):
    kind: str = ""  # What it did, such as training.
    scheduled_ops: int = 0
    eager_ops: int = 1
    contest: Contest | None = None
    arm: Trial | None = None  # Of that contest.
    raced_s: float = 0.0  # The time that counts there.
    plain_s: float | None = None  # How long the function itself took, if it ran.
    is_steady: bool = True  # It did no one-off work.
    used_autograd: bool = True  # Otherwise a program made the gradients.
    captured: Callable[..., Any] | None = None  # Dynamo's code for it, if that was known beforehand.
    later_s: float = 0.0  # The usual time of its eager backward pass.

    def with_update(self, by_kernel: int, by_optimizer: int, raced_s: float, seconds: float) -> "Outcome":
        """For an update that has followed the call. It took `seconds`, of which `raced_s` count in the race."""
        return self._replace(
            scheduled_ops=self.scheduled_ops and self.scheduled_ops + by_kernel,
            eager_ops=self.eager_ops + by_optimizer,
            raced_s=self.raced_s + raced_s,
            plain_s=self.plain_s and self.plain_s + seconds,
        )


def flags_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    flags = [str(value) for value in args if type(value) is bool]
    return (*flags, *[f"{name}={value}" for name, value in kwargs.items() if type(value) is bool])


def kind_of(graphs: "Sequence[CapturedGraph]", flags: tuple[str, ...]) -> str:
    updates = sum(graph.traced.update_count for graph in graphs)
    if updates > 1:
        kind = f"training with {updates} updates"
    elif any(graph.traced.touches_gradients for graph in graphs):
        kind = "training"
    elif any(graph.traced.is_differentiable for graph in graphs):
        kind = "with gradients"
    else:
        kind = "evaluation" if graphs else "plain Python"
    return f"{kind} ({', '.join(flags)})" if flags else kind
