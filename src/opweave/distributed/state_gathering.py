"""Brings optimizer state together from the ranks that hold it, a tensor at a time. Only its outline is pickled."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.bucket import Stretch, elements_of, gradient_strides
from opweave.runtime.comm.peers import Peers

State = dict[str, Any]


class Outline(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    device_type: str


def gathered_states(
    peers: Peers, parts: Sequence[tuple[int, Stretch]], own: Mapping[int, State]
) -> dict[torch.Tensor, State]:
    """`parts` has the rank that holds each stretch. `own` is this rank's state, by position in `parts`."""
    outlines = peers.gathered({number: outline_of(state) for number, state in own.items()})
    states: dict[torch.Tensor, State] = {}
    for source, outline in enumerate(outlines):
        targets = []
        for number, state in outline.items():
            stretch = parts[number][1]
            whole = states.setdefault(stretch.parameter, {})
            for key, value in state.items():
                held = own[number][key] if source == peers.rank else None
                if isinstance(value, Outline):
                    targets.append(_target(whole, key, value, stretch, held))
                else:
                    whole.setdefault(key, value)
        broadcast(peers, targets, source)
    return states


def outline_of(state: State) -> State:
    return {key: _outlined(value) for key, value in state.items()}


def empty_state_for(parameter: torch.Tensor, outline: Outline) -> torch.Tensor:
    device = parameter.device if outline.device_type == parameter.device.type else "cpu"
    if outline.shape != parameter.shape:
        return torch.empty(outline.shape, dtype=outline.dtype, device=device)
    return torch.empty_strided(parameter.shape, gradient_strides(parameter), dtype=outline.dtype, device=device)


def _outlined(value: Any) -> Any:
    is_large = isinstance(value, torch.Tensor) and value.dim() and value.layout is torch.strided
    return Outline(value.dtype, value.shape, value.device.type) if is_large else value


def _target(whole: State, key: str, outline: Outline, stretch: Stretch, held: torch.Tensor | None) -> torch.Tensor:
    """Where a tensor goes in the whole state. On the rank that has `held` it, it is already there."""
    parameter, start, stop = stretch
    is_whole = stop - start == parameter.numel()
    if is_whole and held is not None:
        whole[key] = held
    elif key not in whole:
        whole[key] = empty_state_for(parameter, outline if is_whole else outline._replace(shape=parameter.shape))
    if is_whole:
        return whole[key]  # type: ignore[no-any-return]
    target = elements_of(whole[key], stretch)
    return target if held is None else target.copy_(held)
