import json
from pathlib import Path

import pytest

from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.formats.calibration import read_calibration
from opweave.formats.past_runs import PastRun, read_past_runs
from opweave.predict.fit import fit_calibration

SAMPLES = Path(__file__).parent.parent / "samples"
RUNS, CALIBRATION = (SAMPLES / "runs.csv").read_text(), (SAMPLES / "calibration-v1.json").read_text()
SIZES = "workers,steps_per_s,parameter_bytes,tensors"


def test_fit_recovers_all_four_costs():
    """With one tensor nothing overlaps: n pulls, a receive, computing, n pushes, n receives, and 4 latencies."""
    runs = []
    for size_bytes in (10**5, 10**6, 10**7):
        link_s, receive_s = size_bytes / 1e9, size_bytes * 1e-9 + 1e-3
        for workers in (1, 2, 8):
            step_s = 0.002 + 2 * workers * link_s + (1 + workers) * receive_s + 4 * 5e-4
            runs.append(
                PastRun(0, workers, workers / step_s, "sync-ps", parameter_bytes=size_bytes, tensors=1, compute_s=0.002)
            )
    fit = fit_calibration(runs)
    found = fit.calibration
    assert (found.bandwidth_bytes_per_s, found.latency_s) == pytest.approx((1e9, 5e-4), rel=0.05)
    assert (found.receive_s_per_byte, found.receive_s_per_message) == pytest.approx((1e-9, 1e-3), rel=0.05)
    assert fit.worst_error < 0.01


def test_strategies_are_fitted_together():
    """The sample's rates are those of a link of 1 GB/s, with no other cost."""
    fit = fit_calibration(read_past_runs(SAMPLES / "runs.csv")[0])
    assert fit.calibration.bandwidth_bytes_per_s == pytest.approx(1e9, rel=0.02)
    assert fit.worst_error < 0.005


def test_one_plateau_cannot_tell_the_link_from_the_server(opweave, tmp_path):
    """Either may be what takes a tenth of a second for 100 MB."""
    (tmp_path / "runs.csv").write_text(f"{SIZES}\n1,2,100MB,10\n16,10,100MB,10\n24,10,100MB,10\n")
    facts = json.loads(opweave("calibrate", "--from", tmp_path / "runs.csv", "--json"))
    server_s = 1e8 * facts["receive_s_per_byte"] + 10 * facts["receive_s_per_message"]
    assert max(1e8 / facts["bandwidth_bytes_per_s"], server_s) == pytest.approx(0.095, rel=0.06)
    assert [run["fitted_steps_per_s"] for run in facts["runs"]] == pytest.approx([2, 10, 10], rel=0.02)
    assert {"bandwidth_bytes_per_s", "latency_s"} <= set(facts["undetermined"])
    assert any("derived from its run with 1 worker on line 2" in note for note in facts["notes"])


def test_runs_that_scale_linearly_determine_nothing(opweave, tmp_path):
    (tmp_path / "runs.csv").write_text(f"{SIZES}\n1,2,1MB,2\n2,4,1MB,2\n")
    facts = json.loads(opweave("calibrate", "--from", tmp_path / "runs.csv", "--json"))
    assert len(facts["undetermined"]) == 4
    assert any("No run is near saturation" in note for note in facts["notes"])


def test_predict_agrees_with_a_fit_to_profiles(opweave, tmp_path):
    layers, runs, output = tmp_path / "layers.csv", tmp_path / "runs.csv", tmp_path / "out.json"
    layers.write_text((SAMPLES / "layers.csv").read_text())

    def predicted(*network):
        shown = opweave("predict", layers, "--strategy", "sync-ps", "--workers", "1,2,4", "--json", *network)
        return {point["workers"]: point["steps_per_s"] for point in json.loads(shown)["points"]}

    rates = predicted("--bandwidth", "1GB/s")
    rows = "".join(f"layers.csv,sync-ps,{workers},{rate}\n" for workers, rate in rates.items())
    runs.write_text(f"profile,strategy,workers,steps_per_s\n{rows}")
    assert "fitted" in opweave("calibrate", "--from", runs, "--output", output)
    assert predicted("--calibration", output) == pytest.approx(rates, rel=0.02)
    assert "also reads or writes it" in opweave("calibrate", "--from", runs, "--output", layers, status=2)


