"""Finds out whether an optimizer gives the same updates when each rank shows it only some of the parameters.

One of an unknown class is tried on small copies of itself: with all its parameters, and with parts of them. The
gradients range from tiny to infinite, since clipping by a global norm, or skipping a step, shows only on some.
"""

import copy
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opweave.capture.hooks import is_torchs_own
from opweave.capture.optimizers import step_hook_tables, treats_elements_apart

_MOST_PER_DIMENSION, _LEAST_RATE = 4, 0.01
_GRADIENT_SCALES = (1.0, 1e-5, 1e3, 0.1, 30.0)
_DRAWS = re.compile(r"^rand|^normal|bernoulli|uniform_|dropout|multinomial|poisson|exponential_")


def code_around_step(optimizer: Optimizer) -> list[Any]:
    """Its step hooks, and a `step` that was put on the instance. They may look at anything, and cannot be tried."""
    found = [hook for table in step_hook_tables(optimizer) for hook in table.values()]
    step = vars(optimizer).get("step")
    while getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler):  # It only notes the call.
        step = step.__wrapped__  # type: ignore[union-attr]
    return found if step is None or step is type(optimizer).step else [*found, step]


class OptimizerReach:
    """Make it while the optimizers have their whole state."""

    def __init__(self, optimizers: Sequence[Optimizer], model: torch.nn.Module) -> None:
        self._optimizers = optimizers
        self._found_by_trial = next(filter(None, (_trial_of(optimizer, model) for optimizer in optimizers)), None)

    def why_all_is_needed(self) -> str | None:
        for optimizer in self._optimizers:
            if code_around_step(optimizer):
                return (
                    f"{type(optimizer).__name__} has step hooks or a replaced step(), which may look at any parameter"
                )
        return self._found_by_trial


def _trial_of(optimizer: Optimizer, model: torch.nn.Module) -> str | None:
    if (treats_elements_apart(optimizer) and is_torchs_own(type(optimizer).step)) or code_around_step(optimizer):
        return None
    name, members = type(optimizer).__name__, _members_of(optimizer)
    numbers = range(len(members))
    parts = numbers[::2], numbers[1::2], numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            together = _weights_after_steps(optimizer, model, numbers)
            for part in filter(None, parts):
                apart = _weights_after_steps(optimizer, model, part)
                if not all(apart[at].allclose(together[at], rtol=0, atol=0, equal_nan=True) for at in part):
                    return f"{name} looks across parameters: its update of one depends on the others"
    except Exception as error:
        return f"{name} may look across parameters, since a trial on small copies of them failed ({error!r:.120})"
    return None


def _members_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _weights_after_steps(optimizer: Optimizer, model: torch.nn.Module, part: Sequence[int]) -> dict[int, torch.Tensor]:
    """Of the members in `part`, after each step of a small copy that lists only them."""
    originals, generator = _members_of(optimizer), torch.Generator().manual_seed(0)
    small = {id(item): _small_parameter(item, generator) for item in (*originals, *model.parameters())}
    members = [small[id(item)] for item in originals]
    shown = {id(members[at]) for at in part}
    history: dict[int, list[torch.Tensor]] = {at: [] for at in part}
    with _OnSmallCopies(small.keys()):
        twin = _copy_of(optimizer, dict(small))
        for group in twin.param_groups:
            group["params"] = [item for item in group["params"] if id(item) in shown]
            if isinstance(rate := group.get("lr"), int | float):  # A warm-up starts from 0.
                group["lr"] = max(rate, _LEAST_RATE)
    for gradients in _gradients_for(members, generator):
        for at in part:
            members[at].grad = gradients[at]
        with _OnSmallCopies(small.keys()):
            twin.step()
        for at in part:
            history[at].append(members[at].detach().clone())
    return {at: torch.stack(weights) for at, weights in history.items()}


def _copy_of(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """`deepcopy` keeps only an optimizer's groups, state and defaults."""
    memo[id(optimizer)] = twin = object.__new__(type(optimizer))
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and id(value) not in memo:
            _copy_of(value, memo)
    vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(optimizer).items() if key != "step"})
    return twin


def _corner_of(tensor: torch.Tensor) -> torch.Tensor:
    corner = tensor.detach()[(slice(_MOST_PER_DIMENSION),) * tensor.dim()]
    return torch.zeros_like(corner, device="cpu") if corner.is_meta else corner.clone()


def _drawn_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _small_parameter(original: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.nn.Parameter(_drawn_like(_corner_of(original), generator), original.requires_grad)


def _gradients_for(members: Sequence[torch.Tensor], generator: torch.Generator) -> Iterator[list[torch.Tensor]]:
    for scale in _GRADIENT_SCALES:
        yield (gradients := [_drawn_like(member, generator) * scale for member in members])
    yield [torch.full_like(gradients[0], torch.inf), *(_drawn_like(member, generator) for member in members[1:])]


class _OnSmallCopies(TorchFunctionMode):
    """Copies of tensors are small, and neither the real parameters nor a random generator can be reached."""

    def __init__(self, real: Collection[int]) -> None:
        super().__init__()
        self._real = real

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return _corner_of(args[0])
        if any(id(leaf) in self._real for leaf in tree_leaves((args, kwargs))):
            raise RuntimeError("it uses the model itself")
        if _DRAWS.search(getattr(func, "__name__", "")):
            raise RuntimeError("it draws random numbers")
        return func(*args, **(kwargs or {}))
