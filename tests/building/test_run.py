"""`opweave run` against `python`, each in a process of its own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

OPWEAVE = Path(sys.executable).with_name("opweave")
TESTS = str(Path(__file__).parents[1])
SURROUNDINGS = """
import atexit, sys
print(__name__, __file__, __spec__ and __spec__.name, __package__, sys.argv, sys.path)
print(sorted(globals()), "torch" in sys.modules)
print(input())
atexit.register(lambda: print(sorted(vars(sys.modules["__main__"]))))
"""
TRAINING = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)).double()
optimizer = torch.optim.Adam(model.parameters())
def train(calls, model=model):
    for _ in range(calls):
        optimizer.zero_grad()
        model(torch.randint(5, (3,))).sum().backward()
        optimizer.step()
"""


def outcome(command, folder):
    done = subprocess.run(command, cwd=folder, input="typed", capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout, done.stderr


def assert_as_python(folder, *arguments):
    expected = outcome([sys.executable, *arguments], folder)
    assert outcome([OPWEAVE, "run", "--quiet", *arguments], folder) == expected
    return expected


@pytest.mark.parametrize(
    "target", [["jobs/train.py"], ["-m", "jobs.train"], ["jobs"]], ids=["file", "module", "folder"]
)
def test_the_script_finds_itself_as_under_python(target, tmp_path):
    (tmp_path / "jobs").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "jobs" / name).write_text(SURROUNDINGS)
    status, printed, _ = assert_as_python(tmp_path, *target, "--quiet", "--html", "-m", "--", "x")
    assert status == 0 and "False\ntyped" in printed


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("import sys; sys.exit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def (", 1),
        ("import os, signal, time\nos.kill(os.getpid(), signal.SIGINT); time.sleep(9)", -signal.SIGINT),
        (TRAINING + "train(2); model(torch.tensor([9]))", 1),
    ],
    ids=["exit", "exit with text", "error", "syntax", "Ctrl-C", "in a module"],
)
def test_it_ends_as_under_python(script, status, tmp_path):
    (tmp_path / "train.py").write_text(script)
    assert assert_as_python(tmp_path, "train.py")[0] == status


@pytest.mark.parametrize("name", ["statistics", "resource"])
def test_a_file_may_hide_one_of_pythons_modules(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("")
    (tmp_path / "train.py").write_text("import torch; print(torch.nn.Linear(1, 1)(torch.ones(1)).shape)")
    assert assert_as_python(tmp_path, "train.py")[0] == 0


def test_a_missing_script_is_one_error(tmp_path):
    assert outcome([OPWEAVE, "run", "no.py"], tmp_path) == (
        2,
        "",
        "opweave: Cannot run no.py: there is no such file.\n",
    )


def without_waiting(lines):
    start = f"import sys; sys.path.append({TESTS!r})\nfrom generator.eager_bets import constants_without_waiting\n"
    return f"{start}{TRAINING}\nwith constants_without_waiting():\n    {lines}\n"


def test_the_summary_and_the_files_come_at_the_end(tmp_path):
    (tmp_path / "train.py").write_text(without_waiting("train(9); import os; os.chdir('/')"))
    status, printed, notes = outcome([OPWEAVE, "run", "--html", "r.html", "--output", "r.json", "train.py"], tmp_path)
    assert (status, printed) == (0, "") and "opweave: Sped up: Sequential" in notes
    facts = json.loads((tmp_path / "r.json").read_text())
    assert facts["scheduled_fraction"] == 1 and facts["saved_s_interval"][0] <= facts["saved_s"]
    assert "Sequential" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(("ending", "is_remembered"), [("pass", True), ("raise KeyboardInterrupt", False)])
def test_only_a_run_that_reaches_its_end_is_remembered(ending, is_remembered, tmp_path):
    spy = "from opweave.api.auto.job import Job; Job.remember_run = lambda _: print('remembered')"
    (tmp_path / "train.py").write_text(f"import torch\n{spy}\n{ending}\n")
    assert ("remembered" in outcome([OPWEAVE, "run", "train.py"], tmp_path)[1]) == is_remembered


def test_a_notebook_redefines_its_model_and_goes_on_after_an_error(tmp_path):
    definition = "class Model(nn.Sequential):\n    def forward(self, x): return super().forward(x) * {}"
    cells = [
        TRAINING,
        definition.format(2),
        "train(9, Model(*model))",
        "Model(*model)(torch.tensor([9]))",
        definition.format(-3),
        "train(9, Model(*model))",
        "print([round(weight.sum().item(), 9) for weight in model.parameters()])",
    ]
    (tmp_path / "notebook.py").write_text(f"""
import contextlib, sys
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
sys.path.append({TESTS!r})
from generator.eager_bets import constants_without_waiting, opweave
config = Config(HistoryManager=Config(enabled=False))
shell = InteractiveShell.instance(config=config, ipython_dir=".", colors="nocolor", xmode="Minimal")
with constants_without_waiting():
    for cell in [*sys.argv[1:], *{cells!r}]:
        shell.run_cell(cell)
print(opweave.report().to_dict()["scheduled_fraction"], file=sys.stderr)
""")
    status, expected, _ = outcome([sys.executable, "notebook.py", "pass"], tmp_path)
    assert status == 0 and "IndexError" in expected
    found = outcome([sys.executable, "notebook.py", "import opweave; _ = opweave.enable()"], tmp_path)
    assert found == (0, expected, "1.0\n")


def test_disable_leaves_no_patch_behind(tmp_path):
    script = f"""{TRAINING}
import sys, opweave
sys.path.append({TESTS!r})
from generator.eager_bets import enabled_without_waiting
train(1)
def functions():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in ("torch", "random")]
    classes = [item for module in modules for item in vars(module).values() if type(item) is type]
    owners = [(owner, dict(vars(owner))) for owner in (*modules, *classes)]
    found = {{(owner, name): item for owner, own in owners for name, item in own.items()}}
    return {{key: item for key, item in found.items() if item is None or callable(item)}}
before, finders = functions(), list(sys.meta_path)
with enabled_without_waiting():
    train(9)
after = functions()
assert opweave.report().to_dict()["scheduled_fraction"] == 1 and sys.meta_path == finders
changed = [key for key, item in before.items() if after.get(key, key) is not item]
print([(owner.__name__, name) for owner, name in changed if callable(before[owner, name]) or owner is nn.Module])
"""
    (tmp_path / "train.py").write_text(script)
    assert outcome([sys.executable, "train.py"], tmp_path)[:2] == (0, "[]\n")


def test_ddp_under_torchrun_gives_eagers_weights(tmp_path):
    lines = (
        "torch.distributed.init_process_group('gloo'); rank = torch.distributed.get_rank(); torch.manual_seed(rank); "
        "train(9, nn.parallel.DistributedDataParallel(model)); "
        "torch.save(model.state_dict(), f'{sys.argv[1]}{rank}.pt')"
    )
    (tmp_path / "train.py").write_text(without_waiting(lines))
    torchrun = [OPWEAVE.with_name("torchrun"), "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    assert outcome([*torchrun, "train.py", "eager"], tmp_path)[0] == 0
    status, _, notes = outcome([*torchrun, "-m", "opweave", "run", "train.py", "ours"], tmp_path)
    assert status == 0 and notes.count("opweave: Sped up: Sequential") == 1
    for rank in (0, 1):
        torch.testing.assert_close(*(torch.load(tmp_path / f"{way}{rank}.pt") for way in ("ours", "eager")))
