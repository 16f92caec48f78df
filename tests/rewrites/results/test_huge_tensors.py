"""Generated loops over more than 2^31 elements, where an index of 32 bits would wrap."""

import psutil
import pytest
import torch

from opweave.kernels.loops.operator import header_of
from opweave.runtime.cpu.build import load_executor

COUNT = 2**31 + 2**17
MARKED = [0, 2**31 - 1, 2**31, COUNT - 1]
NEGATE_AND_COUNT = (
    "v0 = load.bool 0 dense; v1 = not.bool v0; v2 = store.bool v1 0 dense; "
    "v3 = convert.f64 v1; v4 = total.f64 v3 1 once"
)


@pytest.mark.skipif(psutil.virtual_memory().available < 3 * COUNT, reason="too little memory is free")
@pytest.mark.parametrize("rows", [1, 2**15], ids=["one row", "many rows"])
def test_every_element_is_visited_once(rows):
    load_executor()
    mask, total = torch.zeros(COUNT, dtype=torch.bool), torch.zeros(1, dtype=torch.float64)
    mask[MARKED] = True
    sizes, strides = [rows, COUNT // rows], [COUNT // rows, 0, 1, 0]
    torch.ops.opweave.call_loop([], [mask, total], header_of(NEGATE_AND_COUNT), sizes, strides, [], [], "")
    assert total == mask.count_nonzero() == COUNT - len(MARKED)
    assert not mask[MARKED].any()
