"""What the self-check compared with eager's operators, and how far they differed."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Agreement:
    """Of the operators that one rewrite or kernel made. A difference is relative to the norm of eager's result."""

    operators: int = 0
    largest_difference: float = 0.0
    where: str = ""

    def __add__(self, other: "Agreement") -> "Agreement":
        worse = other if other.largest_difference >= self.largest_difference and other.operators else self
        return replace(worse, operators=self.operators + other.operators)


@dataclass(frozen=True)
class Mismatch:
    where: str
    difference: float | None


@dataclass
class Findings:
    """Each by the name of a rewrite or kernel."""

    close: dict[str, Agreement] = field(default_factory=dict)
    sensitive: dict[str, Agreement] = field(default_factory=dict)  # Where eager's own rounding matters as much.
    rejected: dict[str, Mismatch] = field(default_factory=dict)

    def accept(self, name: str, where: str, difference: float, is_sensitive: bool = False) -> None:
        table = self.sensitive if is_sensitive else self.close
        table[name] = table.get(name, Agreement()) + Agreement(1, difference, where)

    def reject(self, name: str, where: str, difference: float | None) -> None:
        self.rejected.setdefault(name, Mismatch(where, difference))

    @classmethod
    def joined(cls, parts: Iterable["Findings"]) -> "Findings":
        total = cls()
        for part in parts:
            total.rejected |= part.rejected
            for table, other in ((total.close, part.close), (total.sensitive, part.sensitive)):
                table.update({name: table.get(name, Agreement()) + found for name, found in other.items()})
        return total

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(sum([*self.close.values(), *self.sensitive.values()], Agreement())),
            "close": [{"name": name, **asdict(found)} for name, found in self.close.items()],
            "sensitive": [{"name": name, **asdict(found)} for name, found in self.sensitive.items()],
            "mismatches": [{"name": name, **asdict(found)} for name, found in self.rejected.items()],
        }

    def rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.close:
            found = sum(self.close.values(), Agreement())
            agreeing = "1 result agrees" if found.operators == 1 else f"{found.operators} results agree"
            rows.append(("self-check", f"{agreeing} with eager's; {_largest(found)}"))
            rows.append(("checked", ", ".join(self.close | self.sensitive)))
        if self.sensitive:
            found = sum(self.sensitive.values(), Agreement())
            text = f"{found.operators} more differ only as far as rounding moves eager's own; {_largest(found)}"
            rows.append(("ill-conditioned", text))
        for name, mismatch in self.rejected.items():
            size = "" if mismatch.difference is None else f" by {mismatch.difference:.1e}"
            rows.append(("mismatch", f"{name} differed{size} in {mismatch.where}; eager's operators run instead"))
        return rows


def _largest(found: Agreement) -> str:
    return f"the largest difference is {found.largest_difference:.1e}, in {found.where}"
