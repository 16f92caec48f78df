"""Predictions against closed forms. Layers take 10 ms forward and 20 ms backward; the link carries 100 MB/s."""

import json

import numpy as np
import pytest

from opweave.core.graph import Graph, Op, Weight
from opweave.planners.parameter_server import forward_pieces, pull_order, spread_weights
from opweave.predict.baselines import mean_value_analysis


@pytest.fixture
def predict(opweave, tmp_path):
    def run(sizes_mb, strategy, workers, *flags, link=("--bandwidth", "100MB/s")):
        rows = "".join(f"layer{number},10,0,20,{size * 1e6:.0f}\n" for number, size in enumerate(sizes_mb))
        (path := tmp_path / "layers.csv").write_text(
            f"name,forward_ms,input_grad_ms,weight_grad_ms,parameter_bytes\n{rows}"
        )
        return json.loads(
            opweave("predict", path, "--strategy", strategy, "--workers", workers, "--json", *link, *flags)
        )

    return run


def periods_ms(result):
    return [1e3 * point["workers"] / point["steps_per_s"] for point in result["points"]]


def test_one_worker_overlaps_all_but_the_first_pull_and_the_last_push(predict):
    assert periods_ms(predict([0.5] * 4, "async-ps", 1)) == pytest.approx([5 + 120 + 5])
    assert periods_ms(predict([0.5] * 4, "async-ps", 1, "--order", "reverse")) == pytest.approx([20 + 120 + 5])
    assert periods_ms(predict([0.5] * 4, "async-ps", 1, "--latency", "1ms", "--loading", "7ms")) == pytest.approx([141])
    assert periods_ms(predict([0.5] * 4, "async-ps", 1, "--accumulate", 3)) == pytest.approx([(10 + 360) / 3])


def test_flow_control_holds_back_the_rest_of_the_first_tensor(predict):
    """The second tensor goes before it, so the first layer starts after 15 ms instead of 10."""
    whole, windowed = (
        periods_ms(predict([1, 0.5], "async-ps", 1, *flags)) for flags in ((), ("--flow-control", "0.5MB"))
    )
    assert (whole, windowed) == (pytest.approx([10 + 60 + 10]), pytest.approx([15 + 60 + 10]))


def test_with_nothing_to_overlap_it_is_the_queueing_network(predict):
    for point in predict([2], "async-ps", "1-3")["points"]:
        expected = mean_value_analysis(point["workers"], 0.03, [0.02, 0.02])
        assert point["queueing_steps_per_s"] == pytest.approx(expected)
        assert point["steps_per_s"] == pytest.approx(expected, rel=0.1)
        assert point["interval"][0] <= point["steps_per_s"] <= point["interval"][1]
    assert mean_value_analysis(2, 0.0, [1.0, 1.0]) == pytest.approx(2 / 3)


def test_the_servers_link_caps_the_curve_and_a_second_server_doubles_it(predict):
    result = predict([1] * 4, "async-ps", "1,2,4,8,16,400", "--batch-size", 32)
    first, *_, crowded, last = result["points"]
    assert 22 < crowded["steps_per_s"] < 24.8 < last["steps_per_s"] <= 25
    assert (last["samples_per_s"], last["global_batch"]) == (32 * last["steps_per_s"], 32)
    assert "compute" in first["bottleneck"] and "server's link" in last["bottleneck"]
    assert result["stops_paying_at"] == 4 and first["efficiency"] == pytest.approx(120 / 140)
    for flags, rate in (((), 50), (("--whole-tensors",), 100 / 3)):
        assert predict([3, 1], "async-ps", 400, "--servers", 2, *flags)["points"][0]["steps_per_s"] == pytest.approx(
            rate, rel=0.01
        )


def test_synchronous_workers_share_the_link_in_both_directions(predict):
    result = predict([2], "sync-ps", "1-3", "--batch-size", 8)
    assert periods_ms(result) == pytest.approx([30 + 40 * workers for workers in (1, 2, 3)])
    assert [point["global_batch"] for point in result["points"]] == [8, 16, 24]


def test_workers_that_take_turns_keep_both_directions_busy(predict):
    assert periods_ms(predict([2], "sync-ps", "1-3", "--sharing", "turns")) == pytest.approx([70, 90, 110])
    assert periods_ms(predict([2], "async-ps", "2,3,6", "--sharing", "turns")) == pytest.approx([70, 70, 120], rel=0.01)


def test_a_ring_sends_twice_all_but_its_own_share(predict):
    counts = np.array([1, 2, 4, 100])
    found = periods_ms(predict([2], "all-reduce", "1,2,4,100", "--latency", "1ms"))
    assert found == pytest.approx(30 + 40 * (counts - 1) / counts + 2 * (counts - 1))
    assert periods_ms(predict([1] * 4, "all-reduce", 2)) == pytest.approx([120 + 10])
    assert periods_ms(predict([4] * 4, "all-reduce", 2)) == pytest.approx([40 + 20 + 160])
    assert periods_ms(predict([4] * 4, "all-reduce", 2, "--defer-updates"))[0] < 200


