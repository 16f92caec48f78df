"""Under OPWEAVE_REPRODUCIBLE=1, two runs agree bit for bit, whatever the clock and the cache say."""

import itertools
import json
import random
import subprocess
import sys
import time

import pytest
import torch
from programs import run
from three_ways import stepper
from torch import nn
from twins import PlainLoop, adam, classify, small_network

import opweave
from opweave.capture.dynamo.faithful import patience

CALLS = 36


@pytest.fixture(autouse=True)
def reproducible(monkeypatch):
    monkeypatch.setenv("OPWEAVE_REPRODUCIBLE", "1")


def use_a_wild_clock(monkeypatch, most_s):
    draw = random.Random(most_s).random
    ticks = itertools.accumulate(most_s * draw() ** 4 + 1e-9 for _ in itertools.count())
    monkeypatch.setattr(time, "perf_counter", ticks.__next__)


def trained(workload, route):
    model, optimizer = workload.model, adam(workload.model)
    if route == "eager":
        step = PlainLoop(model, optimizer, workload.loss_fn)
    else:
        step = stepper(route, model, optimizer, workload.loss_fn)
    losses = [step(*workload.make_batch()).detach() for _ in range(CALLS)]
    return (losses, model.state_dict()), step


@pytest.mark.parametrize("route", ["step", "compile", "backend"])
@pytest.mark.parametrize("name", ["resnet50", "gpt2", "lstm"])
def test_two_runs_agree_with_our_rewrites_whatever_the_clock(name, route, monkeypatch, small_workload):
    def no_timing(*_):
        raise AssertionError("a timing was used")

    monkeypatch.setattr("opweave.search.tuner.search", no_timing)
    monkeypatch.setattr("opweave.search.referee.Race", no_timing)
    endings = []
    for most_s in (1e-6, 1.0):  # The second run has the first one's cache.
        torch.compiler.reset()
        patience._watches.clear()  # As in a new process.
        torch.manual_seed(0)
        use_a_wild_clock(monkeypatch, most_s)
        ending, step = trained(workload := small_workload(name), route)
        facts = (opweave.report(workload.model) if route == "backend" else step.report()).to_dict()
        assert facts["scheduled_fraction"] > 0.9 and "generated loops" in facts["rewrites"]
        endings.append(ending)
    torch.testing.assert_close(*endings, rtol=0, atol=0)


def test_deterministic_mode_still_gives_eagers_bits(small_workload):
    endings = []
    torch.use_deterministic_algorithms(True)
    try:
        for route in ("eager", "step"):
            torch.manual_seed(0)
            endings.append(trained(small_workload("gpt2"), route)[0])
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*endings, rtol=0, atol=0)


def test_repeated_indices_are_added_in_order_in_eager_code_too():
    model = small_network()
    opweave.TrainStep(model, adam(model), classify)
    indices, terms = torch.randint(3, (400_000,)), torch.randn(400_000)
    in_order = torch.zeros(3).index_add_(0, indices, terms)
    assert torch.equal(torch.zeros(3).index_put_((indices,), terms, accumulate=True), in_order)
    assert torch.equal(torch.zeros(3).put_(indices, terms, accumulate=True), in_order)


UNCHANGED = """
import hashlib, json, sys, time
opweave.enable()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.GELU(), torch.nn.Linear(300, 9))
optimizer = torch.optim.AdamW(model.parameters())
for call in range(60):
    time.sleep({pause_s})
    optimizer.zero_grad()
    model(torch.randn(64 + call % 3, 200))[torch.randint(64, (9000,))].square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
bits = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
print(json.dumps([hashlib.sha256(bits).hexdigest(), opweave.report().to_dict()]))
"""


def test_an_unchanged_script_repeats_however_long_it_takes():
    (first, report), (second, _) = (json.loads(run(UNCHANGED.format(pause_s=pause_s))[0]) for pause_s in (0, 0.06))
    assert first == second and report["scheduled_fraction"] > 0.9


def test_the_summary_claims_no_saving(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch, opweave\n" + UNCHANGED.format(pause_s=0))
    ran = subprocess.run([sys.executable, "-m", "opweave", "run", script], capture_output=True, text=True, timeout=150)
    assert "eager was not timed. Scheduled: Sequential." in ran.stderr and "saved" not in ran.stderr.lower()


def test_another_value_is_named(monkeypatch):
    monkeypatch.setenv("OPWEAVE_REPRODUCIBLE", "yes")
    with pytest.raises(opweave.OpweaveError, match="OPWEAVE_REPRODUCIBLE must be 1 or 0, not 'yes'"):
        opweave.compile(nn.Linear(2, 2))
