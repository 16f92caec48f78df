"""Refuses ranks that were given different models, optimizers or options."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import fingerprint


def require_agreement(
    peers: Peers, model: torch.nn.Module, optimizers: Sequence[Optimizer], options: Mapping[str, object]
) -> None:
    own = {name: repr(value) for name, value in options.items()} | dict(_described(model, optimizers))
    if len(set(peers.gathered(fingerprint(own)))) == 1:
        return
    first, *others = peers.gathered(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise OpweaveError(
                    f"The ranks differ in {name}: rank 0 has {first.get(name, 'none')}, but rank {rank} has "
                    f"{other.get(name, 'none')}. Every rank needs the same model, optimizer and options."
                )
    raise OpweaveError("The ranks have the same modules in different orders. Every rank needs the same model.")


def _described(model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, str]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise OpweaveError(f"{name} is not initialised yet. Run a batch through the model before making the step.")
        strides = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
        tied = f", tied to {names[id(tensor)]}" if names.get(id(tensor), name) != name else ""
        frozen = ", frozen" * (id(tensor) in names and not tensor.requires_grad)
        yield name, f"{tensor.dtype} {tuple(tensor.shape)}{strides} on {tensor.device.type}{tied}{frozen}"
    for name, module in model.named_modules():
        settings = module.extra_repr() if type(module).__module__.startswith("torch.nn.") else ""
        yield f"the module {name or 'at the top'}", f"{type(module).__name__}({settings})"
    for number, optimizer in enumerate(optimizers):
        yield f"optimizer {number}", type(optimizer).__name__
        for position, group in enumerate(optimizer.param_groups):
            members = [names.get(id(parameter), tuple(parameter.shape)) for parameter in group["params"]]
            yield (
                f"the parameters of optimizer {number}, group {position}",
                f"{len(members)} ({fingerprint(members):x})",
            )
            for key, value in group.items():
                if isinstance(value, bool | int | float | tuple):
                    yield f"{key} of optimizer {number}, group {position}", repr(value)
