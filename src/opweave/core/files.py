"""Writing files so that a reader never sees half of one."""

import os
import uuid
from pathlib import Path

from opweave.core.errors import OpweaveError

FilePath = str | os.PathLike[str]


def write_atomically(path: FilePath, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".opweave-{uuid.uuid4().hex}.tmp"
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)  # A pipe or a device must not be replaced.
            return
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OpweaveError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from error
