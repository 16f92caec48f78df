"""Keeps alike the ranks of a pipeline that each train the whole model eagerly.

Their Python may differ, as when each draws from `random` with a seed of its own. Then the first rank's call counts.
"""

from collections.abc import Sequence

import torch

from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.peers import Peers


def adopt_first_ranks_results(peers: Peers, state: Sequence[torch.Tensor], losses: Sequence[torch.Tensor]) -> None:
    """`state` has the parameters and buffers. Comparing their sums costs far less than sending them."""
    parameters = [tensor for tensor in state if tensor.requires_grad]
    others = [tensor.detach() for tensor in (*losses, *state) if not isinstance(tensor, torch.nn.Parameter)]
    gradient_sums = [_sum_of(parameter.grad) for parameter in parameters]
    first, *rest = peers.gathered((gradient_sums, list(map(_sum_of, others)), [tensor.shape for tensor in others]))
    if all(outline == first for outline in rest):
        return
    for parameter, first_sum in zip(parameters, first[0], strict=True):
        if first_sum is None:
            parameter.grad = None
        elif parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
    shapes = zip(others, first[2], *(outline[2] for outline in rest), strict=True)
    alike = [tensor for tensor, *by_rank in shapes if len(set(by_rank)) == 1]
    broadcast(peers, [*(parameter.grad for parameter in parameters if parameter.grad is not None), *alike])


def _sum_of(tensor: torch.Tensor | None) -> str | None:
    """As text, in which NaN equals NaN."""
    return None if tensor is None else repr(tensor.sum().item())
