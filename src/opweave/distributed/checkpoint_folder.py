"""A folder in the format of `torch.distributed.checkpoint`, written so that it always holds a whole checkpoint.

Each save puts its data in a new subfolder. Replacing `.metadata`, which names the data's files, then switches to it in
one step, and only after that do the earlier subfolders go. The ranks agree through opweave's own groups, so that a
rank that dies is named.
"""

import os
import pickle
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from opweave.core.errors import OpweaveError

_METADATA, _DATA_PREFIX, _TOKEN_BYTES = ".metadata", "opweave-", 8
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Portion:
    """This rank's elements of a tensor that several write."""

    flat: torch.Tensor
    start: int
    shape: torch.Size
    strides: tuple[int, ...]  # Of the whole, which is dense. `start` counts in its memory's order.

    def boxes(self) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """The format takes only boxes: each with its first corner. These are the fewest that cover a stretch."""
        dims = sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)
        dims = [dim for dim in dims if self.shape[dim] > 1]
        position, stop = self.start, self.start + len(self.flat)
        while position < stop:
            corner, sizes = [0] * len(self.shape), list(self.shape)
            for dim in dims:
                stride = self.strides[dim]
                corner[dim], sizes[dim] = position // stride % self.shape[dim], 1
                if position % stride == 0 and position + stride <= stop:
                    sizes[dim] = min(self.shape[dim] - corner[dim], (stop - position) // stride)
                    break
            box = self.flat.as_strided(sizes, self.strides, self.flat.storage_offset() + position - self.start)
            yield torch.Size(corner), box
            position += box.numel()


class _PortionPlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        portions = {key: value for key, value in self.state_dict.items() if isinstance(value, Portion)}
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.index.fqn not in portions]
        self._boxes: dict[MetadataIndex, torch.Tensor] = {}
        for key, portion in portions.items():
            for corner, box in portion.boxes():
                self._boxes[index := MetadataIndex(key, corner)] = box
                chunk, properties = ChunkStorageMetadata(corner, box.shape), TensorProperties.create_from_tensor(box)
                data = TensorWriteData(chunk, properties, portion.shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return replace(plan, items=items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._boxes[index] if index in self._boxes else super().lookup_object(index)


class Written(NamedTuple):
    plan: dcp.SavePlan
    results: list[WriteResult]


def new_subfolder_name() -> str:
    return _DATA_PREFIX + secrets.token_hex(_TOKEN_BYTES)


def write_part(subfolder: Path, rank: int, state: dict[str, Any]) -> Written:
    """No two ranks may write the same thing."""
    planner, writer = _PortionPlanner(), dcp.FileSystemWriter(subfolder)
    planner.set_up_planner(state)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    numbered = writer.prepare_global_plan([plan] * (rank + 1))[rank]  # Its number names the file.
    return Written(plan, writer.write_data(numbered, planner).wait())


def commit(subfolder: Path, parts: Sequence[Written]) -> None:
    """One rank calls it, once all have written."""
    folder = subfolder.parent
    _, metadata = create_default_global_save_plan([part.plan for part in parts])
    metadata.planner_data = {key: path for part in parts for key, path in part.plan.planner_data.items()}
    results = [result for part in parts for result in part.results]
    for result in results:
        result.storage_data.relative_path = f"{subfolder.name}/{result.storage_data.relative_path}"
    if incomplete := _incomplete_file(folder, [result.storage_data for result in results]):
        raise OpweaveError(f"rank 0 does not see all of {incomplete}; every rank must write to one shared folder")
    dcp.FileSystemWriter(subfolder).finish(metadata, [results])
    _sync(subfolder)
    os.replace(subfolder / _METADATA, folder / _METADATA)
    _sync(folder)
    for earlier in folder.glob(_DATA_PREFIX + "[0-9a-f]" * 2 * _TOKEN_BYTES):
        if earlier != subfolder:
            shutil.rmtree(earlier, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _incomplete_file(folder: Path, places: Sequence[Any]) -> Path | None:
    ends = {
        folder / place.relative_path: place.offset + place.length
        for place in sorted(places, key=lambda place: place.offset)
    }
    return next((file for file, end in ends.items() if not file.is_file() or file.stat().st_size < end), None)


@dataclass(frozen=True)
class Entry:
    """One value of a stored checkpoint. Only a tensor has a shape."""

    key: str
    shape: torch.Size | None
    dtype: torch.dtype | None


class StoredCheckpoint:
    def __init__(self, folder: Path) -> None:
        """`tree` has the nested state that was saved, with an `Entry` for each value."""
        if not (folder / _METADATA).is_file():
            raise OpweaveError(f"it has no {_METADATA} file" if folder.is_dir() else "there is no such folder")
        self._reader = dcp.FileSystemReader(folder)
        try:
            self._metadata = metadata = self._reader.read_metadata()
        except (pickle.UnpicklingError, EOFError, AttributeError, ValueError) as error:
            raise OpweaveError(f"its {_METADATA} is damaged ({error!r})") from error
        if incomplete := _incomplete_file(folder, list(metadata.storage_data.values())):
            raise OpweaveError(f"{incomplete} is missing or cut short")
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self.tree: dict[Any, Any] = {}
        for key, described in metadata.state_dict_metadata.items():
            *parents, name = (metadata.planner_data or {}).get(key, (key,))
            branch = self.tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            if isinstance(described, dcp.TensorStorageMetadata):
                branch[name] = Entry(key, described.size, described.properties.dtype)
            else:
                branch[name] = Entry(key, None, None)

    def read_into(self, entry: Entry, target: torch.Tensor | None) -> Any:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({entry.key: target}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return planner.state_dict[entry.key]

    def read(self, branch: Any) -> Any:
        """An entry, or a part of the tree. A list's items have whole numbers for keys."""
        if isinstance(branch, Entry):
            target = None if branch.shape is None else torch.empty(branch.shape, dtype=branch.dtype, device="cpu")
            return self.read_into(branch, target)
        if branch and all(type(key) is int for key in branch):
            return [self.read(branch[key]) for key in sorted(branch)]
        return {key: self.read(value) for key, value in branch.items()}
