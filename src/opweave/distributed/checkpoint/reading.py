"""Reads a checkpoint's values into new memory. Each is checked for damage, and nothing of the model's is written."""

import copy
import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.folder import METADATA, incomplete_file, parse_metadata
from opweave.distributed.checkpoint.records import object_in, tensor_in
from opweave.distributed.checkpoint.storage import Storage

OURS = "opweave"  # The key of what plain PyTorch has no place for.
MAPPINGS = "mappings"
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Entry:
    """One value of a stored checkpoint. Only a dense tensor has a shape."""

    key: str
    shape: torch.Size | None


class Branch(dict[str | int, Any]):
    """A stored mapping, with text for keys; or a list, with whole numbers."""

    outline: dict[Any, None] | None = None  # The mapping's own class and keys, where the format has lost them.

    def at(self, *path: str | int) -> "Branch":
        """Empty if nothing is stored there."""
        branch = self
        for key in path:
            branch = branch.get(key, Branch())
            if not isinstance(branch, Branch):
                return Branch()
        return branch


@contextmanager
def opened_checkpoint(storage: Storage, metadata_content: bytes) -> Iterator["StoredCheckpoint"]:
    metadata = parse_metadata(metadata_content)
    places = metadata.storage_data.values()
    with storage.keeping({place.relative_path for place in places}):
        if incomplete := incomplete_file(storage, places):
            raise OpweaveError(f"{incomplete} is missing or cut short")
        yield StoredCheckpoint(storage, metadata)


class StoredCheckpoint:
    def __init__(self, storage: Storage, metadata: dcp.Metadata) -> None:
        """`tree` has the nested state that was saved, with an `Entry` for each value."""
        self._storage, self._metadata, self.tree = storage, metadata, Branch()
        for key, described in metadata.state_dict_metadata.items():
            *parents, name = (metadata.planner_data or {}).get(key, (key,))
            shape = described.size if isinstance(described, dcp.TensorStorageMetadata) else None
            self._grown_to(tuple(parents))[name] = Entry(key, shape)
        for of_one_rank in self.read(self.tree.at(OURS, MAPPINGS)).values():
            for path, outline in of_one_rank:
                self._grown_to(path).outline = outline

    def _grown_to(self, path: KeyPath) -> Branch:
        branch = self.tree
        for key in path:
            branch = branch.setdefault(key, Branch())
        return branch

    def read(self, stored: Entry | Branch, like: Any = None) -> Any:
        """`like` is the value that it replaces. It gives devices, and the keys of a mapping that has no outline."""
        if isinstance(stored, Entry):
            value = self._object(stored) if stored.shape is None else self._tensor(stored)
            return value.to(like.device) if torch.is_tensor(value) and torch.is_tensor(like) else value
        likes: dict[Any, Any]
        if stored and all(type(key) is int for key in stored):
            likes = dict(enumerate(like)) if isinstance(like, list) else {}
            return [self.read(stored[position], likes.get(position)) for position in sorted(stored)]
        likes = dict(like) if isinstance(like, Mapping) else {}
        mapping: dict[Any, Any] = {} if stored.outline is None else copy.copy(stored.outline)
        true_keys = {str(key): key for key in (*likes, *mapping)}
        for text, branch in stored.items():
            key = true_keys.get(str(text), text)
            mapping[key] = self.read(branch, likes.get(key))
        return mapping

    def _object(self, entry: Entry) -> Any:
        with self._record(MetadataIndex(entry.key)) as record:
            return object_in(record, entry.key)

    def _tensor(self, entry: Entry) -> torch.Tensor:
        described = self._metadata.state_dict_metadata[entry.key]
        assert isinstance(described, dcp.TensorStorageMetadata)
        if sum(math.prod(chunk.sizes) for chunk in described.chunks) != math.prod(described.size):
            raise OpweaveError(f"its {METADATA} lists only a part of {entry.key}")
        if len(described.chunks) == 1:
            return self._box(entry, described.chunks[0])
        whole = torch.empty(described.size, dtype=described.properties.dtype, device="cpu")
        for chunk in described.chunks:
            slices = (slice(first, first + size) for first, size in zip(chunk.offsets, chunk.sizes, strict=True))
            whole[tuple(slices)] = self._box(entry, chunk)
        return whole

    def _box(self, entry: Entry, chunk: dcp.ChunkStorageMetadata) -> torch.Tensor:
        with self._record(MetadataIndex(entry.key, chunk.offsets)) as record:
            box = tensor_in(record, entry.key)
            if box.shape != chunk.sizes:
                raise ValueError(f"its shape is {tuple(box.shape)}, not {tuple(chunk.sizes)}")
            return box

    @contextmanager
    def _record(self, index: MetadataIndex) -> Iterator[bytes]:
        """A failure to decode it is reported as damage."""
        if (place := self._metadata.storage_data.get(index)) is None:
            raise OpweaveError(f"its {METADATA} is damaged: it does not say where {index.fqn} is")
        record = self._storage.read(place.relative_path, place.offset, place.length)
        if place.transform_descriptors:  # PyTorch's writer can compress.
            transforms: Any = dcp.FileSystemReader("").transforms
            record = transforms.transform_load_stream(None, place.transform_descriptors, io.BytesIO(record)).read()
        try:
            yield record
        except (OpweaveError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise OpweaveError(f"{index.fqn} in {place.relative_path} is damaged ({cause})") from error


def require_shape(name: str, entry: object, shape: torch.Size) -> None:
    if not isinstance(entry, Entry) or entry.shape is None:
        raise OpweaveError(f"it lacks {name}")
    if entry.shape != shape:
        raise OpweaveError(f"{name} has shape {tuple(entry.shape)} there, but {tuple(shape)} here")
