"""One stored value, or one box of a tensor: the zip archive that `torch.save` writes.

The archive has a CRC-32 for each of its files. PyTorch writes them but never looks at them, so they are compared here.
That covers the checkpoints of plain PyTorch too.
"""

import io
import pickle
import zipfile
from typing import Any

import torch

from opweave.distributed.checkpoint.allow_list import NotAllowedError, saved_object

_CHUNK_BYTES = 2**20
_FOLDER_FLAG = 0x10  # PyTorch would skip such a file, and leave the tensor's memory as it found it.


def tensor_in(record: bytes, what: str) -> torch.Tensor:
    _verified(record)
    try:
        tensor: torch.Tensor = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise NotAllowedError(
            f"{what} is not a plain tensor, and could run code as it is read. If you trust its class, "
            "pass that to torch.serialization.add_safe_globals() before loading"
        ) from error
    return tensor.detach()


def object_in(record: bytes, what: str) -> Any:
    return saved_object(_verified(record), what)


def _verified(record: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(record))
    members = archive.infolist()
    has_checksums = any(member.CRC for member in members)  # torch.serialization.set_crc32_options turns them off.
    for member in members:
        if member.external_attr & _FOLDER_FLAG:
            raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
        if not has_checksums:
            del member.CRC  # Then zipfile compares nothing.
            continue
        with archive.open(member) as file:
            while file.read(_CHUNK_BYTES):  # It compares the checksum at the end.
                pass
    return archive
