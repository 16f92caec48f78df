"""Keeps verdicts between runs, by graph, shapes, software and machine. Losing one only costs a search."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path

import msgspec

from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically
from opweave.machine.cache import cache_folder, cached_files, keep_within_bound
from opweave.machine.cores import processor
from opweave.search.request import NEARBY_FACTOR, Request, Verdict
from opweave.search.trial import Trial

_VERSION = 6
_LEAST_S = 1e-9  # A program may have no operators.


class _Stored(msgspec.Struct, kw_only=True):
    format: str = "opweave-verdict"
    version: int = _VERSION
    finalists: tuple[Trial, ...]
    curves: tuple[dict[int, float], ...]
    overheads: tuple[float, float, float]
    times_s: tuple[float, float]
    estimate_s: float  # Of the lengths that the times are for.
    is_refined: bool
    raced_s: tuple[float, float] | None


def verdict_path(request: Request, build: str) -> Path:
    context = (_VERSION, build, processor(), request.topology, request.schedule, request.memory_limit_bytes)
    digest = hashlib.sha256(repr((context, request.family)).encode())
    for graph in request.graphs:
        names = [op.type if request.family else op.signature for op in graph.ops]
        digest.update(repr([names, [(op.inputs, op.after, op.kernels) for op in graph.ops]]).encode())
    return cache_folder("plans") / f"{digest.hexdigest()[:32]}.json"


def save_verdict(path: Path, request: Request, verdict: Verdict) -> None:
    costs = verdict.costs
    stored = _Stored(
        finalists=verdict.finalists,
        curves=tuple(map(dict, costs.curves)),
        overheads=(costs.interference, costs.handoff_s, costs.switch_s),
        times_s=(verdict.step_s, verdict.profiled_s),
        estimate_s=max(request.estimate_s, _LEAST_S),
        is_refined=verdict.is_refined,
        raced_s=verdict.raced_s,
    )
    with contextlib.suppress(OpweaveError):  # A full disk must not stop training.
        write_atomically(path, msgspec.json.encode(stored))
    keep_within_bound(path.parent)


def load_verdict(path: Path, request: Request) -> Verdict | None:
    """None if there is none, or if it is damaged in any way."""
    try:
        stored = msgspec.json.decode(cached_files("plans", path.name)[0].read_bytes(), type=_Stored)
        costs = Costs(stored.curves, *stored.overheads)
        (variant,) = {trial.variant for trial in stored.finalists}
        is_sound = variant >= 0 and all(_is_sound(trial, costs, request) for trial in stored.finalists)
    except (OSError, ValueError, IndexError, msgspec.MsgspecError, OpweaveError):
        return None
    if not is_sound or min(stored.estimate_s, *stored.times_s, *stored.raced_s or ()) <= 0:
        return None
    verdict = Verdict(stored.finalists, costs, *stored.times_s, stored.is_refined, stored.raced_s)
    ratio = request.estimate_s / stored.estimate_s if request.family else 1.0
    return _scaled(verdict, ratio) if 1 / NEARBY_FACTOR < ratio < NEARBY_FACTOR else None


def _scaled(verdict: Verdict, ratio: float) -> Verdict:
    curves = tuple({threads: seconds * ratio for threads, seconds in curve.items()} for curve in verdict.costs.curves)
    raced_s = verdict.raced_s and (verdict.raced_s[0] * ratio, verdict.raced_s[1] * ratio)
    times_s = {"step_s": verdict.step_s * ratio, "profiled_s": verdict.profiled_s * ratio}
    return replace(verdict, costs=replace(verdict.costs, curves=curves), raced_s=raced_s, **times_s)  # type: ignore[arg-type]


def _is_sound(trial: Trial, costs: Costs, request: Request) -> bool:
    if trial.plan is None:
        return False
    by_op = zip(request.checked_graph(trial).whole.ops, trial.kernels, trial.runners_up, costs.curves, strict=True)
    return all(
        0 <= kernel < op.kernels and 0 <= runner_up < op.kernels and curve and min(curve) > 0
        for op, kernel, runner_up, curve in by_op
    )
