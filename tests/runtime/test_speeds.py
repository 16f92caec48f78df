import pytest

from opweave.runtime.comm.speeds import speeds_from


def test_a_rank_is_slow_only_if_it_is_in_every_window():
    assert speeds_from([[1.0, 1.2], [1.25, 1.0]], profiled_s=1.0) == ()
    assert speeds_from([[1.0, 2.0], [1.0, 1.1]], profiled_s=1.0) == ()
    assert speeds_from([[2.0, 4.0, 2.2], [2.0, 4.4, 2.1]], profiled_s=1.0) == pytest.approx((0.5, 0.25, 0.5))
