"""The ranked ways to train on a cluster, each with its line of code and its command."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType

from opweave.core.units import format_bytes, format_number
from opweave.predict.options import TIE, Option
from opweave.predict.step import WorkerStep
from opweave.reports.figures import Band, Figure, Figures, chart, timeline_figure
from opweave.reports.launch import Inputs, caveats_of, code_of, command_of, export_command_of, ranks_of
from opweave.reports.origin import origin_of
from opweave.reports.tables import first_and_last, plain, summary, table

_SHOWN = 12


def _command_rows(command: str) -> list[tuple[str, str]]:
    """Two lines that a shell reads as one, so that a narrow terminal does not break a long command."""
    first, flag, rest = command.partition("--node-rank")
    return [("command", first + "\\"), ("", flag + rest)] if flag else [("command", command)]


def _title(option: dict[str, Any]) -> str:
    parts = [option["strategy"]]
    if option["defer_updates"]:
        parts.append("deferred")
    if option["shard_optimizer"]:
        parts.append("sharded")
    if option["replicas"] > 1:
        parts.append(f"{option['replicas']} replicas")
    if option["recomputed"]:
        parts.append("recomputing")
    if option["schedule"] not in (None, "auto"):
        parts.append(option["schedule"])
    if servers := option["servers"]:
        parts.append("1 server" if servers == 1 else f"{servers} servers")
    return ", ".join(parts)


def _variant(option: dict[str, Any]) -> tuple[object, ...]:
    return option["strategy"], option["defer_updates"], option["shard_optimizer"], option["replicas"] > 1


def _ranks_table(ranks: list[dict[str, Any]]) -> RenderableType:
    def holding(rank: dict[str, Any]) -> str:
        if (layers := rank["layers"]) is None:
            return "the weights and optimizer state" if rank["role"] == "server" else "the whole model"
        return ", ".join(first_and_last(layers, 4, "{} more".format))

    rows = [
        [str(rank["rank"]), str(rank["node"]), rank["device"], format_bytes(rank["peak_bytes"]), holding(rank)]
        for rank in ranks
    ]
    return table(
        ("rank", "node", "device", "memory", "holds"), first_and_last(rows, _SHOWN, lambda more: [f"{more} more"])
    )


def rank_by_cost(options: list[dict[str, Any]], key: str) -> None:
    priced = (option for option in options if option[key] is not None)
    for rank, option in enumerate(sorted(priced, key=lambda option: option[key]), 1):
        option["cost_rank"] = rank


def dropped_facts(dropped: dict[tuple[str, str], list[int]]) -> list[dict[str, Any]]:
    return [{"strategy": key[0], "workers": counts, "reason": key[1]} for key, counts in dropped.items()]


def dropped_rows(dropped: list[dict[str, Any]]) -> list[tuple[str, str]]:
    return [
        ("dropped", f"{item['strategy']} on {', '.join(map(str, item['workers']))}: {item['reason']}")
        for item in dropped[:_SHOWN]
    ]


class AdviceReport:
    def __init__(
        self,
        step: WorkerStep,
        options: list[Option],
        dropped: dict[tuple[str, str], list[int]],
        notes: list[str],
        inputs: Inputs,
    ) -> None:
        self._inputs = inputs
        self._step = step
        self._options = options
        self._dropped = dropped
        self._notes = notes
        self.winner = options[0]

    @cached_property
    def facts(self) -> dict[str, Any]:
        options = [self._option(option) for option in self._options]
        rank_by_cost(options, "cost_per_million_steps")
        notes = [*self._step.notes, *self._notes, *caveats_of(self.winner)]
        if not self._step.can_defer_updates:
            notes.append("The profiled step clips or scales its gradients, so its updates cannot be deferred.")
        if any(option["schedule"] == "1f1b" for option in options):
            notes.append(
                "Pipeline schedules and deferred updates were planned for the fastest and the largest count of "
                "workers only; --workers picks others."
            )
        if not self._step.batch_size:
            notes.append("The batch size is unknown, so rates count profiled batches; --batch-size gives it.")
        if any(option.step.scale != 1 for option in self._options):
            notes.append(
                "Where a call's batch is smaller than the profiled one, times are scaled in proportion: optimistic."
            )
        return {
            "format": "opweave-advice",
            "version": 1,
            "options": options,
            "dropped": dropped_facts(self._dropped),
            **origin_of(self._step.workload.file.source, notes),
        }

    def _option(self, option: Option) -> dict[str, Any]:
        job, schedule = option.job, option.point.schedule
        profiled = self._step.batch_size
        own = option.step.batch_size
        price, rate = option.price_per_hour, option.profiled_batches_per_s
        cost = None if price is None else price / 3600 / rate * 1e6
        return {
            "strategy": job.strategy,
            "workers": option.point.workers,
            "servers": len(option.devices) - option.point.workers,
            "defer_updates": job.defer_updates,
            "schedule": job.schedule if job.strategy == "pipeline" else None,
            "shard_optimizer": job.shard_optimizer,
            "replicas": job.replicas,
            "recomputed": 1 - option.step.kept,
            "steps_per_s": rate,
            "interval": list(option.interval),
            "samples_per_s": rate * profiled if profiled else None,
            "batch_per_call": own * job.microbatches if own else None,
            "global_batch": own * option.point.batches_per_update if own else None,
            "peak_bytes": round(option.point.peak_bytes),
            "cost_per_million_steps": cost,
            "cost_per_million_samples": cost / profiled if cost is not None and profiled else None,
            "cost_rank": None,
            "bottleneck": option.point.bottleneck,
            "changes": list(option.changes),
            "devices": [device.name for device in option.devices],
            "ranks": ranks_of(option),
            "runs_in_opweave": option.is_opweaves,
            "code": code_of(option, self._inputs),
            "export_command": export_command_of(option, self._inputs),
            "actions": schedule and [[action.name for action in own] for own in schedule.actions],
            "device_map": dict(option.device_map) or None,
            "command": command_of(option),
        }

    def _described(self, option: dict[str, Any]) -> str:
        rate = f"{format_number(option['samples_per_s'] or option['steps_per_s'])} {self._unit}/s"
        return f"{_title(option)} on {option['workers']} worker{'s' * (option['workers'] > 1)}: {rate}"

    @property
    def _unit(self) -> str:
        return "samples" if self._step.batch_size else "steps"

    @property
    def finding(self) -> str:
        first, *others = self.facts["options"]
        if faster := [other for other in others if other["steps_per_s"] > first["steps_per_s"]]:
            why = "gain under 2% and are less simple"
            if any(
                other["steps_per_s"] > TIE * first["steps_per_s"] or other["changes"] != first["changes"]
                for other in faster
            ):
                why = "change the mathematics, and gain less than their interval"
            return f"The best is {self._described(first)} (simulated). Faster options {why}."
        return f"The fastest is {self._described(first)} (simulated)."

    def _figures(self) -> Iterator[Figure | None]:
        lines: dict[str, dict[float, float]] = {}
        for option in sorted(self.facts["options"], key=lambda option: -option["steps_per_s"]):
            own = lines.setdefault(option["strategy"] + ", deferred" * option["defer_updates"], {})
            own.setdefault(option["workers"], option["samples_per_s"] or option["steps_per_s"])
        yield chart("The best option of each strategy (simulated)", ("workers", f"{self._unit}/s"), lines)
        if draw := self.winner.point.draw:
            yield timeline_figure(Band("the first option, simulated", draw().folded(self.winner.point.paces)))

    def __rich__(self) -> RenderableType:
        options, cost = self.facts["options"], f"cost_per_million_{self._unit}"
        best, batch = options[0], options[0]["batch_per_call"]
        rows = [("code", best["code"]), *_command_rows(best["command"])]
        rows += [("batch", f"{batch:,} in each call")] if batch else []
        rows += [("changes", change) for change in best["changes"]]
        same = next((option for option in options if not option["changes"]), best)
        if same is not best:
            rows.append(("unchanged", f"The fastest with the same mathematics is {self._described(same)}."))
        cheapest = sorted((option for option in options if option["cost_rank"]), key=lambda option: option["cost_rank"])
        if cheapest:
            rows.append(
                ("cheapest", f"{self._described(cheapest[0])}, at {format_number(cheapest[0][cost])} a million")
            )
        firsts = {_variant(option): option for option in reversed(options)}.values()
        shown = [
            option for place, option in enumerate(options) if place < _SHOWN // 2 or option in (*firsts, *cheapest[:1])
        ]
        cells = [
            (
                _title(option),
                str(option["workers"]),
                format_number(option["samples_per_s"] or option["steps_per_s"]),
                format_bytes(option["peak_bytes"]),
                "-" if option[cost] is None else f"{format_number(option[cost])} (#{option['cost_rank']})",
                ", ".join(change.partition(":")[0] for change in option["changes"]),
            )
            for option in shown
        ]
        return Group(
            plain(self.finding, "bold"),
            summary(rows),
            "",
            table(("option", "workers", f"{self._unit}/s", "memory", "cost a million", "changes"), cells),
            "",
            _ranks_table(best["ranks"]),
            "",
            summary(dropped_rows(self.facts["dropped"]), self.facts["notes"]),
            Figures(self._figures),
        )
