"""`tune` on real processes. Where a figure matters, the script prints it, so that no test depends on a clock."""

import itertools
import json
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from opweave.tune.runner import TrialRunner

STEPS = """
import os, subprocess, sys, time
children = [subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(200)"], start_new_session=True)]
with open(sys.argv[1], "a") as file:
    print(os.getpid(), children[0].pid, file=file)
while True:
    time.sleep(0.02)
    print("step took", 5 if "MALLOC_TOP_PAD_" in os.environ else 10, "ms")
"""
PATTERN = ("--step-pattern", r"took (?P<time>\d+)")
TRAINING = """
import os, sys, threading, time, torch
from torch import nn
torch.set_num_threads(1)

class Inception(nn.Module):  # Seven convolutions in three levels.
    def __init__(self):
        super().__init__()
        chains = ([nn.Conv2d(4, 4, 1) for _ in range(depth)] for depth in (1, 2, 3, 1))
        self.branches = nn.ModuleList(nn.Sequential(*chain) for chain in chains)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)

model = Inception()
optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model.branches[:2], model.branches[2:])]

def save():
    with open(sys.argv[1], "w") as file:
        time.sleep(2.5)
        file.write("whole")

images = torch.ones(1, 4, 5, 5).expand(10**6, -1, -1, -1)
for number, batch in enumerate(torch.utils.data.DataLoader(images, 2, num_workers=1)):
    model(batch).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    time.sleep(0.02)
    if number == 15:
        threading.Thread(target=save).start()
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (path := tmp_path / "script $HOME; `x`.py").write_text(text)
        return [sys.executable, str(path), str(tmp_path / "written.txt")]

    return write


def assert_none_left(command):
    with open(command[-1]) as file:
        pids = [int(word) for word in file.read().split()]
    for _ in range(100):
        alive = [own for own in psutil.process_iter(["status"]) if own.pid in pids and own.info["status"] != "zombie"]
        if not alive:
            break
        time.sleep(0.1)
    assert pids and not alive


def test_it_finds_the_gain_and_prints_lines_to_paste(opweave, script, tmp_path):
    printed = opweave(
        "tune", "--budget", "14s", *PATTERN, "--output", tmp_path / "out.json", "--", *(command := script(STEPS))
    )
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["speedup"] == pytest.approx(2) and result["trials"][0]["env"] == {}
    assert "export MALLOC_TOP_PAD_=67108864\n" in printed and 'ENV MALLOC_TOP_PAD_="67108864"\n' in printed
    assert_none_left(command)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupt(script, number):
    words = [sys.executable, "-m", "opweave", "tune", "--json", *PATTERN, "--", *(command := script(STEPS))]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tuner:
        assert "may write checkpoints" in tuner.stderr.readline()
        assert tuner.stderr.readline().startswith("trial 1")
        time.sleep(0.5)
        tuner.send_signal(number)
        printed = tuner.stdout.read()
    assert number == signal.SIGKILL or (json.loads(printed)["interrupted"] and tuner.returncode == 130)
    assert_none_left(command)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("raise KeyError('no ' + 'data')", "KeyError: 'no data'"),
        ("import time; time.sleep(200)", "The script hangs"),
        ("while True: pass", "The script never steps"),
    ],
)
def test_a_script_that_cannot_be_timed_is_reported_once(opweave, script, text, words):
    assert opweave("tune", "--budget", "2s", "--", *script(text), status=2).count(words) == 1


def test_a_script_that_ends_without_steps_is_timed_whole(opweave, script):
    result = json.loads(opweave("tune", "--budget", "2s", "--json", "--", *script("pass")))
    assert "never steps" in result["notes"][1] and len(result["trials"]) > 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--", "no-such-program"), "Cannot run"), (("--step-pattern", "(", "--", "x"), "not a regular")],
)
def test_bad_arguments_are_named(opweave, arguments, words):
    assert words in opweave("tune", *arguments, status=2)


def test_the_probe_sees_a_pytorch_script_and_waits_for_its_save(script, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own sitecustomize')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [*script(TRAINING)[:2], str(tmp_path / "model.pt")]
    with TrialRunner(command, tmp_path, least_s=1.0) as runner:
        outcome = runner.run({}, 100, "inspect")
    assert outcome.step_s and outcome.status is None, outcome.output
    assert "own sitecustomize" in outcome.output and (tmp_path / "model.pt").read_text() == "whole"
    facts = outcome.facts
    assert (facts["framework"], facts["loaders"], facts["width"]) == ("PyTorch", 1, pytest.approx(7 / 3))
    assert facts["steps"].startswith("optimizer") and re.fullmatch(r"set_num_threads\(\) at .*:4", facts["overridden"])


LOCKING = """
import fcntl, os, sys, time
lock = open(sys.argv[1] + ".lock", "w")
if "exclusive" in sys.argv:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
while True:
    with open(sys.argv[1], "a") as file:
        print(os.getpid(), file=file)
    time.sleep(0.01)
    print("step")
"""


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_trial_takes_turns_with_the_first_unless_they_clash(script, tmp_path, exclusive):
    command = script(LOCKING)
    flags = ["exclusive"] if exclusive else []
    with TrialRunner([*command, *flags], tmp_path, re.compile("step"), least_s=0.3) as runner:
        assert runner.run({}, 60, "inspect").step_s and runner.run({}, 60).step_s
    with open(command[-1]) as file:
        turns = len(list(itertools.groupby(file)))
    assert turns in ([2] if exclusive else range(8, 15))
    assert_none_left(command)
