import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/parallel.md").read_text(), re.DOTALL)[1]
NEVER_CLOSED = EXAMPLE.replace("Pipeline(microbatches=4)) as step:", "DataParallel(defer_updates=True))\nif True:")


@pytest.mark.parametrize(
    ("code", "words"),
    [(EXAMPLE, "Pipeline (auto), rank 0 of 2"), (NEVER_CLOSED.replace("with opweave", "step = opweave"), "deferred")],
    ids=["the guide's example", "ending with updates in flight"],
)
def test_a_script_runs_under_torchrun(code, words, tmp_path):
    (tmp_path / "train.py").write_text(code)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", str(tmp_path / "train.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            output, errors = job.communicate(timeout=150)
        finally:
            job.terminate()  # torchrun then ends its ranks.
    assert job.returncode == 0, errors
    assert words in output
    assert "Traceback" not in errors
