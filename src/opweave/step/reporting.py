"""Gathers the facts of a report from a step or from regions."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opweave.reports.report import Report
from opweave.reports.self_check import Findings
from opweave.search.trial import EAGER, Standing
from opweave.step.ledger import Ledger
from opweave.step.shapes import ShapeTable

if TYPE_CHECKING:
    from opweave.runtime.cpu.runner import CpuRunner
    from opweave.step.region import Region

_EAGER_WON = "plain eager won the race"
_RARE_SHAPES = "shapes that have not recurred often enough to be worth a plan"


class Summary(NamedTuple):
    """What a route, or a model's regions, have to report."""

    runners: Sequence["CpuRunner"] = ()  # Those of the latest call.
    standing: Standing | None = None
    tables: Sequence[ShapeTable[Any]] = ()
    reasons: Sequence[str] = ()  # Why parts ran eagerly.


def step_report(
    summary: Summary, ledger: Ledger, model: torch.nn.Module, schedule: str, settled: bool, findings: Findings
) -> Report:
    report = _report_of(summary, schedule, settled, ledger.calls, ledger.scheduled_fraction, findings)
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return replace(
        report,
        one_off_s=max(ledger.setup_s - ledger.setup_calls * report.eager_s, 0.0) if report.eager_s else None,
        batch_size=ledger.batch_size,
        accumulate=ledger.accumulate,
        tensor_names=tuple(name for name, _ in tensors),
        between_calls_s=median(ledger.between_calls_s) if ledger.between_calls_s else None,
    )


def regions_report(regions: Sequence["Region"]) -> Report:
    """Each region counts once, by its latest call. Time spent in Dynamo and between regions is not seen."""
    runners = [region.runner for region in regions if region.runner]
    summary = Summary(
        runners=runners,
        standing=_total_of([runner.standing() for runner in runners if runner.winner]),
        tables=[region.cache.table for region in regions],
        reasons=[reason for region in regions for reason in region.fallbacks],
    )
    busiest = max(regions, key=lambda region: region.cache.table.calls, default=None)
    scheduled_ops = sum(region.scheduled_ops for region in regions)
    report = _report_of(
        summary,
        schedule=busiest.context.settings.schedule if busiest else "auto",
        settled=busiest is not None and busiest.settled,
        calls=busiest.cache.table.calls if busiest else 0,
        scheduled_fraction=scheduled_ops / max(scheduled_ops + sum(region.eager_ops for region in regions), 1),
        findings=Findings.joined(region.context.self_check.findings for region in regions),
    )
    one_off_s = sum(region.setup_s for region in regions) if report.eager_s else None
    return replace(report, one_off_s=one_off_s, covers="the captured regions")


def _report_of(
    summary: Summary, schedule: str, settled: bool, calls: int, scheduled_fraction: float, findings: Findings
) -> Report:
    runners, standing, tables, _ = summary
    reasons = list(summary.reasons)
    if standing.eager_won if standing else any(runner.winner is EAGER for runner in runners):
        reasons.append(_EAGER_WON)
    if any(table.skipped for table in tables):
        reasons.append(_RARE_SHAPES)
    lookups = sum(table.calls for table in tables)
    return Report(
        runs=tuple(filter(None, (runner.latest_run() for runner in runners))),
        schedule=schedule,
        settled=settled,
        calls=calls,
        eager_s=standing.eager_s if standing else None,
        step_s=standing.step_s if standing else None,
        one_off_s=None,
        scheduled_fraction=scheduled_fraction,
        hit_rate=sum(table.hits for table in tables) / lookups if lookups else None,
        from_cache=bool(runners) and all(runner.tuner.from_cache for runner in runners),
        ran_eagerly=tuple(dict.fromkeys(reasons)),
        findings=findings,
    )


def _total_of(standings: Sequence[Standing | None]) -> Standing | None:
    known = [standing for standing in standings if standing]
    if not known or len(known) < len(standings):
        return None
    eager_s, step_s, eager_won = zip(*known, strict=True)
    return Standing(sum(eager_s), sum(step_s), any(eager_won))
