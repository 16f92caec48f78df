"""Where a step's graphs came from: Dynamo, or the cache."""

from dataclasses import dataclass, field


@dataclass
class Captures:
    traced: int = 0
    loaded: int = 0
    not_stored: list[str] = field(default_factory=list)  # Each reason once.
    copied_blocks: int = 0  # Calls of modules that a trace copied from an earlier one.

    def rows(self) -> list[tuple[str, str]]:
        rows = [("graphs", f"{self.traced} traced, {self.loaded} from the cache")] if self.traced or self.loaded else []
        return rows + [("traced in every run", reason) for reason in self.not_stored]
