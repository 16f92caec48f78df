import json
import subprocess
import sys
from pathlib import Path

import pygraphviz
import pytest

SAMPLES = Path(__file__).parent.parent / "samples"
GRAPH, CLUSTER = str(SAMPLES / "graph-v1.json"), str(SAMPLES / "cluster-v1.toml")
HOSTILE = '<script>alert(1)</script> [bold]"]; evil -> x \\N\x1b[2J\n'


def test_place_finds_the_optimum_and_compares_every_pair(opweave):
    """lookup (host) --> left, right (two GPUs of one host) --> loss --> update (host)."""
    facts = json.loads(opweave("place", GRAPH, "--cluster", CLUSTER, "--compare", "--iterations", "2000", "--json"))
    assert facts["ops"]["lookup"] == {"device": "host", "start_s": 0, "end_s": 0.004}
    assert facts["ops"]["update"]["device"] == "host"
    assert len({(row["partitioner"], row["scheduler"]) for row in facts["compare"]}) == 18 + 2
    assert facts["makespan_s"] == min(row["makespan_s"] for row in facts["compare"])
    assert 0.013 <= facts["lower_bound_s"] <= facts["makespan_s"] < 0.0145


def test_names_stay_text_and_estimates_are_named_in_every_output(opweave, tmp_path):
    ops = [{"name": HOSTILE, "seconds": 1, "output_bytes": 9}, {"name": "b", "seconds": 1, "inputs": [HOSTILE]}]
    (tmp_path / "graph").write_text(json.dumps({"source": {"times": "estimated"}, "ops": ops}))
    (tmp_path / "cluster").write_text(f"[network]\nbandwidth=9\n[[device]]\ncount=2\nname={json.dumps(HOSTILE)}")
    files = {name: tmp_path / name for name in ("p.dot", "p.html", "p.trace", "i.html", "i.json")}
    shown = opweave(
        *("place", tmp_path / "graph", "--cluster", tmp_path / "cluster", "--partitioner", "hash"),
        *("--output", files["p.dot"], "--html", files["p.html"], "--trace", files["p.trace"]),
    )
    inspected = opweave("inspect", tmp_path / "graph", "--html", files["i.html"], "--output", files["i.json"])
    assert "lower bound" in shown
    assert "[bold]" in inspected
    for text in (shown, inspected, *(file.read_text() for file in files.values())):
        assert "estimated" in text
        assert "\x1b" not in text
    assert "<script>" not in files["p.html"].read_text() + files["i.html"].read_text()
    picture = pygraphviz.AGraph(string=files["p.dot"].read_text())
    assert (picture.nodes(), picture.edges()) == (["n0", "n1"], [("n0", "n1")])
    spans = [event for event in json.loads(files["p.trace"].read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(event["ts"], event["dur"]) for event in spans] == [(0, 1e6), (2e6, 1e6), (1e6, 1e6)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.json"], "missing.json: Cannot read it"),
        (["inspect", GRAPH, "--output", GRAPH], "also reads or writes it"),
        (["place", GRAPH, "--cluster", GRAPH], "graph-v1.json: Not valid TOML"),
        (["place", GRAPH, "--cluster", CLUSTER, "--partitioner", "best"], "must be one of auto, hash"),
        (["place", GRAPH, "--cluster", CLUSTER, "--budget", "soon"], "--budget must be"),
        (["place", GRAPH, "--cluster", CLUSTER, "--device-map", "map.json"], "needs a profile of a PyTorch model"),
    ],
)
def test_bad_input_exits_2_with_one_line(opweave, arguments, message):
    error = opweave(*arguments, status=2)
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "torch tensorflow numpy numba"),
        (["place", "--help"], "torch tensorflow numpy numba"),
        (["inspect", str(SAMPLES / "profile-v1.json")], "torch tensorflow numba"),
        (["place", GRAPH, "--cluster", CLUSTER, "--iterations", "10"], "torch tensorflow"),
    ],
)
def test_commands_load_only_what_they_need(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "opweave", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert loaded.isdisjoint(unwanted.split())


def test_a_misspelt_kind_is_pointed_out(opweave, tmp_path):
    (tmp_path / "cluster").write_text(Path(CLUSTER).read_text().replace('kind = "gpu"', 'kind = "gup"'))
    facts = json.loads(opweave("place", GRAPH, "--cluster", tmp_path / "cluster", "--partitioner", "heft", "--json"))
    assert "['gpu'], which the cluster lacks, and none for its ['gup']" in facts["notes"][0]
