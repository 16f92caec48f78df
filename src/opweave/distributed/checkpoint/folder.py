"""Keeps a folder's checkpoint whole, whatever is saved, loaded or killed beside it.

    .metadata               names the files of the current checkpoint
    opweave-1f0c.../        one save's data
    opweave-1f0c....saving  that save's ticket, while it is under way

A save takes a ticket, writes its subfolder, and renames the ticket to `.metadata`. So a subfolder without a ticket can
never become current, and is removed unless it is current already. Nobody waits: of two saves, the later to finish wins.
"""

import pickle
import re
import secrets
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from torch.distributed import checkpoint as dcp

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.allow_list import unpickled
from opweave.distributed.checkpoint.storage import Storage

METADATA = ".metadata"
_TICKET = ".saving"
_SUBFOLDER = re.compile(r"opweave-[0-9a-f]{16}")
_CHECKSUM_MARK, _CHECKSUM_BYTES = b"opweave crc32", 4  # They follow the pickle, where PyTorch does not look.


class Save:
    """One rank makes it, before any writes, and closes it after all have ended."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.subfolder = storage, f"opweave-{secrets.token_hex(8)}"
        _remove_leftovers(storage)  # They may be what fills the disk.
        storage.create_ticket(self.subfolder + _TICKET)

    def commit(self, metadata: dcp.Metadata) -> None:
        if incomplete := incomplete_file(self._storage, metadata.storage_data.values()):
            raise OpweaveError(f"rank 0 does not see all of {incomplete}; every rank must write to one shared folder")
        pickled = pickle.dumps(metadata)
        self._storage.flush(self.subfolder)
        content = pickled + _CHECKSUM_MARK + _checksum(pickled)
        try:
            self._storage.publish_ticket(self.subfolder + _TICKET, content, METADATA)
        except FileNotFoundError as error:
            raise OpweaveError("another save took this one for abandoned, and removed its files") from error

    def close(self) -> None:
        with suppress(Exception):  # The save's outcome stands, and the next one tries again.
            self._storage.drop_ticket(self.subfolder + _TICKET)
        _remove_leftovers(self._storage)


def _remove_leftovers(storage: Storage) -> None:
    """As far as it can. File systems behind URLs raise errors of any class."""
    with suppress(Exception):
        names = storage.names()
        for name in names:
            if name.endswith(_TICKET) and _SUBFOLDER.fullmatch(name.removesuffix(_TICKET)):
                with suppress(Exception):
                    storage.remove_ticket_if_abandoned(name)
        ended = [name for name in names if _SUBFOLDER.fullmatch(name) and not storage.exists(name + _TICKET)]
        current = storage.read(METADATA) if storage.exists(METADATA) else b""  # Last: a ticket may just have become it.
        for name in ended:
            if name.encode() not in current:
                with suppress(Exception):
                    storage.remove_subfolder(name)


def read_metadata(storage: Storage) -> bytes:
    try:
        return storage.read(METADATA)
    except (FileNotFoundError, NotADirectoryError):
        raise OpweaveError(f"it has no {METADATA} file" if storage.exists("") else "there is no such folder") from None


def parse_metadata(content: bytes) -> dcp.Metadata:
    marked, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if marked.endswith(_CHECKSUM_MARK) and checksum != _checksum(marked.removesuffix(_CHECKSUM_MARK)):
        raise OpweaveError(f"its {METADATA} is damaged: the checksum differs")
    try:
        metadata: dcp.Metadata = unpickled(content, f"its {METADATA}")
        files = [PurePosixPath(place.relative_path) for place in metadata.storage_data.values()]
    except OpweaveError:
        raise
    except Exception as error:
        raise OpweaveError(f"its {METADATA} is damaged ({error!r})") from error
    for file in files:
        if file.is_absolute() or ".." in file.parts:
            raise OpweaveError(f"its {METADATA} names {file}, which is outside the folder")
    return metadata


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def incomplete_file(storage: Storage, places: Iterable[Any]) -> str | None:
    ends = {place.relative_path: place.offset + place.length for place in sorted(places, key=lambda item: item.offset)}
    for name, end in ends.items():
        try:
            if storage.size_of(name) < end:
                return str(name)
        except FileNotFoundError:
            return str(name)
    return None
