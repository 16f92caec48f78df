import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from manual import blocks, commands

_, EXAMPLE = blocks("docs/parallel.md", "python")
NEVER_CLOSED = EXAMPLE.replace("Pipeline(microbatches=4)) as step:", "DataParallel(defer_updates=True))\nif True:")
USERS_OWN = """
import torch, opweave
from torch import nn

model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4))
optimizer = torch.optim.AdamW(model.parameters())
loader = [(torch.randn(256, 32), torch.randint(4, (256,))) for _ in range(60)]

def loss_fn(model, x, y):
    return nn.functional.cross_entropy(model(x), y)
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_two_ranks(code):
    Path("train.py").write_text(code)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            output, errors = job.communicate(timeout=150)
        finally:
            job.terminate()  # torchrun then ends its ranks.
    assert job.returncode == 0, errors
    assert "Traceback" not in errors
    return output


@pytest.mark.parametrize(
    ("code", "words"),
    [(EXAMPLE, "Pipeline (auto), rank 0 of 2"), (NEVER_CLOSED.replace("with opweave", "step = opweave"), "deferred")],
    ids=["the guide's example", "ending with updates in flight"],
)
def test_a_script_runs_under_torchrun(code, words):
    assert words in on_two_ranks(code)


def test_the_readmes_walk_from_one_process_to_two_ranks(opweave, capsys):
    loop, function, saving = blocks("README.md", "python")
    Path("alone.py").write_text(USERS_OWN + loop + saving + function)
    names = runpy.run_path("alone.py", run_name="__main__")
    for batch in names["loader"][:5]:
        names["train"](*batch)
    assert names["train"].report().to_dict()["scheduled_fraction"] == 1
    assert "so far against eager" in capsys.readouterr().out
    Path("cluster.toml").write_text(*blocks("README.md", "toml"))
    predicted, advised = (json.loads(opweave(*command, "--json")) for command in commands("README.md"))
    assert [point["workers"] for point in predicted["points"]] == list(range(1, 17))
    assert all("Timeline" in Path(name).read_text() for name in ("report.html", "scaling.html"))
    code = next(option["code"] for option in advised["options"] if option["strategy"] == "all-reduce")
    output = on_two_ranks(USERS_OWN + code + "\n" + loop.partition("\n")[2] + saving)
    assert "rank 0 of 2" in output and "rank 1 of 2" in output
    assert "simulated, as planned" in Path("report.html").read_text()