def test_a_slow_worker_holds_back_only_those_that_wait_for_it(predict, tmp_path):
    (cluster := tmp_path / "cluster.toml").write_text('[[device]]\nname="a"\n[[device]]\nname="b"\nspeed=0.25\n')
    for strategy, rate in (("async-ps", 1 / 0.03 + 1 / 0.12), ("sync-ps", 2 / 0.12), ("all-reduce", 2 / 0.12)):
        assert predict([2], strategy, 2, link=("--cluster", cluster))["points"][0]["steps_per_s"] == pytest.approx(rate)


def test_receiving_costs_the_server_its_time(predict, tmp_path):
    costs = {"format": "opweave-calibration", "bandwidth_bytes_per_s": 1e12, "receive_s_per_byte": 1e-8}
    (calibration := tmp_path / "calibration.json").write_text(json.dumps(costs | {"receive_s_per_message": 0.005}))
    one, many = predict([1], "async-ps", "1,16", link=("--calibration", calibration))["points"]
    assert [1 / one["steps_per_s"], 1 / many["steps_per_s"]] == pytest.approx([0.06, 0.015], rel=0.01)
    assert many["bottleneck"] == "the server's processor"


@pytest.mark.parametrize("strategy", ["async-ps", "sync-ps", "all-reduce"])
def test_steps_are_drawn_from_the_profile_and_the_trace_shows_them(opweave, tmp_path, strategy):
    ops = [
        {"name": "f", "seconds": 1, "samples_s": [0.5, 1.5], "layer": "a", "parameter_bytes": 1000},
        {"name": "w", "seconds": 0, "layer": "a", "phase": "weight_grad", "inputs": ["f"]},
    ]
    (path := tmp_path / "graph.json").write_text(json.dumps({"format": "opweave-graph", "ops": ops}))
    flags = (
        "--strategy",
        strategy,
        "--workers",
        "1,2",
        "--trace",
        tmp_path / "trace.json",
        "--html",
        tmp_path / "page.html",
    )
    one, two = json.loads(opweave("predict", path, *flags, "--json"))["points"]
    slower_of_two = 1 if strategy == "async-ps" else 1.25
    assert [one["steps_per_s"], two["steps_per_s"]] == pytest.approx([1, 2 / slower_of_two], rel=0.15)
    assert two["interval"][0] < 0.97 * two["interval"][1]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {round(event["dur"]) for event in events if event["name"] == "forward"} <= {500_000, 1_500_000}
    assert {"worker 0", "worker 1"} <= {event["args"]["name"] for event in events if event["ph"] == "M"}


@pytest.mark.parametrize("flags", [("--workers", "8-1"), ("--workers", "0"), ("--servers", 0), ("--order", "best")])
def test_a_bad_flag_is_named(opweave, flags):
    assert flags[0] in opweave("predict", "layers.csv", "--strategy", "async-ps", *flags, status=2)


def test_parts_cover_each_weight_once_and_balance_the_servers():
    elements = np.random.default_rng(0).lognormal(8, 3, 60).astype(int).tolist()
    parts = spread_weights(elements, [4] * 60, 3, [True] * 60)
    for weight, count in enumerate(elements):
        borders = [0, *(edge for part in parts if part.weight == weight for edge in (part.start, part.stop)), count]
        assert borders[::2] == borders[1::2]
    held = np.bincount([part.server for part in parts], [part.stop - part.start for part in parts])
    assert held.max() < 1.05 * held.mean()


def test_tac_pulls_first_what_frees_most_work():
    """big weight -> short --+--> join
    small weight -> long -/"""
    graph, seconds = Graph((Op("short"), Op("long"), Op("join", inputs=(0, 1)))), [1.0, 8.0, 1.0]
    weights = [Weight(8, first_use=0), Weight(1, first_use=1), Weight(1, first_use=2)]
    orders = {name: pull_order(name, graph, seconds, weights, 1.0) for name in ("arrival", "tac", "auto")}
    assert orders == {"arrival": [0, 1, 2], "tac": [1, 0, 2], "auto": [1, 0, 2]}
    assert forward_pieces(graph, seconds, weights, orders["tac"]) == [(1, [1]), (2, [0]), (3, [2])]


def test_tic_pulls_first_what_completes_the_smallest_set():
    ops = (*(Op(f"read{number}") for number in range(4)), Op("pair", inputs=(1, 3)), Op("all", inputs=(0, 2, 4)))
    weights = [Weight(1, first_use=number) for number in range(4)]
    assert pull_order("tic", Graph(ops), [1.0] * 6, weights, 1.0) == [1, 3, 0, 2]
