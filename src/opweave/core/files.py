"""Writing files so that a reader never sees half of one."""

import os
import uuid
from collections.abc import Sequence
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


def check_outputs(*paths: Path | None, inputs: Sequence[Path | None] = ()) -> None:
    """Before any long work, and so that no output replaces an input or another output."""
    taken = {os.path.realpath(path) for path in filter(None, inputs)}
    for path in filter(None, paths):
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise OpweaveError(f"Cannot write {path}: it must be a file in a writable folder.")
        if os.path.realpath(path) in taken:
            raise OpweaveError(f"Cannot write {path}: this command also reads or writes it. Choose another name.")
        taken.add(os.path.realpath(path))
