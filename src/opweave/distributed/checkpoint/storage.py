"""The files of a checkpoint's folder: on a disk, or behind a URL. Names are relative to the folder."""

import errno
import os
import re
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath

_LONGEST_SAVE_S = 24 * 3600  # Where no lock can tell whether a save is alive.
_MOST_OPEN_FILES = 256  # A process may often open only 1,024.
_COLLAPSED_URL = re.compile(r"(?:\w+::)*(\w+):/")  # pathlib turns s3://bucket into s3:/bucket.


def storage_at(place: FilePath) -> "Storage":
    text = os.fspath(place)
    if "://" in text:
        try:
            files, root = fsspec.url_to_fs(text)
        except (ImportError, ValueError) as error:
            raise OpweaveError(f"fsspec cannot open this URL: {error}") from error
        return DiskStorage(Path(root)) if isinstance(files, LocalFileSystem) else UrlStorage(text, files, root)
    if (url := _COLLAPSED_URL.match(text)) and url[1] in fsspec.available_protocols():
        raise OpweaveError("this is a URL that has lost a slash, as in a pathlib.Path. Pass the URL as a string")
    return DiskStorage(Path(text))


class Storage(ABC):
    """A missing file raises `FileNotFoundError`. A ticket is a file that shows that a save is under way."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def size_of(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes: ...

    @abstractmethod
    def remove_file(self, name: str) -> None: ...

    @abstractmethod
    def remove_subfolder(self, name: str) -> None: ...

    @abstractmethod
    def writer(self, subfolder: str) -> dcp.FileSystemWriter: ...

    def flush(self, subfolder: str) -> None:  # noqa: B027
        """Make its list of files outlast a power cut."""

    @abstractmethod
    def create_ticket(self, name: str) -> None: ...

    @abstractmethod
    def publish_ticket(self, name: str, content: bytes, new_name: str) -> None:
        """Fill it, and put it in the place of `new_name` in one step. It raises if the ticket has been removed."""

    @abstractmethod
    def drop_ticket(self, name: str) -> None:
        """Whether it has been published or not."""

    @abstractmethod
    def remove_ticket_if_abandoned(self, name: str) -> None: ...

    @contextmanager
    def keeping(self, names: Collection[str]) -> Iterator[None]:
        """Meanwhile these files stay readable even if a save removes them, as far as the file system allows."""
        yield


class DiskStorage(Storage):
    """A save locks its ticket, and the system lifts the lock when the process ends, however it ends."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._open: dict[str, BinaryIO] = {}

    def names(self) -> list[str]:
        return os.listdir(self._root)

    def exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def size_of(self, name: str) -> int:
        with self._opened(name) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        with self._opened(name) as file:
            file.seek(offset)
            return file.read(-1 if length is None else length)

    @contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        if name in self._open:
            yield self._open[name]
        else:
            with open(self._root / name, "rb") as file:
                yield file

    @contextmanager
    def keeping(self, names: Collection[str]) -> Iterator[None]:
        with ExitStack() as files:
            files.callback(self._open.clear)
            for name in sorted(names)[:_MOST_OPEN_FILES]:
                with suppress(OSError):  # Reading it says what is wrong.
                    self._open[name] = files.enter_context(open(self._root / name, "rb"))
            yield

    def remove_file(self, name: str) -> None:
        (self._root / name).unlink()

    def remove_subfolder(self, name: str) -> None:
        shutil.rmtree(self._root / name, ignore_errors=True)

    def writer(self, subfolder: str) -> dcp.FileSystemWriter:
        return dcp.FileSystemWriter(self._root / subfolder)

    def flush(self, subfolder: str) -> None:
        _sync(self._root / subfolder)

    def create_ticket(self, name: str) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        while name not in self._open:
            ticket = open(self._root / name, "xb")  # noqa: SIM115
            with suppress(OSError):  # Some file systems have no locks.
                _lock(ticket, wait=True)
            if self.exists(name):
                self._open[name] = ticket
            else:  # Another save came before the lock, and took it for abandoned.
                ticket.close()

    def publish_ticket(self, name: str, content: bytes, new_name: str) -> None:
        ticket = self._open[name]
        ticket.write(content)
        ticket.flush()
        os.fsync(ticket.fileno())
        if sys.platform == "win32":  # It cannot rename an open file.
            ticket.close()
        _sync(self._root)
        os.replace(self._root / name, self._root / new_name)
        _sync(self._root)

    def drop_ticket(self, name: str) -> None:
        with self._open.pop(name):
            (self._root / name).unlink(missing_ok=True)

    def remove_ticket_if_abandoned(self, name: str) -> None:
        with open(self._root / name, "r+b") as ticket:
            try:
                _lock(ticket, wait=False)
            except BlockingIOError:
                return
            except OSError:
                if not _is_too_old(os.fstat(ticket.fileno()).st_mtime):
                    return
            self.remove_file(name)


class UrlStorage(Storage):
    """Through fsspec, as in `torch.distributed.checkpoint`. Others write there too, so no listing is cached."""

    def __init__(self, url: str, files: fsspec.AbstractFileSystem, root: str) -> None:
        self._url, self._files, self._root = url, files, root.rstrip("/")

    def _fresh_path(self, name: str) -> str:
        self._files.invalidate_cache()
        return f"{self._root}/{name}"

    def names(self) -> list[str]:
        paths = self._files.ls(self._fresh_path(""), detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def exists(self, name: str) -> bool:
        try:
            self._files.info(self._fresh_path(name))  # fsspec's exists() takes any failure for absence.
        except FileNotFoundError:
            return False
        return True

    def size_of(self, name: str) -> int:
        return int(self._files.size(self._fresh_path(name)))

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        end = None if length is None else offset + length
        return bytes(self._files.cat_file(self._fresh_path(name), start=offset, end=end))

    def remove_file(self, name: str) -> None:
        self._files.rm_file(self._fresh_path(name))

    def remove_subfolder(self, name: str) -> None:
        self._files.rm(self._fresh_path(name), recursive=True)

    def writer(self, subfolder: str) -> dcp.FileSystemWriter:
        writer = FsspecWriter(self._url, sync_files=False)  # It would flush every disk of this machine.
        writer.path = self._fresh_path(subfolder)  # The metadata records it, and a URL may hold a password.
        return writer

    def create_ticket(self, name: str) -> None:
        self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(self._fresh_path(name), b"")

    def publish_ticket(self, name: str, content: bytes, new_name: str) -> None:
        if not self.exists(name):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        self._files.pipe_file(self._fresh_path(name), content)
        self._files.mv(self._fresh_path(name), self._fresh_path(new_name))

    def drop_ticket(self, name: str) -> None:
        if self.exists(name):
            self.remove_file(name)

    def remove_ticket_if_abandoned(self, name: str) -> None:
        if _is_too_old(self._files.modified(self._fresh_path(name)).timestamp()):
            self.remove_file(name)


def _is_too_old(began: float) -> bool:
    return time.time() - began > _LONGEST_SAVE_S


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _sync(folder: Path) -> None:
    if sys.platform == "win32":  # It cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
