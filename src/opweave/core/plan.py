"""Where each operator runs, and in what order."""

from dataclasses import dataclass

from opweave.core.topology import Lane


@dataclass(frozen=True, slots=True)
class Plan:
    """Each core serves its operators in the sequence `order`. `lanes` is indexed by operator."""

    order: tuple[int, ...]
    lanes: tuple[Lane, ...]
    made_by: str
    holds: tuple[tuple[int, int], ...] = ()  # (earlier, later): extra edges that keep memory within its limit.
