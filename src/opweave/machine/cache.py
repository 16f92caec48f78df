"""Where the built executor, the captures and the settled plans are kept."""

import atexit
import contextlib
import glob
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

MOST_BYTES, _MOST_FILES = 256 << 20, 2000  # In one folder. Each look for an entry lists it.


def cache_folder(name: str) -> Path:
    """A writable folder. If the user's cache is not, one that lasts as long as the process."""
    folder = _users_folder(name)
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    except OSError:
        return _temporary_folder()
    return folder if os.access(folder, os.W_OK) else _temporary_folder()


def cached_files(name: str, pattern: str) -> list[Path]:
    """What this process has written comes first, then what a read-only cache holds, as in a container's image."""
    folders = dict.fromkeys([cache_folder(name), _users_folder(name)])
    return [folder / file for folder in folders for file in sorted(glob.glob(pattern, root_dir=folder))]


def keep_within_bound(folder: Path) -> None:
    """Removes the oldest files. Other processes may be doing the same."""
    with contextlib.suppress(OSError):
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
        total_bytes = 0
        for count, (status, path) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime_ns), 1):
            total_bytes += status.st_size
            if total_bytes > MOST_BYTES or count > _MOST_FILES:
                os.unlink(path)


def _users_folder(name: str) -> Path:
    return Path(os.environ.get("OPWEAVE_CACHE") or platformdirs.user_cache_dir("opweave")) / name


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="opweave-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
