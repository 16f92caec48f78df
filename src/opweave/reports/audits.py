"""Which captured graphs were compared with the user's own function, and what came of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Audits:
    passed: int = 0
    mismatches: list[str] = field(default_factory=list)  # What differed, for each graph that now runs eagerly.
    skipped: list[str] = field(default_factory=list)  # Each reason once.

    @classmethod
    def joined(cls, parts: Iterable["Audits"]) -> "Audits":
        whole = cls()
        for part in parts:
            whole.passed += part.passed
            whole.mismatches += part.mismatches
            whole.skipped += [reason for reason in part.skipped if reason not in whole.skipped]
        return whole

    def skip(self, reason: str) -> None:
        if reason not in self.skipped:
            self.skipped.append(reason)

    def rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.passed:
            graphs = "1 graph" if self.passed == 1 else f"{self.passed} graphs"
            rows.append(("audit", f"{graphs} gave the same results and effects as your own code"))
        return rows + [("not audited", reason) for reason in self.skipped]
