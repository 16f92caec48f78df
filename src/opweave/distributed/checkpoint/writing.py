"""Writes one rank's part of a checkpoint through PyTorch's own planner and writer, and describes all parts."""

import copy
import io
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.utils.serialization import config as serialization_config

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.allow_list import NotAllowedError, unpickled
from opweave.distributed.checkpoint.folder import METADATA
from opweave.distributed.checkpoint.portions import Portion
from opweave.distributed.checkpoint.reading import MAPPINGS, OURS, KeyPath
from opweave.distributed.checkpoint.records import object_in
from opweave.distributed.checkpoint.storage import Storage


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__()
        self._boxes: dict[MetadataIndex, torch.Tensor] = {}
        self.not_allowed: str | None = None

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        return replace(plan, items=[part for item in plan.items for part in self._items_for(item)])

    def _items_for(self, item: WriteItem) -> Iterator[WriteItem]:
        key = item.index.fqn
        value = self.state_dict[key]
        if isinstance(value, Portion):
            for corner, box in value.boxes():
                index = MetadataIndex(key, corner)
                self._boxes[index] = box
                chunk, properties = ChunkStorageMetadata(corner, box.shape), TensorProperties.create_from_tensor(box)
                yield WriteItem(index, WriteItemType.SHARD, tensor_data=TensorWriteData(chunk, properties, value.shape))
        elif torch.is_tensor(value) and value.layout is not torch.strided:  # The writer takes only dense tensors.
            yield WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
        else:
            yield item

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._boxes[index] if index in self._boxes else super().lookup_object(index)

    def transform_object(self, write_item: WriteItem, value: Any) -> Any:
        """An object is read back at once, so that the user hears of a problem before the checkpoint is needed."""
        if write_item.type is not WriteItemType.BYTE_IO:
            return value
        key, record = write_item.index.fqn, io.BytesIO()
        try:
            torch.save(value, record)
            object_in(record.getvalue(), key)
        except NotAllowedError as error:
            self.not_allowed = str(error)
        except Exception as error:
            raise OpweaveError(f"{key} cannot be stored: {error}") from error
        return record


class Written(NamedTuple):
    plan: dcp.SavePlan
    results: list[WriteResult]
    not_allowed: str | None  # What a load will refuse, unless the user allows it.


def write_part(storage: Storage, subfolder: str, rank: int, state: dict[str, Any]) -> Written:
    """No two ranks may write the same thing."""
    ours = state[OURS] | {MAPPINGS: {str(rank): tuple(_lossy_mappings(state, ()))}}
    planner, writer = _Planner(), storage.writer(subfolder)
    planner.set_up_planner(state | {OURS: ours})
    plan = writer.prepare_local_plan(planner.create_local_plan())
    numbered = writer.prepare_global_plan([plan] * (rank + 1))[rank]  # Its number names the file.
    with serialization_config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        results = writer.write_data(numbered, planner).wait()
    return Written(plan, results, planner.not_allowed)


def _lossy_mappings(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, dict[Any, None]]]:
    """The format turns keys into text, and forgets empty mappings and classes. This gives those, without values."""
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _lossy_mappings(item, (*path, position))
    elif isinstance(value, Mapping):
        if type(value) is not dict or not value or any(type(key) is not str for key in value):
            yield path, _without_values(value)
        for key, item in value.items():
            yield from _lossy_mappings(item, (*path, str(key)))


def _without_values(mapping: Any) -> dict[Any, None]:
    """Of its class, if that is on the allow-list."""
    has_plain_factory = type(mapping) is defaultdict and mapping.default_factory in (dict, float, int, list, set)
    outline: dict[Any, None] = (
        copy.copy(mapping) if has_plain_factory or type(mapping) in (Counter, OrderedDict) else {}
    )
    for key in mapping:
        outline[key] = None
    return outline


def metadata_of(storage: Storage, subfolder: str, parts: Sequence[Written]) -> dcp.Metadata:
    """One rank calls it, once all have written."""
    _, metadata = create_default_global_save_plan([part.plan for part in parts])
    metadata.planner_data = {key: path for part in parts for key, path in part.plan.planner_data.items()}
    results = [result for part in parts for result in part.results]
    for result in results:
        result.storage_data.relative_path = f"{subfolder}/{result.storage_data.relative_path}"
    storage.writer(subfolder).finish(metadata, [results])  # It fills in the rest: on torch 2.11, only in its file.
    finished: dcp.Metadata = unpickled(storage.read(f"{subfolder}/{METADATA}"), f"its {METADATA}")
    storage.remove_file(f"{subfolder}/{METADATA}")
    return finished
