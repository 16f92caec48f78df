"""A case that goes wrong costs only its row."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.checkup_cases.cases import Case, Results, run_part


def python(name, code, limit_s=60):
    return Case(name, limit_s, [sys.executable, "-c", code])


def rows_in(folder):
    return {row["name"]: row for row in json.loads((folder / "checkup.json").read_text())}


def test_cases_that_crash_hang_or_raise(tmp_path):
    hanging = """if True:
        import subprocess, time
        print(subprocess.Popen(["sleep", "100"]).pid)
        def stuck(): time.sleep(100)
        stuck()
    """
    stages = [
        [python("crashes", "import ctypes; ctypes.string_at(0)"), python("hangs", hanging, limit_s=5)],
        [python("raises", "1 / 0")],
        [python("sees the earlier rows", f"assert 'raises' in open({str(tmp_path / 'checkup.md')!r}).read()")],
        [Case.calling("measures", 60, "json.loads", '{"ms": 1.5}')],
    ]
    run_part(python("probe", ""), stages, 120, results := Results(tmp_path))
    rows, table = rows_in(tmp_path), (tmp_path / "checkup.md").read_text()
    statuses = {name: row["status"] for name, row in rows.items() if row["status"] != "passed"}
    assert statuses == {"crashes": "crashed", "hangs": "timed out", "raises": "failed"} and results.has_failures
    assert rows["measures"]["figures"] == {"ms": 1.5} and len(rows) == 6
    assert all(words in table for words in ("in string_at", "in stuck", "ZeroDivisionError"))
    child = int(rows["hangs"]["output"].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_part_keeps_to_its_time(tmp_path):
    run_part(python("probe", ""), [[python("late", "")]], 0, Results(tmp_path))
    assert rows_in(tmp_path)["late"]["status"] == "not run"


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole part")
def test_without_a_gpu_every_case_says_why(tmp_path):
    script = Path(__file__).parents[1] / "checkup.py"
    subprocess.run([sys.executable, script, "--gpu", "--out", tmp_path], check=True, timeout=120)
    rows = rows_in(tmp_path).values()
    assert len(rows) > 10 and all(row["status"] == "skipped" and "CUDA" in row["reason"] for row in rows)
