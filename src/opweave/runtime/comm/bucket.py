"""Several parameters' gradients, on their way to becoming the mean over all ranks."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from opweave.capture.program import Ref, row_major
from opweave.core.errors import OpweaveError
from opweave.runtime.comm.peers import Peers

SPARSE_REFUSED = "has sparse gradients, which the parallel strategies do not take. Use sparse=False"


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    if parameter.is_contiguous() or Ref.like(parameter, 0).is_dense:
        return parameter.stride()
    return row_major(parameter.shape)


class Bucket:
    """It takes the gradients from the parameters, and starts their all-reduce.

    A rank without a gradient adds zeros. A flag for each parameter tells if any rank had one, since otherwise it must
    stay None, as under DDP with `find_unused_parameters`.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], peers: Peers, recycled: bool) -> None:
        self.parameters, self._peers = parameters, peers
        first, starts = parameters[0], [0, *accumulate(parameter.numel() for parameter in parameters)]
        count = starts[-1] + len(parameters)
        if recycled and first.is_cpu:
            flat = torch.ops.opweave.recycled_bytes(count * first.itemsize).view(first.dtype)
        else:
            flat = first.new_empty(count)
        self.gradients = [
            flat.as_strided(parameter.shape, gradient_strides(parameter), start)
            for parameter, start in zip(parameters, starts, strict=False)
        ]
        self._had = [parameter.grad is not None for parameter in parameters]
        for parameter, share in zip(parameters, self.gradients, strict=True):
            if (gradient := parameter.grad) is None:
                share.zero_()
            elif gradient.layout is not torch.strided:
                raise OpweaveError(f"A parameter of shape {tuple(parameter.shape)} {SPARSE_REFUSED}.")
            else:
                torch.mul(gradient.detach(), 1 / peers.size, out=share)
                parameter.grad = None
        self._flags = flat[starts[-1] :].copy_(torch.tensor(self._had, device="cpu"))
        self._work = peers.start_sum(flat)

    def means(self) -> list[torch.Tensor | None]:
        """Waits for them."""
        self._peers.wait(self._work)
        used = self._had if all(self._had) else self._flags.tolist()
        return [gradient if anywhere else None for gradient, anywhere in zip(self.gradients, used, strict=True)]
