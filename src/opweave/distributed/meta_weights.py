"""`weights=`: gives a model's tensors on the meta device their values, from safetensors files. Nothing is unpickled."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath

_USUAL_FILE, _INDEX_FILES = "model.safetensors", "*.safetensors.index.json"


class _StoredTensor(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]


class MetaWeights:
    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer], path: FilePath | None) -> None:
        """It reads only the files' headers, and changes nothing. A `problem` is left for all ranks to raise."""
        self._optimizers = optimizers
        self.sources: dict[torch.Tensor, _StoredTensor] = {}
        self.problem: str | None = None
        try:
            self._match(model, path)
        except OpweaveError as error:
            self.problem = str(error)

    def _match(self, model: torch.nn.Module, path: FilePath | None) -> None:
        self._stateless: dict[torch.Tensor, list[Optimizer]] = defaultdict(list)  # Their state was on the meta device.
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ):
            names[tensor].append(plain_name(name))
        on_meta = [tensor for tensor in names if tensor.is_meta]
        if path is None and on_meta:
            raise OpweaveError(f"{names[on_meta[0]][0]} is on the meta device. Pass weights= to give it values.")
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise OpweaveError(f"weights must be the path of a safetensors file or folder, not {type(path).__name__}.")
        if not on_meta:
            raise OpweaveError("weights= fills parameters on the meta device, and this model has none there.")
        stored, prefix = _tensors_in(Path(path)), f"{getattr(model, 'base_model_prefix', '')}."
        persistent = set(model.state_dict(keep_vars=True))
        for tensor, own in names.items():
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            if not (tensor.is_meta or (is_buffer and not persistent.isdisjoint(own))):
                continue
            spellings = (*own, *(name.removeprefix(prefix) for name in own), *(prefix + name for name in own))
            if source := next((stored[name] for name in spellings if name in stored), None):
                _require_fit(tensor, own[0], source)
                self.sources[tensor] = source
            elif tensor.is_meta:
                raise OpweaveError(f"{path} has no tensor {own[0]}.{_hint_for(model, is_buffer)}")

    def read_all(self) -> None:
        for tensor in self.sources:
            self.read(tensor)

    def read(self, tensor: torch.Tensor) -> None:
        source = self.sources[tensor]
        with _opened(source.file) as file, torch.no_grad():
            if tensor.is_meta:
                self.replace(tensor, torch.empty_like(tensor, device="cpu"))
            tensor.copy_(file.get_tensor(source.name))
        for optimizer in self._stateless.pop(tensor, ()):
            if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state at once; in torch 2.11, only then.
                first_sum = optimizer.defaults["initial_accumulator_value"]
                optimizer.state.update(torch.optim.Adagrad([tensor], initial_accumulator_value=first_sum).state)

    def replace(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """It stays the same object, since modules and optimizers hold it."""
        if isinstance(tensor, torch.nn.Parameter):
            values = torch.nn.Parameter(values, tensor.requires_grad)
        vars(values).update(vars(tensor))
        torch.utils.swap_tensors(tensor, values)
        for optimizer in self._optimizers:
            if optimizer.state.pop(tensor, None):
                self._stateless[tensor].append(optimizer)


def plain_name(name: str) -> str:
    """Without what wrappers add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _require_fit(tensor: torch.Tensor, name: str, source: _StoredTensor) -> None:
    if source.shape != tensor.shape:
        raise OpweaveError(
            f"{source.name} has shape {source.shape} in {source.file}, but {name} needs {tuple(tensor.shape)}."
        )
    has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    if tensor.is_meta and (has_hooks or type(tensor) not in (torch.nn.Parameter, torch.Tensor)):
        raise OpweaveError(f"{name} has hooks or a class of its own, which it would lose on leaving the meta device.")


def _hint_for(model: torch.nn.Module, is_buffer: bool) -> str:
    if is_buffer:
        return " It is a buffer, which accelerate.init_empty_weights() keeps off the meta device."
    return " If it should be tied, call model.tie_weights() first." if hasattr(model, "tie_weights") else ""


def _tensors_in(path: Path) -> dict[str, _StoredTensor]:
    stored: dict[str, _StoredTensor] = {}
    for file in _files_in(path) if path.is_dir() else [path]:
        with _opened(file) as opened:
            for name in opened.offset_keys():
                if name in stored:
                    raise OpweaveError(f"{name} is in both {stored[name].file} and {file}. Pass one file as weights.")
                stored[name] = _StoredTensor(file, name, tuple(opened.get_slice(name).get_shape()))
    return stored


def _files_in(folder: Path) -> list[Path]:
    if (folder / _USUAL_FILE).exists():
        return [folder / _USUAL_FILE]
    indexes = sorted(folder.glob(_INDEX_FILES), key=lambda index: len(index.name))  # Variants have longer names.
    files = _files_named_by(indexes[0]) if indexes else sorted(folder.glob("*.safetensors"))
    if not files:
        raise OpweaveError(f"{folder} has no safetensors files. Pickled weights, such as .bin or .pt, are not read.")
    return files


def _files_named_by(index: Path) -> list[Path]:
    try:
        return sorted({index.with_name(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise OpweaveError(f"{index} is not an index with a weight_map of files beside it ({error!r}).") from error


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    try:  # A mapped file would count as this process's memory.
        with safetensors.safe_open(file, "pt", backend="pread") as opened:
            yield opened
    except FileNotFoundError:
        raise OpweaveError(f"The weights {file} do not exist.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise OpweaveError(f"Cannot read {file} as safetensors: {error}. Pickled weights are not read.") from error
