"""Lets a step settle on its second call, so that a short program reaches settled calls, and tiles."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from unittest import mock

from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.tiles import TiledChain, TiledGraph
from opweave.planners.serial import plan_serial
from opweave.planners.tiles import chains_of_rows
from opweave.rewrites import tiled_head
from opweave.search.request import Verdict
from opweave.search.trial import Trial

_ONE_IN, _TILES = 3, 4


@contextlib.contextmanager
def hurried_for(source):
    """For most seeds it only lets a small head run in tiles. Shrinking keeps the seed."""
    with mock.patch.multiple(tiled_head, LEAST_LOGITS_BYTES=0, LEAST_ROWS_IN_A_TILE=1), _with_a_verdict(source):
        yield


def _with_a_verdict(source):
    seed = re.search(r"torch\.manual_seed\((\d+)\)", source)
    if seed is None or int(seed[1]) % _ONE_IN:
        return contextlib.nullcontext()
    load = partial(_made_up_verdict, in_tiles=int(seed[1]) % 2 == 0)
    return mock.patch.multiple("opweave.search.tuner", load_verdict=load, save_verdict=lambda *_: None)


def _made_up_verdict(_, request, in_tiles):
    """The rewritten program with our own kernels, as if it had beaten eager in an earlier run."""
    variant = len(request.graphs) - 1
    ops = request.graphs[variant].ops
    costs, kernels = Costs(tuple({1: op.estimate_s} for op in ops)), tuple(op.kernels - 1 for op in ops)
    trial = Trial(plan_serial(request.problem(variant, costs)), variant, kernels, kernels)
    if in_tiles:
        with contextlib.suppress(InvalidPlanError):  # They may need more memory than the limit.
            trial = _in_tiles(request, trial, costs)
    return Verdict((trial,), costs, step_s=1e-6, profiled_s=1e-6, is_refined=True, raced_s=(1e-6, 1.0))


def _in_tiles(request, trial, costs):
    """One after the other, since the programs have one thread."""
    problem, row_ops = request.problem(trial.variant, costs), request.row_ops(trial.variant)
    tiling = tuple(TiledChain(ops, _TILES, 1) for ops, _ in chains_of_rows(problem.graph, row_ops, 1) if ops)
    kernels = tuple(row_ops[op].kernel if op in row_ops else kernel for op, kernel in enumerate(trial.kernels))
    plan = plan_serial(replace(problem, graph=TiledGraph(problem.graph, tiling).graph))
    tiled = Trial(plan, trial.variant, kernels, kernels, tiling)
    request.checked_graph(tiled)
    return tiled
