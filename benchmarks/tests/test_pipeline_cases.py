"""`opweave pipeline` on the Zero Bubble paper's cases, and against PyTorch's ZBV schedule."""

import pytest

from benchmarks.prediction.pipeline_plans import Case, pytorch_zbv_csv, read_cases


@pytest.fixture
def write(tmp_path):
    def written(text, name="layers.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


@pytest.mark.parametrize("row", range(7))
def test_the_zero_bubble_table(data, plan, write, row):
    case = read_cases(data / "zero-bubble/profiled_times_and_bubble_rates.csv")[row]
    table = write(case.table(1))
    assert f"{plan(table, *case.flags(1), '--schedule', '1f1b')['bubble']:.4f}" == case.row["bubble_1f1b"]
    for room in (1, 2):
        facts = plan(table, *case.flags(room))
        assert round(facts["bubble"], 4) <= float(case.row[f"bubble_zb_{room}p"])
        assert max(facts["peak_saved_bytes"]) <= room * case.devices * case.saved_bytes


@pytest.mark.parametrize("row", [0, 3, 6])
def test_auto_beats_pytorchs_zbv_at_equal_memory(data, plan, write, row):
    beats_zbv(plan, write, read_cases(data / "zero-bubble/zbv_profiled_times.csv")[row])


@pytest.mark.parametrize(("microbatches", "times_us"), [(48, (10000, 9800, 9200)), (72, (10000, 11000, 11000))])
def test_auto_beats_zbv_with_long_weight_gradients_too(plan, write, microbatches, times_us):
    beats_zbv(plan, write, Case(24, microbatches, times_us, 700, 9, 4, {}))


def beats_zbv(plan, write, case):
    table, order = write(case.table(2)), write(pytorch_zbv_csv(case.devices, case.microbatches), "zbv.csv")
    ours, theirs = plan(table, *case.flags(2)), plan(table, *case.flags(2), "--score", order)
    assert ours["span_s"] < theirs["span_s"] * 0.9999
    assert max(ours["peak_saved_bytes"]) <= max(theirs["peak_saved_bytes"])
