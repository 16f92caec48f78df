"""Where the built executor and the settled plans are kept."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """A writable folder. If the user's cache is not, one that lasts as long as the process."""
    folder = Path(os.environ.get("OPWEAVE_CACHE") or platformdirs.user_cache_dir("opweave")) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _temporary_folder()
    return folder if os.access(folder, os.W_OK) else _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="opweave-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
