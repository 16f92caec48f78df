"""Puts the built executor into the wheel. Only `make wheel` turns this hook on: it needs torch and a compiler."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrebuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root).resolve() / "src"
        sys.path.insert(0, str(sources))  # Another copy of opweave may be installed.
        from opweave.runtime.cpu.prebuilt import PREBUILT_FOLDER, prebuild

        self._folder = tempfile.TemporaryDirectory()
        prebuild(Path(self._folder.name))
        build_data["force_include"][self._folder.name] = str(PREBUILT_FOLDER.relative_to(sources))
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"  # The libraries do not use Python's C interface.

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
