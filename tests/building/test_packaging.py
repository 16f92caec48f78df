import subprocess
import sys
import zipfile
from pathlib import Path

from manual import ROOT

import opweave
from opweave.runtime.cpu.sources import native_sources


def test_pips_own_wheel_is_pure_python_and_carries_the_executors_and_the_pages_source(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True, timeout=120)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    package = Path(opweave.__file__).parent
    wanted = [*native_sources(), *filter(Path.is_file, (package / "reports/web").rglob("*"))]
    assert {str(path.relative_to(package.parent)) for path in wanted} <= names
