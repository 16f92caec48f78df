"""Whole training steps under `opweave.compile`, against eager."""

import pytest
from steps import CompiledTwins, Evaluation, Gan, Gin, Pinn, Sac, Vae

pytestmark = pytest.mark.usefixtures("in_float64")


@pytest.mark.parametrize("kind", [Sac, Gan, Pinn, Vae, Evaluation, Gin])
def test_a_hundred_calls_are_eagers_and_scheduled(kind):
    twins = CompiledTwins(kind())
    for _ in range(10):
        twins.train(10)
    facts = twins.facts
    assert facts["scheduled_fraction"] == 1, twins.step.report()
    assert facts["ran_eagerly"] == []
    assert facts["hit_rate"] > 0.9
    assert facts["settled"]
    assert sum(row["calls"] for row in facts["graphs"]) == facts["calls"] == 100
