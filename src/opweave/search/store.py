"""Keeps verdicts between runs, by graph, shapes, torch version and machine. Losing one only costs a search."""

import contextlib
import hashlib
from pathlib import Path

import msgspec

from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically
from opweave.core.plan import Plan
from opweave.machine.cache import cache_folder, cached_files
from opweave.machine.cores import processor
from opweave.search.race import Request, Verdict
from opweave.search.trial import Trial

_VERSION = 2


class _Stored(msgspec.Struct, kw_only=True):
    format: str = "opweave-verdict"
    version: int = _VERSION
    plan: Plan
    variant: int
    kernels: tuple[int, ...]
    curves: tuple[dict[int, float], ...]
    overheads: tuple[float, float, float]
    step_s: float | None
    eager_s: float | None


def verdict_path(request: Request, torch_version: str) -> Path:
    context = (_VERSION, torch_version, processor(), request.topology, request.schedule, request.memory_limit_bytes)
    digest = hashlib.sha256(repr(context).encode())
    for graph in request.graphs:
        digest.update(repr([(op.signature, op.inputs, op.after, op.kernels) for op in graph.ops]).encode())
    return cache_folder("plans") / f"{digest.hexdigest()[:32]}.json"


def save_verdict(path: Path, verdict: Verdict) -> None:
    trial, costs = verdict.trial, verdict.costs
    assert trial.plan is not None
    stored = _Stored(
        plan=trial.plan,
        variant=trial.variant,
        kernels=trial.kernels,
        curves=tuple(map(dict, costs.curves)),
        overheads=(costs.interference, costs.handoff_s, costs.switch_s),
        step_s=verdict.step_s,
        eager_s=verdict.eager_s,
    )
    with contextlib.suppress(OpweaveError):  # A full disk must not stop training.
        write_atomically(path, msgspec.json.encode(stored))


def load_verdict(path: Path, request: Request) -> Verdict | None:
    """None if there is none, or if it is damaged in any way."""
    try:
        stored = msgspec.json.decode(cached_files("plans", path.name)[0].read_bytes(), type=_Stored)
        costs = Costs(stored.curves, *stored.overheads)
        problem = request.problem(stored.variant, costs)
        check_plan(problem.graph, stored.plan, request.topology, problem.memory_limit_bytes)
        sound = all(
            0 <= kernel < op.kernels and curve and min(curve) > 0
            for op, kernel, curve in zip(problem.graph.ops, stored.kernels, stored.curves, strict=True)
        )
    except (OSError, ValueError, IndexError, msgspec.MsgspecError, OpweaveError):
        return None
    timed = min(stored.step_s or 0, stored.eager_s or 0) > 0
    if not sound or not timed or stored.variant < 0:
        return None
    return Verdict(Trial(stored.plan, stored.variant, stored.kernels), costs, stored.step_s, stored.eager_s)
