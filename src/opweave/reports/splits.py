"""The ranked ways to split a language model, each with its settings for the tools that run it."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType

from opweave.core.units import format_bytes, format_number, format_seconds
from opweave.formats.records import Source
from opweave.predict.decoder.splits import HEADROOM, Split
from opweave.reports.advice import dropped_facts, dropped_rows, rank_by_cost
from opweave.reports.figures import Band, Figure, Figures, timeline_figure
from opweave.reports.launch import torchrun_for
from opweave.reports.origin import origin_of
from opweave.reports.split_settings import megatron_flags, torchtitan_flags
from opweave.reports.tables import plain, summary, table

_SHOWN, _LISTED = 10, 100
_NOTES = (
    "opweave does not itself run tensor parallelism, ZeRO 2 and 3, or pipelines on GPUs. Add the settings to a job of "
    "Megatron-LM or torchtitan that describes the same model.",
    f"Of two splits within 2%, the simpler comes first. Each leaves {HEADROOM:.0%} of a GPU's memory free.",
)


def _title(split: Split) -> str:
    training = split.training
    sizes = {"tensor": training.tensor_parallel, "pipeline": split.stages, "data": split.replicas}
    parts = [" x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one GPU"]
    if training.sharding:
        parts.append(f"ZeRO {int(training.sharding)}")
    if training.recompute:
        parts.append("recomputing")
    return ", ".join(parts)


def _facts_of(split: Split) -> dict[str, Any]:
    training, job, point = split.training, split.job, split.point
    prices = [device.price_per_hour for device in split.devices]
    cost = None if None in prices else sum(filter(None, prices)) / 3600 / split.samples_per_s * 1e6
    return {
        "strategy": job.strategy,
        "workers": point.workers,
        "tensor_parallel": training.tensor_parallel,
        "stages": split.stages,
        "replicas": split.replicas,
        "batch_size": training.batch_size,
        "microbatches": job.microbatches if job.strategy == "pipeline" else None,
        "accumulate": job.accumulate,
        "schedule": job.schedule if job.strategy == "pipeline" else None,
        **training.sharding.switches,
        "recompute": training.recompute,
        "global_batch": point.batches_per_update * training.batch_size,
        "steps_per_s": point.steps_per_s,
        "interval": list(point.interval),
        "samples_per_s": split.samples_per_s,
        "tokens_per_s": point.steps_per_s * training.tokens,
        "step_s": split.step_s,
        "peak_bytes": round(point.peak_bytes),
        "peak_bytes_by_stage": list(map(round, point.memory_bytes[:: point.workers // split.stages])),
        "cost_per_million_samples": cost,
        "cost_per_million_steps": cost and cost * training.batch_size,
        "cost_rank": None,
        "bottleneck": point.bottleneck,
        "changes": [],
        "runs_in_opweave": False,
        "megatron": megatron_flags(split),
        "torchtitan": torchtitan_flags(split),
        "code": f"# Use Megatron-LM, with {megatron_flags(split)}",
        "command": torchrun_for(list(Counter(device.host for device in split.devices).values())),
    }


class SplitsReport:
    def __init__(
        self, source: Source, splits: list[Split], dropped: dict[tuple[str, str], list[int]], notes: list[str]
    ) -> None:
        self._source, self._splits, self._dropped, self._notes = source, splits[:_LISTED], dropped, notes
        self.winner = splits[0]

    @cached_property
    def facts(self) -> dict[str, Any]:
        options = list(map(_facts_of, self._splits))
        rank_by_cost(options, "cost_per_million_samples")
        return {
            "format": "opweave-advice",
            "version": 1,
            "options": options,
            "dropped": dropped_facts(self._dropped),
            **origin_of(self._source, [*self._notes, *_NOTES]),
        }

    @property
    def finding(self) -> str:
        best = self.facts["options"][0]
        return (
            f"The best split is {_title(self.winner)}, with micro-batches of {best['batch_size']}: "
            f"{format_number(best['tokens_per_s'])} tokens/s, and {format_bytes(best['peak_bytes'])} on each GPU "
            "(simulated)."
        )

    def _figures(self) -> Iterator[Figure | None]:
        if draw := self.winner.point.draw:
            yield timeline_figure(Band("the first split, simulated", draw()))

    def __rich__(self) -> RenderableType:
        options, tokens = self.facts["options"], self.winner.training.tokens
        best = options[0]
        low, high = (format_number(rate * tokens) for rate in best["interval"])
        rows = [
            ("step", f"{format_seconds(best['step_s'])} for {best['global_batch']:,} sequences"),
            ("interval", f"{low} to {high} tokens/s"),
            ("Megatron", best["megatron"]),
            ("torchtitan", best["torchtitan"] or "It has no such split."),
            ("command", best["command"]),
        ]
        if (cost := best["cost_per_million_samples"]) is not None:
            rows.append(
                ("cost", f"{format_number(1000 * cost / self.winner.training.sequence_length)} a billion tokens")
            )
        firsts: dict[str, dict[str, Any]] = {}  # Each split stands once, with its best micro-batch.
        for split, option in zip(self._splits, options, strict=True):
            firsts.setdefault(_title(split), option)
        cells = [
            (
                title,
                str(option["workers"]),
                str(option["batch_size"]),
                format_number(option["tokens_per_s"]),
                format_bytes(option["peak_bytes"]),
            )
            for title, option in firsts.items()
        ]
        return Group(
            plain(self.finding, "bold"),
            summary(rows),
            "",
            table(("split", "GPUs", "micro-batch", "tokens/s", "memory"), cells[:_SHOWN]),
            "",
            summary(dropped_rows(self.facts["dropped"]), self.facts["notes"]),
            Figures(self._figures),
        )
