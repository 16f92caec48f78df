"""Refuses ranks that were given different models, optimizers or options."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import fingerprint


def names_of_ranks_own(model: torch.nn.Module) -> frozenset[str]:
    """The parameters and buffers that DistributedDataParallel is told to leave to each rank, by all their names."""
    listed = set(getattr(model, "_ddp_params_and_buffers_to_ignore", None) or ())
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    own = {id(tensor) for name, tensor in named if name in listed}
    return frozenset(name for name, tensor in named if id(tensor) in own)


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
    own = names_of_ranks_own(model)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
        if name in own:
            yield name, "one of its own"
            continue
        if torch.nn.parameter.is_lazy(tensor):
            raise OpweaveError(f"{name} is not initialised yet. Run a batch through the model before making the step.")
        strides = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
        tied = f", tied to {names[id(tensor)]}" if names.get(id(tensor), name) != name else ""
        frozen = ", frozen" * (id(tensor) in names and not tensor.requires_grad)
        yield name, f"{tensor.dtype} {tuple(tensor.shape)}{strides} on {tensor.device.type}{tied}{frozen}"
    owners = {name.rpartition(".")[0] for name in own}
    for name, module in model.named_modules():
        is_comparable = type(module).__module__.startswith("torch.nn.") and name not in owners
        settings = module.extra_repr() if is_comparable else ""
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
