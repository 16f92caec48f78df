"""Orders of forwards and backwards in which every micro-batch follows one pattern.

Move c of micro-batch m has the key m + lag[c], and each device goes by rising key; ties go to the earlier move. Lags
never fall along the moves, so no such order can deadlock. O(n log n). The pattern is the same from first micro-batch
to last, and takes no account of when results arrive.
"""

from collections.abc import Sequence

import numpy as np


def by_lags(lags: Sequence[float], microbatches: int) -> list[int]:
    keys = np.add.outer(np.array(lags, float), np.arange(microbatches))
    skeleton: list[int] = (np.argsort(keys.ravel(), kind="stable") // microbatches).tolist()
    return skeleton


def by_leads(leads: Sequence[int], microbatches: int) -> list[int]:
    """Stage s runs leads[s] forwards, and then a backward and a forward by turns. Leads must not rise."""
    return by_lags([0] * len(leads) + [lead - 1 for lead in reversed(leads)], microbatches)
