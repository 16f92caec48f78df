"""Several parameters' gradients, on their way to becoming the mean over all ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from opweave.core.errors import OpweaveError
from opweave.ir.program import Ref, row_major
from opweave.runtime.comm.collectives import Collectives

SPARSE_REFUSED = "has sparse gradients, which the parallel strategies do not take. Use sparse=False"


class Stretch(NamedTuple):
    """Of a parameter's elements, as they lie in its gradient's memory."""

    parameter: torch.Tensor
    start: int
    stop: int


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    if parameter.is_contiguous() or Ref.like(parameter, 0).is_dense:
        return parameter.stride()
    return row_major(parameter.shape)


def elements_of(tensor: torch.Tensor, stretch: Stretch) -> torch.Tensor:
    """`tensor` has the parameter's shape. This is a view of it if it has the gradient's strides."""
    parameter, start, stop = stretch
    tensor = tensor.detach()
    if tensor.stride() != (strides := gradient_strides(parameter)):
        is_alike = Ref.like(tensor, 0).has_strides(strides)
        tensor = tensor if is_alike else tensor.new_empty_strided(parameter.shape, strides).copy_(tensor)
    return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)


class Bucket:
    """It takes the gradients from the parameters, and starts their reduction.

    A rank without a gradient adds zeros. A flag for each stretch tells if any rank had one, since otherwise it must
    stay None, as under DDP with `find_unused_parameters`.
    """

    def __init__(self, like: torch.Tensor, shares: Sequence[Sequence[Stretch]], collectives: Collectives) -> None:
        """`shares` has what each rank is to get; or one list, which all get."""
        peers = collectives.peers
        counts = [sum([stop - start + 1 for _, start, stop in share]) for share in shares]
        flat = collectives.space(like, sum(counts))
        for share, target in zip(shares, flat.split(counts), strict=True):
            _fill(target, share, 1 / peers.size, collectives.has_executor and flat.is_cpu)
        self.own = shares[peers.rank % len(shares)]
        self.has_all = all(parameter.grad is not None for parameter, _, _ in self.own)
        for share in shares:
            for parameter, _, _ in share:
                parameter.grad = None
        is_shared = len(shares) == 1
        self._result = collectives.start_sum(flat) if is_shared else collectives.start_sum_of_share(flat, counts)
        self._flat: torch.Tensor | None = None
        self._means: list[torch.Tensor | None] | None = None

    def flat(self) -> torch.Tensor:
        """Waits for this rank's means, which their flags follow."""
        if self._flat is None:
            self._flat = self._result()
        return self._flat

    def means(self) -> list[torch.Tensor | None]:
        """Each is flat."""
        if self._means is None:
            *parts, flags = self.flat().split([*(stop - start for _, start, stop in self.own), len(self.own)])
            used = [True] * len(parts) if self.has_all else flags.tolist()
            self._means = [part if anywhere else None for part, anywhere in zip(parts, used, strict=True)]
        return self._means


def _fill(flat: torch.Tensor, share: Sequence[Stretch], scale: float, is_native: bool) -> None:
    parameters = [stretch.parameter for stretch in share]
    bounds = [bound for stretch in share for bound in stretch[1:]]
    if is_native and torch.ops.opweave.fill_bucket.default(flat, parameters, bounds, scale):
        return
    *targets, flags = flat.split([*(stop - start for _, start, stop in share), len(share)])
    for stretch, target in zip(share, targets, strict=True):
        if (gradient := stretch.parameter.grad) is None:
            target.zero_()
        elif gradient.layout is not torch.strided:
            raise OpweaveError(f"A parameter of shape {tuple(gradient.shape)} {SPARSE_REFUSED}.")
        else:
            torch.mul(elements_of(gradient, stretch), scale, out=target)
    flags.copy_(torch.tensor([parameter.grad is not None for parameter in parameters], device="cpu"))
