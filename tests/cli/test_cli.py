import json
import subprocess
import sys

import pytest


def opweave(*arguments):
    return subprocess.run([sys.executable, "-m", "opweave", *arguments], capture_output=True, text=True, timeout=170)


@pytest.mark.usefixtures("cache")
def test_demo_learns_as_eager_does(tmp_path):
    result = opweave("demo", "--steps", "50", "--json", "--trace", str(tmp_path / "trace.json"))
    facts = json.loads(result.stdout)
    assert facts["loss"] < 0.7 * facts["first_loss"]
    assert facts["loss"] == pytest.approx(facts["eager_loss"], rel=0.01)
    assert "speedup" in facts
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > 100


def test_a_bad_path_is_refused_before_training(tmp_path):
    result = opweave("demo", "--html", str(tmp_path / "missing" / "report.html"))
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "report.html" in result.stderr


def test_help_does_not_import_torch():
    code = "import sys, opweave.cli.main; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
