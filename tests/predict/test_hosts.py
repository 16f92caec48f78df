"""Hosts, kinds of traffic and intervals, against closed forms. One layer computes for 30 ms and sends 2 MB."""

import json
import math

import pytest

from opweave.core.errors import OpweaveError
from opweave.formats.past_runs import PastRun, read_past_runs
from opweave.predict.fit import fit_calibration

GPUS = '[[device]]\nname = "gpu"\ncount = 64\nper_host = {}\n'


@pytest.fixture
def predict(opweave, tmp_path):
    (table := tmp_path / "layers.csv").write_text(
        "name,forward_ms,input_grad_ms,weight_grad_ms,parameter_bytes\na,10,0,20,2e6\n"
    )

    def run(workers, strategy="all-reduce", *flags, file=table, cluster=None, **costs):
        costs = {"format": "opweave-calibration", "bandwidth_bytes_per_s": 1e8} | costs
        (tmp_path / "costs.json").write_text(json.dumps(costs))
        flags += "--calibration", tmp_path / "costs.json", "--workers", workers
        if cluster:
            (tmp_path / "cluster.toml").write_text(cluster)
            flags += "--cluster", tmp_path / "cluster.toml"
        facts = json.loads(opweave("predict", file, "--strategy", strategy, "--json", *flags))
        return facts | {"ms": [1e3 * point["workers"] / point["steps_per_s"] for point in facts["points"]]}

    return run


def profile_file(folder, calls_s=(0.1,) * 4):
    """It takes 100 ms on two threads, of which 20 are Python; its operators take twice as long on one."""
    shared = {"seconds": 0.04, "seconds_by_threads": {1: 0.08, 2: 0.04}, "samples_s": [0.04] * len(calls_s)}
    ops = [
        {"name": "f", "phase": "forward", "parameter_bytes": 8, **shared},
        {"name": "w", "phase": "weight_grad", "inputs": ["f"], **shared},
    ]
    weights = [{"name": "weight", "bytes": 8, "first_use": "f", "gradient": "w"}]
    profile = {"threads": 2, "step_s": 0.1, "calls_s": calls_s, "weights": weights}
    (path := folder / "profile.json").write_text(
        json.dumps({"format": "opweave-graph", "profile": profile, "ops": ops})
    )
    return path


def test_two_hosts_and_a_ring_have_bandwidths_of_their_own(predict):
    found = predict("2,4", pair_bandwidth_bytes_per_s=5e7, ring_bandwidth_bytes_per_s=8e7)
    assert found["ms"] == pytest.approx([30 + 40, 30 + 1.5 * 25])


def test_a_cluster_takes_the_calibrations_host_bandwidth_unless_it_gives_one(predict):
    assert predict("4,8", cluster=GPUS.format(4), host_bandwidth_bytes_per_s=1e9)["ms"] == pytest.approx([33, 65])
    own = GPUS.format(4) + 'host_bandwidth = "500MB/s"\n'
    assert predict(4, cluster=own, host_bandwidth_bytes_per_s=1e9)["ms"] == pytest.approx([36])


def test_gpus_take_a_tree_where_a_rings_latency_would_be_worse(predict):
    assert predict("4,64", cluster=GPUS.format(1), latency_s=1e-3)["ms"] == pytest.approx([30 + 30 + 6, 30 + 40 + 12])
    ring = predict(64, cluster=GPUS.format(1), latency_s=1e-3, has_trees=False)
    assert ring["ms"] == pytest.approx([30 + 40 * 63 / 64 + 126])


def test_all_wait_for_the_slowest(predict):
    """The expected largest of 2 and of 10 normal draws is 0.564 and 1.539."""
    found = predict("1,2,10", bandwidth_bytes_per_s=1e15, straggling=0.1)
    assert found["ms"] == pytest.approx([30, 30 * 1.0564, 30 * 1.1539], rel=0.005)


def test_a_server_that_is_busy_both_ways_carries_less(predict):
    found = predict("1,400", "async-ps", server_bandwidth_bytes_per_s=8e7)
    assert [point["steps_per_s"] for point in found["points"]] == pytest.approx([1 / 0.07, 40], rel=0.01)


