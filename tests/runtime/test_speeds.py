import pytest

from opweave.runtime.comm.speeds import speeds_from


def test_a_rank_is_slow_only_if_it_clearly_and_usually_is():
    assert speeds_from([[1.0, 1.2], [1.25, 1.0]], profiled_s=1.0) == ()
    assert speeds_from([[1.0, 3.0], [1.0, 1.1], [1.0, 1.0]], profiled_s=1.0) == ()
    assert speeds_from([[2.0, 4.0, 2.2]], profiled_s=1.0) == pytest.approx((0.5, 0.25, 0.5))
