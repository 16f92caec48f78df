"""`weights=`: gives a model's tensors on the meta device their values, from safetensors files. Nothing is unpickled."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.optim import Optimizer

from opweave.capture.tensor_swap import swap_contents
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.distributed.checkpoint.names import plain_name, spellings_of
from opweave.distributed.checkpoint.pretrained import converted, has_conversions
from opweave.distributed.checkpoint.quantisation import hint_at_packed_codes, require_true_values
from opweave.distributed.checkpoint.weight_files import StoredTensor, config_beside, tensors_in

Names = Mapping[torch.Tensor, Sequence[str]]


class MetaWeights:
    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer], path: FilePath | None) -> None:
        """It reads only the files' headers, and changes nothing. A `problem` is left for all ranks to raise."""
        self._optimizers = optimizers
        self._stateless: dict[torch.Tensor, list[Optimizer]] = defaultdict(list)  # Their state was on the meta device.
        self.sources: dict[torch.Tensor, StoredTensor] = {}
        self.problem: str | None = None
        try:
            self.sources = _sources_for(model, path)
        except OpweaveError as error:
            self.problem = str(error)

    def read_all(self) -> None:
        for tensor in self.sources:
            self.read(tensor)

    def read(self, tensor: torch.Tensor) -> None:
        with torch.no_grad():
            if tensor.is_meta:
                self.replace(tensor, torch.empty_like(tensor, device="cpu"))
            tensor.copy_(self.sources[tensor].read())
        for optimizer in self._stateless.pop(tensor, ()):
            if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state at once; in torch 2.11, only then.
                first_sum = optimizer.defaults["initial_accumulator_value"]
                optimizer.state.update(torch.optim.Adagrad([tensor], initial_accumulator_value=first_sum).state)

    def replace(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """It stays the same object, since modules and optimizers hold it."""
        if isinstance(tensor, torch.nn.Parameter):
            values = torch.nn.Parameter(values, tensor.requires_grad)
        swap_contents(tensor, values)
        for optimizer in self._optimizers:
            if optimizer.state.pop(tensor, None):
                self._stateless[tensor].append(optimizer)


def _sources_for(model: torch.nn.Module, path: FilePath | None) -> dict[torch.Tensor, StoredTensor]:
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        names[tensor].append(plain_name(name))
    on_meta = [tensor for tensor in names if tensor.is_meta]
    if path is None and on_meta:
        raise OpweaveError(f"{names[on_meta[0]][0]} is on the meta device. Pass weights= to give it values.")
    if path is None:
        return {}
    if not isinstance(path, str | os.PathLike):
        raise OpweaveError(f"weights must be the path of a safetensors file or folder, not {type(path).__name__}.")
    if not on_meta:
        raise OpweaveError("weights= fills parameters on the meta device, and this model has none there.")
    wanted, stored = _wanted(model, names), tensors_in(Path(path))
    sources = _matched(model, wanted, stored)
    is_pretrained = any(config_beside(file) for file in {source.file for source in stored.values()})
    if has_conversions(model) and (is_pretrained or any(tensor not in sources for tensor in on_meta)):
        stored = converted(model, stored)
        sources = _matched(model, wanted, stored)
    spellings = {spelling for own in names.values() for spelling in spellings_of(own, _prefix_of(model))}
    require_true_values(sources, unused=stored.keys() - spellings)
    for tensor, own in wanted.items():
        if tensor in sources:
            _require_fit(tensor, own[0], sources[tensor])
        elif tensor.is_meta:
            hint = hint_at_packed_codes(own[0], stored.keys() - spellings) or _hint_for(model, tensor)
            raise OpweaveError(f"{path} has no tensor {own[0]}.{hint}")
    return sources


def _wanted(model: torch.nn.Module, names: dict[torch.Tensor, list[str]]) -> Names:
    """Those on the meta device, and the buffers that a state_dict has. Its hooks may give them further names."""
    persistent = set()
    for name, value in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(value) and value in names:
            names[value].append(plain_name(name))
            persistent.add(value)
    buffers = {tensor for tensor in persistent if not isinstance(tensor, torch.nn.Parameter)}
    return {tensor: own for tensor, own in names.items() if tensor.is_meta or tensor in buffers}


def _prefix_of(model: torch.nn.Module) -> str:
    return f"{getattr(model, 'base_model_prefix', '')}."


def _matched(
    model: torch.nn.Module, wanted: Names, stored: Mapping[str, StoredTensor]
) -> dict[torch.Tensor, StoredTensor]:
    sources = {}
    for tensor, own in wanted.items():
        if found := [name for name in spellings_of(own, _prefix_of(model)) if name in stored]:
            sources[tensor] = stored[found[0]]
    return sources


def _require_fit(tensor: torch.Tensor, name: str, source: StoredTensor) -> None:
    if source.shape != tensor.shape:
        stored_name = source.names[0] if len(source.names) == 1 else f"What {source.names[0]} is a part of"
        raise OpweaveError(
            f"{stored_name} has shape {source.shape} in {source.file}, but {name} needs {tuple(tensor.shape)}."
        )
    has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    if tensor.is_meta and (has_hooks or type(tensor) not in (torch.nn.Parameter, torch.Tensor)):
        raise OpweaveError(f"{name} has hooks or a class of its own, which it would lose on leaving the meta device.")


def _hint_for(model: torch.nn.Module, tensor: torch.Tensor) -> str:
    if not isinstance(tensor, torch.nn.Parameter):
        return " It is a buffer, which accelerate.init_empty_weights() keeps off the meta device."
    return " If it should be tied, call model.tie_weights() first." if hasattr(model, "tie_weights") else ""
