"""What `tune` found: each setting with its interval, and the winner as lines to paste."""

import json
import shlex
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType

from opweave.core.units import format_seconds
from opweave.reports.tables import plain, summary, table
from opweave.tune.scores import CONFIDENCE
from opweave.tune.search import Result
from opweave.tune.settings import DEFAULT, Setting

_BACKEND_LINE = 'model = torch.compile(model, backend="opweave")'


class TuningReport:
    def __init__(self, result: Result) -> None:
        self._result, self._scores = result, result.scores

    def _setting(self, setting: Setting) -> dict[str, Any]:
        result, scores = self._result, self._scores
        return {
            "setting": str(setting),
            "names": ["default"] * (setting == DEFAULT)
            + [name for name, own in result.names.items() if own == setting],
            "env": result.space.variables(setting),
            "step_s": scores.step_s(setting),
            "interval_s": list(scores.interval_s(setting)),
            "speedup": scores.step_s(DEFAULT) / scores.step_s(setting),
            "trials": len(scores.times_s[setting]),
        }

    @cached_property
    def facts(self) -> dict[str, Any]:
        result, seen, best = self._result, self._result.facts, self._setting(self._result.best)
        width = seen.get("width")
        return {
            "format": "opweave-tuning",
            "version": 1,
            "best": best,
            "speedup": best["speedup"],
            "trials": [
                {
                    "setting": str(setting),
                    "env": result.space.variables(setting),
                    "step_s": own.step_s,
                    "problem": own.problem,
                }
                for setting, own in result.log
            ],
            "settings": [self._setting(setting) for setting in self._scores.ranked()],
            "backend_speedup": result.backend_step_s and best["step_s"] / result.backend_step_s,
            "framework": seen.get("framework"),
            "steps": seen.get("steps"),
            "average_width": width if isinstance(width, float) else None,
            "cores": result.space.machine.cores,
            "ranks": seen.get("ranks", 1),
            "loader_workers": seen.get("loaders", 0),
            "interrupted": result.interrupted,
            "notes": [*self._notes(), *result.notes],
        }

    def _notes(self) -> list[str]:
        seen, notes = self._result.facts, []
        if "overridden" in seen:
            notes.append(
                f"The script overrides the thread count itself, by {seen['overridden']}, so threads were not tuned. "
                "Remove that to tune them."
            )
        if isinstance(seen.get("width"), str):
            notes.append(f"The width guideline was not tried: {seen['width']}.")
        if "trouble" in seen:
            notes.append(f"The probe had trouble {seen['trouble']}")
        if self._result.best.allocator not in (None, "glibc"):
            notes.append("This allocator keeps freed memory for the next step, so the process may hold more of it.")
        return notes

    @property
    def finding(self) -> str:
        best, default_s = self.facts["best"], self._scores.step_s(DEFAULT)
        start = "Interrupted. So far, " * self.facts["interrupted"]
        if self._result.best == DEFAULT:
            text = f"no setting beats the default beyond noise, so keep it: {format_seconds(default_s)}."
        else:
            times = f"{format_seconds(best['step_s'])} against {format_seconds(default_s)}"
            text = f"the best is {best['setting']}: {best['speedup']:.2f}x the default, {times}."
        return start + text if start else text[0].upper() + text[1:]

    @property
    def lines_to_paste(self) -> str:
        """They are printed apart, so that no terminal's width breaks them."""
        variables = self.facts["best"]["env"].items()
        shell = [f"export {name}={shlex.quote(value)}" for name, value in variables]
        docker = [f"ENV {name}={json.dumps(value)}".replace("$", r"\$") for name, value in variables]
        return "\n".join(["# In a shell:", *shell, "# In a Dockerfile:", *docker]) if variables else ""

    def __rich__(self) -> RenderableType:
        facts = self.facts
        rows = [
            (
                own["setting"] + f" ({', '.join(own['names'])})" * bool(own["names"]),
                format_seconds(own["step_s"]),
                " to ".join(map(format_seconds, own["interval_s"])),
                f"{own['speedup']:.2f}x",
                str(own["trials"]),
            )
            for own in facts["settings"]
        ]
        width = f", average width {facts['average_width']:.2f}" if facts["average_width"] else ""
        ranks = f" for each of {facts['ranks']} ranks" * (facts["ranks"] > 1)
        loaders = f", with {facts['loader_workers']} loader workers" * bool(facts["loader_workers"])
        lines = [
            (
                "script",
                f"{facts['framework'] or 'no known framework'}{width}; timed by {facts['steps'] or 'its whole run'}",
            ),
            ("cores", f"{facts['cores']}{ranks}{loaders}"),
        ]
        if variables := facts["best"]["env"]:
            lines.append(("winner", " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())))
        if gain := facts["backend_speedup"]:
            lines.append(("backend", f"{_BACKEND_LINE} gave {gain:.2f}x on top of that, in one trial"))
        return Group(
            plain(self.finding, "bold"),
            table(("setting", "step", f"{CONFIDENCE:.0%} interval", "speed", "trials"), rows),
            "",
            summary(lines, facts["notes"]),
        )
