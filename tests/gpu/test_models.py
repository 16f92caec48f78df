"""The benchmark's architectures, in float64."""

import pytest
from gpu_twins import train_both


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("inception", "serial"),
        ("inception", "auto"),
        *((name, "multi-stream") for name in ("ncf", "lstm", "inception", "mobilenet", "resnet50", "densenet")),
    ],
)
def test_a_graph_gives_eagers_results_and_draws(name, schedule, small_workload):
    workload = small_workload(name)
    facts = train_both(workload.model, workload.loss_fn, workload.make_batch, schedule, calls=48)
    assert facts["cuda_graph"], facts
    assert schedule == "auto" or (facts["ops_on_second_stream"] > 0) == (schedule == "multi-stream")
