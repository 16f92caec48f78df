"""Programs in tiles against eager. Guard bytes lie between the buffers."""

import json
from dataclasses import replace

import pytest
import torch
from recorded import record
from torch import nn
from torch.nn import functional as F
from twins import Twins

from opweave.capture.dependencies import graph_of
from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.tiles import TiledChain, TiledGraph, check_tiling
from opweave.core.topology import Topology
from opweave.planners.problem import Problem
from opweave.planners.tiles import tiled_plans
from opweave.rewrites.kernels import kernels_for
from opweave.rewrites.loops.fusion import generate_loops
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram
from opweave.runtime.cpu.rows import row_ops_of
from opweave.search import search, tuner


@pytest.fixture(autouse=True)
def guard_bytes(monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path / "debug"))


def layers(x, weight, row):
    for _ in range(3):
        x = F.linear(x, weight, row).tanh()
    return x.square().mean()


def block(x, weight, row):
    first, second = F.linear(F.layer_norm(x, row.shape, row), weight).chunk(2, 1)
    return x + F.linear(F.silu(first) * second, weight[:, : len(row) // 2])


def overwriting(x, weight, row):
    y = x @ weight
    z = y.sigmoid() @ weight
    y.add_(z)
    return (y @ weight).relu_()


FUNCTIONS = {
    "layers": layers,
    "a block": block,
    "in place": overwriting,
    "centred columns": lambda x, weight, row: ((y := (x @ weight).tanh()) - y.mean(0)) @ weight,
    "shifted rows": lambda x, weight, row: ((y := (x @ weight).tanh())[1:] * y[:-1]) @ weight,
    "rows against rows": lambda x, weight, row: ((y := (x @ weight).tanh()) @ y[:50].T).softmax(1),
    "a batch": lambda x, weight, row: ((y := x.view(-1, 4, 8).tanh()) @ y.mT).softmax(-1) @ y,
}


def prepared(function, rows, cores):
    operands = [torch.randn(rows, 32), torch.randn(32, 32) / 6, torch.randn(32)]
    program, inputs, expected = record(function, [operand.requires_grad_() for operand in operands])
    program = generate_loops(program)
    kernels = list(map(kernels_for, program.instructions))
    graph = graph_of(program, list(map(len, kernels)), gate_backward=False)
    problem = Problem(graph, Costs(tuple({1: op.estimate_s} for op in graph.ops)), Topology.flat(cores), 1 << 40)
    return program, kernels, problem, row_ops_of(program, graph, kernels), inputs, expected


@pytest.mark.parametrize(("rows", "cores"), [(67, 2), (130, 3), (9001, 2), (257, 8)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_eagers(name, rows, cores):
    program, kernels, problem, row_ops, inputs, expected = prepared(FUNCTIONS[name], rows, cores)
    plans = list(tiled_plans(problem, row_ops))
    assert plans
    for _, tiling, plan in plans:
        chosen = [row_ops[op].kernel if op in row_ops else 0 for op in range(len(kernels))]
        check_tiling(problem.graph, row_ops, tiling, chosen)
        tiled = TiledGraph(problem.graph, tiling)
        check_plan(tiled.graph, plan, problem.topology)
        loaded = LoadedPlan(LoadedProgram(program, kernels), tiled, plan, chosen, problem.topology)
        for _ in range(3):
            found = loaded.run([tensor.detach().clone() for tensor in inputs], interruptible=False)
            for own, wanted in zip(found, expected, strict=True):
                torch.testing.assert_close(own, wanted.detach(), rtol=1e-4, atol=2e-5 * wanted.abs().max().item())


def test_large_chains_also_get_tiles_that_fit_the_cache():
    _, _, problem, row_ops, _, _ = prepared(layers, 9001, 2)
    assert [tiling[0].tiles for _, tiling, _ in tiled_plans(problem, row_ops)] == [2, 4]


def test_the_checker_refuses_a_chain_that_needs_other_rows():
    _, kernels, problem, row_ops, _, _ = prepared(FUNCTIONS["shifted rows"], 67, 2)
    chosen = [row_ops[op].kernel if op in row_ops else 0 for op in range(len(kernels))]
    with pytest.raises(InvalidPlanError, match="needs all rows"):
        check_tiling(problem.graph, row_ops, (TiledChain((0, 1, 2), 2, 2),), chosen)


@pytest.mark.parametrize("route", ["step", "backend"])
def test_a_step_trains_in_tiles_on_changing_lengths(route, monkeypatch, tmp_path):
    def search_and_take_tiles(request):
        verdict = yield from search.search(request)
        trial = request.trials_in_tiles(verdict.trial, verdict.costs)[-1]
        return replace(verdict, finalists=(trial,), is_refined=True)

    monkeypatch.setattr(tuner, "search", search_and_take_tiles)
    monkeypatch.setattr("opweave.search.request._WORTH_RACING", 1e9)
    model = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 3))
    options = {"threads": 2, "strict": True} if route == "step" else {}
    twins = Twins(
        model,
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        route=route,
        tolerance={"rtol": 1e-3, "atol": 1e-5},
        **options,
    )
    for call in range(45):
        rows = 40 + call * 7 % 31
        twins(torch.randn(rows, 6), torch.randint(3, (rows,)))
    twins.assert_alike()
    assert any("tile 1 of chain" in path.read_text() for path in tmp_path.rglob("plan.txt"))
    twins.report().save_profile(tmp_path / "profile.json")
    assert "/tiles" not in json.dumps(json.loads((tmp_path / "profile.json").read_text()))
