"""Tells a wrong result from rounding.

An element agrees if it is close to eager's, for its own size and its tensor's typical one. Those that do not get a
second hearing: eager's operator runs again on operands that are disturbed in their last bits. Where its own result then
moves as far, as when a sum cancels or a ReLU flips, the difference is rounding. A fault does not follow such moves.
Weakness: an error below the tolerance passes, and so does one that these operands do not bring out.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from opweave.rewrites.selfcheck.dataflow import Disturb
from opweave.rewrites.selfcheck.digest import LARGEST_WHOLE

Tensors = Sequence[torch.Tensor]
_PRECISIONS = {  # Coarsest first: the relative tolerance, and the size of a disturbance.
    torch.bfloat16: (2**-5, 2**-6),
    torch.float16: (2**-8, 2**-9),
    torch.float32: (1e-4, 2**-16),
    torch.float64: (1e-11, 2**-42),
}
_HEARINGS = 12
_MOVES_ALLOWED = 4
_SAMPLE_SIZE = 1024
_MASKED = 1e9  # Attention masks add this much, or more.


class Outcome(Enum):
    CLOSE = auto()
    SENSITIVE = auto()  # Not close, but eager's own result is as uncertain.
    UNTESTED = auto()  # Eager's result is all zero, or not finite, so agreement shows nothing.
    WRONG = auto()


class Comparison(NamedTuple):
    outcome: Outcome
    difference: float | None  # The largest of any tensor, relative to its norm. None if there is an error instead.
    error: str = ""


def compare(
    actual: Tensors, expected: Tensors, rerun: Callable[[Disturb], Tensors], dtypes: set[torch.dtype]
) -> Comparison:
    """`rerun` computes `expected` again under a disturbance. `dtypes` are all that the computation passes through."""
    tolerance, size = next((pair for dtype, pair in _PRECISIONS.items() if dtype in dtypes), _PRECISIONS[torch.float32])
    measured = [_measure(_real(own), _real(other), tolerance) for own, other in zip(actual, expected, strict=True)]
    difference = max((each.difference for each in measured), default=0.0)
    excesses = {number: each.excess for number, each in enumerate(measured) if each.excess is not None}
    if not excesses:
        is_tested = any(each.is_informative for each in measured)
        return Comparison(Outcome.CLOSE if is_tested else Outcome.UNTESTED, difference)
    for hearing in range(_HEARINGS):
        # In pairs of opposite sign, so that a value at a threshold crosses it in one of the two.
        generator = torch.Generator().manual_seed(hearing // 2)
        disturbed = rerun(partial(_disturbed, size=-size if hearing % 2 else size, generator=generator))
        for number, excess in list(excesses.items()):
            moved = _gap(_real(disturbed[number]), _real(expected[number]))
            if not excess.masked_fill_(moved * _MOVES_ALLOWED >= excess, 0).any():
                del excesses[number]
        if not excesses:
            return Comparison(Outcome.SENSITIVE, difference)
    return Comparison(Outcome.WRONG, difference)


class _Measured(NamedTuple):
    difference: float
    excess: torch.Tensor | None  # How far each element is beyond the tolerance, if any is.
    is_informative: bool


def _measure(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> _Measured:
    if not expected.is_floating_point():
        gap = _gap(actual, expected)
        return _Measured(float(gap.any()), gap if gap.any() else None, True)
    if not expected.numel():
        return _Measured(0.0, None, False)
    gap = (actual - expected).abs_()
    gap_norm, norm = (float(torch.linalg.vector_norm(tensor)) for tensor in (gap, expected))
    is_mask = False
    if not gap_norm + norm < torch.inf:
        is_mask = bool(expected.isneginf().any() and expected.isfinite().any())
        gap = _gap(actual, expected)
        if expected.isnan().any():  # PyTorch's own kernels differ in how far a NaN spreads.
            gap.nan_to_num_(posinf=0.0)
        expected = expected.nan_to_num(0.0, 0.0, 0.0)
        gap_norm, norm = (float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in (gap, expected))
    difference = gap_norm / norm if norm and gap_norm < torch.inf else float(gap_norm > 0)
    floor = tolerance * _typical_size(expected) + torch.finfo(expected.dtype).tiny
    if float(gap.amax()) <= floor:
        return _Measured(difference, None, norm > 0 or is_mask)
    excess = gap.sub_(expected.abs(), alpha=tolerance).sub_(floor)
    return _Measured(difference, excess.clamp_(min=0) if float(excess.amax()) > 0 else None, True)


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Infinite where they differ and one is not finite. For whole numbers, 1 where they differ."""
    if not expected.is_floating_point():
        return (actual != expected).float()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _typical_size(tensor: torch.Tensor) -> float:
    """The median of a sample, without zeros and masked scores."""
    if tensor.numel() > _SAMPLE_SIZE:
        tensor = tensor.take(_sample_of(tensor.numel()))
    sizes = _real(tensor).abs()
    sizes = sizes[(sizes > 0) & (sizes < _MASKED)]
    return float(sizes.median()) if sizes.numel() else 0.0


@lru_cache(maxsize=64)
def _sample_of(count: int) -> torch.Tensor:
    return torch.randint(count, (_SAMPLE_SIZE,), generator=torch.Generator().manual_seed(0), device="cpu")


def _disturbed(tensor: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
    """Zeros stay, since they are seldom the result of rounding."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    typical, limits = _typical_size(tensor), torch.finfo(tensor.dtype)
    result = tensor.clone(memory_format=torch.contiguous_format)
    for piece in result.view(-1).split(LARGEST_WHOLE):
        wide = _real(piece)
        reach = (wide.abs() + typical).mul_(wide != 0).nan_to_num_(0.0, 0.0, 0.0)
        noise = torch.empty_like(wide).uniform_(-2, 2, generator=generator)
        moved = wide.addcmul(reach, noise, value=size).clamp_(limits.min, limits.max)
        piece.copy_(moved.where(wide.isfinite(), wide))
    return result
