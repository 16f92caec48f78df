"""Gathers the facts of a report from a step or from regions."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from opweave.reports.report import Report
from opweave.reports.self_check import Findings
from opweave.search.trial import EAGER
from opweave.step.call import Call
from opweave.step.eager import EagerGradients
from opweave.step.engine import Engine
from opweave.step.scheduled import Scheduled
from opweave.step.shapes import ShapeTable

if TYPE_CHECKING:
    from opweave.step.region import Region

_EAGER_WON = "plain eager won the race"
_RARE_SHAPES = "shapes that have not recurred often enough to be worth a plan"


class History:
    def __init__(self, accumulate: int) -> None:
        self.accumulate = accumulate
        self.batch_size: int | None = None
        self.calls = self.setup_calls = 0
        self.setup_s = self.scheduled_fraction = 0.0
        self.between_calls_s: deque[float] = deque(maxlen=32)
        self._ended = 0.0

    def add(self, call: Call, began: float, ended: float, setting_up: bool) -> None:
        if self.calls:
            self.between_calls_s.append(began - self._ended)
        self.calls, self._ended = self.calls + 1, ended
        if setting_up:
            self.setup_s, self.setup_calls = self.setup_s + ended - began, self.setup_calls + 1
        self.scheduled_fraction = call.scheduled_ops / max(call.scheduled_ops + call.eager_ops, 1)


def step_report(
    gradients: EagerGradients, engine: Engine, history: History, reasons: list[str], updates: Findings
) -> Report:
    regions = gradients.active_regions
    programs = [gradients.latest] if gradients.latest else [region.scheduled for region in regions if region.scheduled]
    eager_s, step_s = _raced_s(programs)
    eager_won = any(program.settled and program.tuner.trial is EAGER for program in programs)
    if gradients.duel.decided:
        (eager_s, step_s), eager_won = gradients.duel.times_s(), gradients.duel.eager_is_next
    elif not gradients.latest:
        eager_s = step_s = None
    tables = [catalogue.table for catalogue in gradients.catalogues()]
    reasons = [*engine.fallbacks, *(reason for region in regions for reason in region.fallbacks), *reasons]
    model = gradients.model
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return Report(
        runs=tuple(filter(None, (program.latest_run() for program in programs))),
        schedule=engine.settings.schedule,
        settled=gradients.settled,
        calls=history.calls,
        eager_s=eager_s,
        step_s=eager_s if eager_won else step_s,
        one_off_s=max(history.setup_s - history.setup_calls * eager_s, 0.0) if eager_s else None,
        scheduled_fraction=history.scheduled_fraction,
        hit_rate=_hit_rate(tables),
        from_cache=bool(programs) and all(program.tuner.from_cache for program in programs),
        ran_eagerly=_all_reasons(reasons, eager_won, tables),
        findings=Findings.joined([engine.self_check.findings, updates]),
        batch_size=history.batch_size,
        accumulate=history.accumulate,
        tensor_names=tuple(name for name, _ in tensors),
        between_calls_s=median(history.between_calls_s) if history.between_calls_s else None,
    )


def regions_report(regions: Sequence["Region"]) -> Report:
    """Each region counts once, by its latest call. Time spent in Dynamo and between regions is not seen."""
    programs = [region.scheduled for region in regions if region.scheduled]
    eager_s, step_s = _raced_s([program for program in programs if program.settled])
    scheduled_ops = sum(region.scheduled.size for region in regions if region.ran_scheduled and region.scheduled)
    eager_ops = sum(region.breaks + (0 if region.ran_scheduled else region.traced.size) for region in regions)
    tables = [region.shapes.table for region in regions]
    eager_won = any(program.settled and program.tuner.trial is EAGER for program in programs)
    reasons = [reason for region in regions for reason in region.fallbacks]
    return Report(
        runs=tuple(filter(None, (program.latest_run() for program in programs))),
        schedule=regions[0].engine.settings.schedule if regions else "auto",
        settled=bool(regions) and max(regions, key=lambda region: region.shapes.table.calls).settled,
        calls=max((table.calls for table in tables), default=0),
        eager_s=eager_s,
        step_s=step_s,
        one_off_s=sum(region.setup_s for region in regions) if eager_s else None,
        scheduled_fraction=scheduled_ops / max(scheduled_ops + eager_ops, 1),
        hit_rate=_hit_rate(tables),
        from_cache=bool(programs) and all(program.tuner.from_cache for program in programs),
        ran_eagerly=_all_reasons(reasons, eager_won, tables),
        findings=Findings.joined(region.engine.self_check.findings for region in regions),
        covers="the captured regions",
    )


def _raced_s(programs: Sequence[Scheduled]) -> tuple[float | None, float | None]:
    eager_s = step_s = 0.0
    for program in programs:
        verdict = program.tuner.verdict
        if verdict is None or verdict.eager_s is None or verdict.step_s is None:
            return None, None
        eager_s += verdict.eager_s
        step_s += verdict.eager_s if program.tuner.trial is EAGER else verdict.step_s
    return eager_s or None, step_s or None


def _hit_rate(tables: Sequence[ShapeTable[Any]]) -> float | None:
    calls = sum(table.calls for table in tables)
    return sum(table.hits for table in tables) / calls if calls else None


def _all_reasons(reasons: list[str], eager_won: bool, tables: Sequence[ShapeTable[Any]]) -> tuple[str, ...]:
    rare = any(table.skipped for table in tables)
    return tuple(dict.fromkeys([*reasons, *[_EAGER_WON] * eager_won, *[_RARE_SHAPES] * rare]))
