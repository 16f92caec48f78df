import json
import os
import time

import msgspec
import psutil
import pytest
import torch
from manual import ROOT
from torch import nn
from twins import Lambda, Twins, adam, classify, settle, small_batch, small_network

import opweave
from opweave.core.costs import Costs
from opweave.core.topology import Core, Topology
from opweave.formats.read import read_graph
from opweave.planners.width import plan_pools
from opweave.search.trial import Trial


def two_branches(width):
    def branch():
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))

    return Lambda(lambda m, x: (m.left(x) * m.right(x)).mean(), left=branch(), right=branch())


def use_pools(monkeypatch, count):
    def search(request):
        graph = request.graphs[0]
        plan = plan_pools(request.problem(0, Costs(tuple({1: op.estimate_s} for op in graph.ops))), count, "pools")
        trial = Trial(plan, 0, (0,) * len(graph.ops))
        while True:
            yield trial

    monkeypatch.setattr("opweave.search.tuner.search", search)


@pytest.mark.parametrize("threads", [2, 4])
def test_a_trace_shows_operators_overlapping(threads, tmp_path, monkeypatch):
    use_pools(monkeypatch, 2)
    twins = Twins(two_branches(512), lambda model, x: model(x), threads=threads, memory_limit="1GiB")
    twins.train(3, lambda: [torch.randn(512, 512, dtype=torch.float64)]).step.save_trace(tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    products = [event for event in events if "mm" in event["args"]["type"]]
    assert {event["args"]["threads"] for event in events} == {threads // 2}
    assert any(a["tid"] != b["tid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"] for a in products for b in products)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_teams_are_pinned_apart_and_the_caller_is_left_alone(monkeypatch):
    mask, threads = os.sched_getaffinity(0), torch.get_num_threads()
    a, b = sorted(mask)[:2]
    topology = Topology((Core((a,)), Core((a,)), Core((b,), node=1), Core((b,), node=1)), pinned=True)
    monkeypatch.setattr("opweave.runtime.context.choose_topology", lambda *_: topology)
    use_pools(monkeypatch, 2)
    twins = Twins(two_branches(256), lambda model, x: model(x))
    twins.train(3, lambda: [torch.randn(256, 256, dtype=torch.float64)])
    masks = [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()]
    assert masks.count({a}) >= 2 and masks.count({b}) >= 2
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == (mask, threads)
    running = psutil.Process().num_threads()
    twins.step.close()
    assert psutil.Process().num_threads() <= running - 2
    with pytest.raises(opweave.OpweaveError, match="closed"):
        twins.step(torch.zeros(1))


def test_a_warm_cache_needs_no_profile():
    counts = [settle(Twins(small_network()).step) for _ in range(2)]
    assert counts[0] > 10
    assert counts[1] == 2  # One call records the graph.


def test_the_report(tmp_path):
    model = nn.ModuleDict({"<b>[red]": nn.Linear(6, 3000), "head": nn.Linear(3000, 3)}).double()
    step = opweave.TrainStep(model, adam(model), lambda m, x, y: classify(m["head"], m["<b>[red]"](x), y), strict=True)
    assert "Nothing has run" in str(step.report())
    with pytest.raises(opweave.OpweaveError, match="no step has run scheduled"):
        step.save_trace(tmp_path / "trace.json")
    began = time.perf_counter()
    settle(step)
    settling_s = time.perf_counter() - began
    step(*small_batch())
    facts = json.loads(json.dumps(step.report().to_dict()))
    assert facts["speedup"] == pytest.approx(facts["eager_s"] / facts["step_s"])
    assert 0 < facts["one_off_s"] < settling_s
    assert 0 < facts["critical_path_s"] <= facts["makespan_s"]
    assert 0 < facts["core_use"] <= 1
    assert {"<b>[red]", "head"} <= {row["module"] for row in facts["costliest"]} | {
        op.layer for op in step.report().runs[0].graph.ops
    }
    assert "<b>[red]" in str(step.report())
    step.report().save(tmp_path / "report.html")
    assert "&lt;b&gt;[red]" in (tmp_path / "report.html").read_text()
    with pytest.raises(opweave.OpweaveError, match="Cannot write"):
        step.save_profile(tmp_path / "missing" / "profile.json")


def test_the_profile_is_a_whole_graph(tmp_path):
    twins = Twins(small_network())
    settle(twins.step)
    for _ in range(4):
        twins.step(*small_batch())
    twins.step.save_profile(tmp_path / "profile.json")
    profile = json.loads((tmp_path / "profile.json").read_text())
    ops = {op["name"]: op for op in profile["ops"]}
    assert (profile["format"], profile["version"], profile["profile"]["batch_size"]) == ("opweave-graph", 1, 5)
    assert len(ops) == len(profile["ops"])
    assert all(source in ops for op in ops.values() for source in op.get("inputs", []) + op.get("after", []))
    assert sum(op.get("parameter_bytes", 0) for op in ops.values()) == 8 * (6 * 8 + 8 + 8 * 3 + 3)
    products = sorted((op["layer"], op["phase"]) for op in ops.values() if "mm" in op["type"])
    assert products == [
        ("0", "forward"),
        ("0", "weight_grad"),
        ("3", "forward"),
        ("3", "input_grad"),
        ("3", "weight_grad"),
    ]
    assert sum(op["phase"] == "update" for op in ops.values()) == 4
    weights = [(item["name"], ops[item["gradient"]]["phase"]) for item in profile["profile"]["weights"]]
    assert weights == [(name, "weight_grad") for name in ("0.weight", "0.bias", "3.weight", "3.bias")]
    assert {len(op["samples_s"]) for op in ops.values()} == {len(profile["profile"]["calls_s"])} != {0}
    sample = read_graph(ROOT / "tests/samples/profile-with-steps-v1.json").file
    sample = json.loads(msgspec.json.encode(sample))
    assert {key for op in sample["ops"] for key in op} == {key for op in ops.values() for key in op}