def test_ranks_on_one_host_divide_its_cores(predict, tmp_path):
    host = {"hosts": 1, "cores_per_host": 2, "crowding": 0.1, "file": profile_file(tmp_path)}
    assert predict("1,2,4", **host)["ms"] == pytest.approx([100, 180 * 1.1, 360 * 1.1], rel=0.01)
    assert predict("2", "all-reduce", "--bandwidth", "1GB/s", **host)["ms"] == pytest.approx([100], rel=0.01)


@pytest.mark.parametrize("strategy", ["all-reduce", "sync-ps", "async-ps", "pipeline"])
def test_no_interval_has_zero_width(predict, strategy):
    for point in predict(1, strategy)["points"]:
        assert point["interval"][0] < 0.98 * point["steps_per_s"] < 0.96 * point["interval"][1]


def test_the_calibrations_error_counts_as_far_as_the_link_does(predict):
    def width(**costs):
        low, high = predict(2, **costs)["points"][0]["interval"]
        return math.log(high / low) / 2

    assert width(error=0.3, bandwidth_bytes_per_s=1e5) == pytest.approx(1.645 * 0.3, rel=0.03)
    assert width(error=0.3, bandwidth_bytes_per_s=1e15) == pytest.approx(width(error=0, bandwidth_bytes_per_s=1e15))


@pytest.mark.parametrize(("calls_s", "is_noisy"), [((0.1, 0.101, 0.099, 0.1), False), ((0.06, 0.09, 0.11, 0.15), True)])
def test_a_noisy_profile_is_named(predict, tmp_path, calls_s, is_noisy):
    assert ("machine was noisy" in " ".join(predict(1, file=profile_file(tmp_path, calls_s))["notes"])) == is_noisy


def read_hosts(folder, workers, cell):
    header = "workers;Per host;steps_per_s;parameter_bytes;tensors;compute_ms"
    (folder / "runs.csv").write_text(f"{header}\n{workers};{cell};5;900;3;20\n")
    return read_past_runs(folder / "runs.csv")[0][0].hosts


@pytest.mark.parametrize(
    ("workers", "cell", "hosts"),
    [(2, "", (1, 1)), (8, "4", (4, 4)), (6, "4,0", (4, 2)), (2, "8", (2,)), (7, "4 + 2+1", (4, 2, 1))],
)
def test_past_runs_say_who_shares_a_host(tmp_path, workers, cell, hosts):
    assert read_hosts(tmp_path, workers, cell) == hosts


@pytest.mark.parametrize(("cell", "cause"), [("4+2", "adds up to 6"), ("0", "must be a count"), ("4+", "must be")])
def test_impossible_hosts_are_refused(tmp_path, cell, cause):
    with pytest.raises(OpweaveError, match=f"line 2: per_host .*{cause}"):
        read_hosts(tmp_path, 7, cell)


def ring_runs(layouts, sizes_bytes=(10**7, 10**8)):
    """One tensor, so nothing overlaps. Links carry 0.5 GB/s between hosts, and 5 GB/s inside one."""
    runs = []
    for size_bytes in sizes_bytes:
        for hosts in layouts:
            workers = sum(hosts)
            step_s = 0.05 + 2 * (workers - 1) / workers * size_bytes / (5e8 if len(hosts) > 1 else 5e9)
            model = {"parameter_bytes": size_bytes, "tensors": 1, "compute_s": 0.05, "model": f"{size_bytes}"}
            runs.append(PastRun(0, workers, workers / step_s, "all-reduce", per_host=hosts, **model))
    return runs


def test_a_fit_tells_the_network_from_the_hosts_own_link():
    fit = fit_calibration(ring_runs([(2,), (4,), (1, 1, 1), (4, 2, 1), (4, 4, 4, 4)]))
    found = fit.calibration
    assert (found.bandwidth_bytes_per_s, found.host_bandwidth_bytes_per_s) == pytest.approx((5e8, 5e9), rel=0.05)
    assert found.straggling < 0.01 and fit.worst_error < 0.01


def test_a_fit_names_the_run_that_it_lacks():
    fit = fit_calibration(ring_runs([(2,), (4,)]))
    (doubt,) = (note for note in fit.calibration.notes if "determine the bandwidth:" in note)
    assert "To pin it down, run" in doubt and "under all-reduce" in doubt
