"""Gathers the facts of a report from a step or from regions."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import median
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from opweave.capture.errors import OPTIMIZER
from opweave.formats.records import FileMemory
from opweave.jit.account import Account, Estimate
from opweave.jit.ledger import Ledger
from opweave.jit.shapes import ShapeTable
from opweave.reports.audits import Audits
from opweave.reports.captures import Captures
from opweave.reports.report import Report
from opweave.reports.run import ChangingSizes
from opweave.reports.self_check import Findings
from opweave.search.trial import Standing

if TYPE_CHECKING:
    from opweave.jit.captured_graph import CapturedGraph
    from opweave.jit.region import Region
    from opweave.runtime.cpu.runner import CpuRunner

_EAGER_WON = "plain eager won the race"
_RARE_SHAPES = "shapes that have not recurred often enough to be worth a plan"


class Summary(NamedTuple):
    """What a route, or a model's regions, have to report."""

    runners: Sequence["CpuRunner"] = ()  # Those of the latest call.
    standing: Standing | None = None
    tables: Sequence[ShapeTable[Any]] = ()
    reasons: Sequence[str] = ()  # Why parts ran eagerly.
    costs_s: Mapping[str, float] = MappingProxyType({})  # By reason, where the time spent eagerly is known.
    eager_won: bool = False  # In the race of one of the graphs.

    @classmethod
    def of_graphs(
        cls, graphs: Sequence["CapturedGraph"], active: Sequence["CapturedGraph"], standing: Standing | None
    ) -> "Summary":
        """`active` are those of the latest call."""
        costs_s: dict[str, float] = {}
        for graph in graphs:
            for reason, seconds in graph.fallbacks.items():
                costs_s[reason] = costs_s.get(reason, 0.0) + seconds
        runners: list[Any] = [graph.runner for graph in active if graph.runner and not graph.context.gpu]
        reasons = [reason for graph in active for reason in graph.fallbacks]
        tables = [form.cache.table for graph in graphs for form in graph.forms]
        return cls(runners, standing, tables, reasons, costs_s, any(graph.eager_won for graph in active))


def step_report(summary: Summary, ledger: Ledger, schedule: str, settled: bool, findings: Findings) -> Report:
    report = _report_of(summary, schedule, settled, ledger.calls, ledger.scheduled_fraction, findings)
    report = _with_accounts(report, ledger.accounts.values())
    return replace(
        report,
        one_off_s=max(ledger.setup_s - ledger.setup_calls * report.eager_s, 0.0) if report.eager_s else None,
        measured_step_s=median(ledger.settled_calls_s) if ledger.settled_calls_s else None,
        batch_size=ledger.batch_size,
        accumulate=ledger.accumulate,
        between_calls_s=median(ledger.between_calls_s) if ledger.between_calls_s else None,
    )


def regions_report(all_regions: Sequence["Region"]) -> Report:
    """Time that is spent in Dynamo's guards and between regions is not seen."""
    # Graphs for earlier shapes or modes linger; the latest pass is all that ran since its last region's previous turn.
    since = max(all_regions, key=lambda region: region.called_at).called_before if all_regions else 0.0
    regions = [region for region in all_regions if region.called_at > since]
    standings = [region.referee.standing() for region in regions if region.referee and region.settled]
    summary = Summary.of_graphs(regions, regions, _total_of(standings))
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
    report = _with_accounts(report, [region.account for region in all_regions])
    audits = Audits.joined(region.context.audits for region in all_regions)
    return replace(
        report, one_off_s=one_off_s, audits=audits, captures=captures_of(all_regions), covers="the captured regions"
    )


def changing_sizes(
    graphs: Sequence["CapturedGraph"], latest: Sequence["CpuRunner"], ledger: Ledger
) -> ChangingSizes | None:
    """None unless the calls are whole, and have run with several shapes."""
    if len(latest) != 1:
        return None

    def purpose(runner: "CpuRunner") -> object:
        graph = runner.request.graphs[0]
        return [weight.name for weight in graph.weights], {op.phase for op in graph.ops}

    entries = (entry for graph in graphs for form in graph.forms for entry in form.cache.entries())
    runners = [runner for entry in entries if (runner := entry.runners.get(None))]
    alike = [runner for runner in runners if purpose(runner) == purpose(latest[0])]
    if len({runner.request.graphs[0].ordinary_peak_bytes for runner in alike}) < 2 and not latest[0].lengths:
        return None
    growths = {runner: runner.activation_growth() for runner in alike}
    for runner in sorted(alike, key=lambda each: -each.request.graphs[0].activation_bytes * growths[each]):
        if run := runner.latest_run():
            return ChangingSizes(run, growths[runner], list(ledger.settled_calls_s) or [run.timeline.makespan_s])
    return None


def captures_of(graphs: Sequence["CapturedGraph"]) -> Captures:
    loaded = sum(graph.traced.is_loaded for graph in graphs)
    reasons = dict.fromkeys(graph.traced.why_not_stored for graph in graphs)
    return Captures(
        len(graphs) - loaded, loaded, list(filter(None, reasons)), sum(graph.traced.copied_blocks for graph in graphs)
    )


def memory_of(model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> FileMemory:
    def size_bytes(tensors: Iterable[Any]) -> int:
        dense = (item for item in tensors if torch.is_tensor(item) and item.layout is torch.strided)
        return sum(tensor.nbytes for tensor in dense if not is_lazy(tensor))

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and not is_lazy(parameter)]
    states = [state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict)]
    return FileMemory(
        parameters=sum(parameter.numel() for parameter in trained),
        weight_bytes=size_bytes((*model.parameters(), *model.buffers())),
        gradient_bytes=size_bytes(trained),
        optimizer_bytes=size_bytes(value for state in states for value in state.values()),
        activation_bytes=0,
    )


def _with_accounts(report: Report, accounts: Collection[Account]) -> Report:
    amounts = [account.saved() for account in accounts]
    saved = None if None in amounts else reduce(Estimate.plus, filter(None, amounts), Estimate())
    return replace(
        report,
        saved_s=saved and saved.seconds,
        saved_s_interval=saved and (saved.low_s, saved.high_s),
        graphs=tuple(account.row() for account in sorted(accounts, key=lambda account: -account.calls)),
    )


def _report_of(
    summary: Summary, schedule: str, settled: bool, calls: int, scheduled_fraction: float, findings: Findings
) -> Report:
    runners, standing, tables, _, costs_s, eager_won = summary
    reasons = list(summary.reasons)
    if standing.eager_won if standing else eager_won:
        reasons.append(_EAGER_WON)
    if any(table.skipped for table in tables):
        reasons.append(_RARE_SHAPES)
    # A reason without a measured cost holds for the whole call, unless it is the optimizer's.
    reasons.sort(key=lambda reason: -costs_s.get(reason, 0.0 if reason.startswith(OPTIMIZER) else math.inf))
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
        eager_costs_s=costs_s,
        findings=findings,
    )


def _total_of(standings: Sequence[Standing | None]) -> Standing | None:
    known = [standing for standing in standings if standing]
    if not known or len(known) < len(standings):
        return None
    eager_s, step_s, eager_won, _ = zip(*known, strict=True)
    return Standing(sum(eager_s), sum(step_s), any(eager_won))
