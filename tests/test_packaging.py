import subprocess
import sys
import zipfile
from pathlib import Path

from opweave.runtime.cpu.build import SOURCES


def test_the_wheel_is_pure_python_and_carries_the_executors_source(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True, capture_output=True, timeout=120)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {f"opweave/runtime/cpu/native/{source.name}" for source in SOURCES.iterdir()} <= names
