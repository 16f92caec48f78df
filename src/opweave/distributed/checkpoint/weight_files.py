"""The tensors of a safetensors file, or of a folder of them. Only their headers are read until one is asked for."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opweave.core.errors import OpweaveError

_USUAL_FILE, _INDEX_FILES = "model.safetensors", "*.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    names: tuple[str, ...]  # In the files. There are several if it is put together from parts.
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it, such as "BF16" or "F8_E4M3".
    read: Callable[[], torch.Tensor]


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for file in _files_in(path) if path.is_dir() else [path]:
        with _opened(file) as opened:
            for name in opened.offset_keys():
                if name in stored:
                    raise OpweaveError(f"{name} is in both {stored[name].file} and {file}. Pass one file as weights.")
                header, read = opened.get_slice(name), partial(_read, file, name)
                stored[name] = StoredTensor(file, (name,), tuple(header.get_shape()), header.get_dtype(), read)
    return stored


def header_notes(file: Path) -> dict[str, str]:
    """The free text of a file's header."""
    with _opened(file) as opened:
        return opened.metadata() or {}


def config_beside(file: Path) -> Path | None:
    """`save_pretrained` writes one."""
    config = file.with_name("config.json")
    return config if config.is_file() else None


def _read(file: Path, name: str) -> torch.Tensor:
    with _opened(file) as opened:
        tensor: torch.Tensor = opened.get_tensor(name)
    return tensor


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
