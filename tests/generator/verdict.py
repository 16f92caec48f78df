"""How one program fared through one front end."""

from dataclasses import dataclass

NATIVE_CALLS_TO_COUNT = 3


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    kind: str | None = None  # Of the failure: the aspect that differs, "refusal", "crash" or "hang".
    call: int | None = None  # Of the failure.
    flaw: str | None = None  # Of the program itself: eager could not run it.
    native_calls: int = 0  # Counted only as far as `is_scheduled` needs.
    reasons: tuple[str, ...] = ()  # Why something ran eagerly.
    is_cut_short: bool = False  # Rounding changed its course, so its later calls were not compared.

    @property
    def is_scheduled(self):
        return self.native_calls >= NATIVE_CALLS_TO_COUNT