@pytest.mark.parametrize(
    "data",
    [
        RUNS.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        RUNS.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        RUNS.replace("steps_per_s", "Steps/s").replace("compute_ms", "Compute (ms)").encode(),
        f"{RUNS}Total,,15,91.67,176000000,4,460\n".encode(),
        RUNS.replace("80000000", "80 MB").replace("sync-ps", "Sync PS").encode(),
    ],
)
def test_runs_are_read_as_spreadsheets_save_them(tmp_path, data):
    (tmp_path / "runs.csv").write_bytes(data)
    runs = read_past_runs(tmp_path / "runs.csv")[0]
    assert runs == read_past_runs(SAMPLES / "runs.csv")[0]
    assert runs[3] == PastRun(5, 8, 23.53, "all-reduce", 1, None, None, "large", 80_000_000, 1, 0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no header was found"),
        (f"{SIZES}\n", "there are 0 runs"),
        ("workers,steps_per_s\n1,2\n", "line 1: there is no column parameter_bytes"),
        (f"{SIZES},stratgy\n", "line 1: unknown column 'stratgy'; did you mean strategy?"),
        (f"{SIZES},Workers\n", "columns 1 and 5 are both workers"),
        (f"{SIZES}\n1,fast,99,1\n", "line 2, column 'steps_per_s': 'fast' is not a number"),
        (f"{SIZES}\n1,0,99,1\n", "line 2: steps_per_s is '0'"),
        (f"{SIZES}\n1.5,2,99,1\n", "line 2: workers is '1.5', but must be a whole number"),
        (f"{SIZES}\n1,2,,1\n", "line 2 has no parameter_bytes"),
        (f"{SIZES}\n2,2,99,1\n", "line 2 has no compute_ms"),
        (f"{SIZES}\n1,2,99,1\n", "add runs with 2 or more workers"),
        (f"{SIZES},strategy\n1,2,99,1,ring\n", "line 2: strategy must be one of"),
        (f"{SIZES},strategy\n1,2,99,1,pipeline\n", "line 2 has a pipeline, which can be fitted only with a config"),
        (f"{SIZES},recompute\n1,2,99,1,maybe\n", "line 2: recompute is 'maybe', but must be true or false"),
        (f"{SIZES},servers\n1,2,99,1,0\n", "line 2: async-ps needs a server"),
        ("workers,steps_per_s,profile\n2,2,missing.json\n", "missing.json: Cannot read it"),
    ],
)
def test_bad_runs_are_refused_in_one_line(opweave, tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    error = opweave("calibrate", "--from", tmp_path / "runs.csv", status=2)
    assert "runs.csv: " in error
    assert message in error
    assert error.count("\n") == 1


def test_version_1_opens():
    found = read_calibration(SAMPLES / "calibration-v1.json")
    assert (found.network, found.receiving) == (Link(1.25e9, 5e-5), Link(1 / 2e-10, 3e-5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CALIBRATION.replace('"version": 1', '"version": 2'), "version 2"),
        (CALIBRATION[:90], "JSON"),
        (CALIBRATION.replace("0.00005", "-1"), "latency_s is -1"),
        (CALIBRATION.replace("1250000000.0", "0"), "bandwidth_bytes_per_s is 0"),
        (CALIBRATION.replace("latency_s", "latncy_s"), "latncy_s"),
        (RUNS, "not a calibration"),
    ],
)
def test_damaged_and_newer_calibrations_are_refused(tmp_path, text, message):
    (tmp_path / "found.json").write_text(text)
    with pytest.raises(OpweaveError, match=rf"found\.json: .*{message}"):
        read_calibration(tmp_path / "found.json")
