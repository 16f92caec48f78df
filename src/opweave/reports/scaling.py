"""A predicted scaling curve: throughput, efficiency and the bottleneck for each number of workers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from opweave.core.decoder import Training
from opweave.core.units import format_bytes, format_number
from opweave.predict.curve import WORTH_ADDING, Curve
from opweave.predict.point import Point
from opweave.reports.figures import Band, Figure, Figures, chart, timeline_figure
from opweave.reports.origin import origin_of
from opweave.reports.tables import plain, summary, table

_BAR_WIDTH = 60


def _settings_of(training: Training) -> dict[str, Any]:
    names = "sequence_length", "precision", "tensor_parallel", "recompute", "plain_attention"
    return {name: getattr(training, name) for name in names} | training.sharding.switches


class ScalingReport:
    def __init__(self, curve: Curve, notes: list[str]) -> None:
        self.curve, self._notes = curve, notes
        self._batch = curve.batch_size
        self._unit, self._per_step = "samples/s" if self._batch else "steps/s", self._batch or 1
        if curve.training:
            self._unit, self._per_step = "tokens/s", curve.training.tokens

    @cached_property
    def facts(self) -> dict[str, Any]:
        curve, job = self.curve, self.curve.job
        notes = list(curve.notes)
        if not self._batch:
            notes.append("The batch size is unknown, so there are no samples_per_s; --batch-size gives it.")
        return {
            "format": "opweave-prediction",
            "version": 1,
            "strategy": job.strategy,
            "servers": job.servers if job.strategy.endswith("-ps") else 0,
            "accumulate": job.accumulate,
            "microbatches": job.microbatches if job.strategy == "pipeline" else None,
            "replicas": job.replicas if job.strategy == "pipeline" else None,
            "shard_optimizer": job.shard_optimizer and job.strategy == "all-reduce",
            "batch_size": self._batch,
            **(_settings_of(curve.training) if curve.training else {}),
            "alone_steps_per_s": curve.alone_steps_per_s,
            "stops_paying_at": curve.stops_paying_at,
            "points": [self._point(point) for point in curve.points],
            **origin_of(curve.source, notes + self._notes),
        }

    def _point(self, point: Point) -> dict[str, Any]:
        return {
            "workers": point.workers,
            "steps_per_s": point.steps_per_s,
            "samples_per_s": point.steps_per_s * self._batch if self._batch else None,
            "tokens_per_s": point.steps_per_s * self._per_step if self.curve.training else None,
            "step_s": point.batches_per_update / point.steps_per_s,
            "interval": list(point.interval),
            "global_batch": point.batches_per_update * self._batch if self._batch else None,
            "efficiency": point.steps_per_s / (point.workers * self.curve.alone_steps_per_s),
            "bottleneck": point.bottleneck,
            "shares": dict(point.shares),
            "linear_steps_per_s": point.workers * self.curve.one.steps_per_s,
            "queueing_steps_per_s": point.queueing_steps_per_s,
            "peak_bytes": round(point.peak_bytes),
            "fits": point.fits,
            "interpolated": point.draw is None,
        }

    def _rate(self, steps_per_s: float | None) -> str:
        return "-" if steps_per_s is None else format_number(steps_per_s * self._per_step)

    @property
    def finding(self) -> str:
        curve, last = self.curve, self.curve.points[-1]
        point = next((point for point in curve.points if point.workers == curve.stops_paying_at), last)
        gives = (
            f"{point.workers} worker{'s' * (point.workers > 1)}: {self._rate(point.steps_per_s)} {self._unit}, "
            f"{point.steps_per_s / curve.alone_steps_per_s:.1f}x one process (simulated)"
        )
        if not point.fits:
            gives += f", but it does not fit: a rank needs {format_bytes(point.peak_bytes)}"
        if curve.stops_paying_at:
            return f"{curve.job.strategy} stops paying at {gives}. Beyond that, the bottleneck is {last.bottleneck}."
        still = "still gains at" if len(curve.points) > 1 else "on"
        return f"{curve.job.strategy} {still} {gives}. The bottleneck is {last.bottleneck}."

    def _chart(self, shown: list[dict[str, Any]]) -> Text:
        most, chart = max(point["steps_per_s"] for point in shown), Text()
        scale = _BAR_WIDTH / min(max(point["linear_steps_per_s"] for point in shown), 1.5 * most) if most else 0
        scale = min(scale, _BAR_WIDTH / most)
        for point in shown:
            own, linear = (min(round(point[key] * scale), _BAR_WIDTH) for key in ("steps_per_s", "linear_steps_per_s"))
            chart.append(f"{point['workers']:>7} ").append("#" * own, "blue").append(
                "." * (linear - own) + "\n", "bright_black"
            )
        return chart.append(f"{'':7} # predicted, . linear scaling")

    def _figures(self) -> Iterator[Figure | None]:
        points, batch = self.facts["points"], self._per_step

        def line(key: str) -> dict[float, float]:
            return {point["workers"]: point[key] * batch for point in points if point[key] is not None}

        low, high = ({point["workers"]: point["interval"][side] * batch for point in points} for side in (0, 1))
        references = {"linear scaling": line("linear_steps_per_s"), "no overlap": line("queueing_steps_per_s")}
        yield chart(
            "Throughput (simulated)",
            ("workers", self._unit),
            {"predicted": line("steps_per_s")},
            references,
            (low, high),
        )
        if (last := self.curve.points[-1]).draw:
            yield timeline_figure(
                Band(f"simulated, {last.workers} worker{'s' * (last.workers > 1)}", last.draw().folded(last.paces))
            )

    def __rich__(self) -> RenderableType:
        shown = [point for point in self.facts["points"] if not point["interpolated"]]
        rows = [
            (
                str(point["workers"]),
                self._rate(point["steps_per_s"]),
                "-".join(map(self._rate, point["interval"])),
                f"{point['efficiency']:.0%}",
                format_bytes(point["peak_bytes"]) + ("" if point["fits"] else ", too much"),
                "the same" if place and point["bottleneck"] == shown[place - 1]["bottleneck"] else point["bottleneck"],
            )
            for place, point in enumerate(shown)
        ]
        notes = [f"A worker pays if it adds {WORTH_ADDING:.0%} of what the first one gives.", *self.facts["notes"]]
        return Group(
            plain(self.finding, "bold"),
            table(("workers", self._unit, "interval", "efficiency", "memory", "bottleneck"), rows),
            "",
            summary([], notes),
            "",
            Figures(self._figures, [self._chart(shown)]),
        )
