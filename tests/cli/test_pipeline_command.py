import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual import blocks

from opweave.core.errors import OpweaveError
from opweave.formats.pipeline_csv import parse_pipeline_csv

ROOT = Path(__file__).parents[2]
LAYERS, PROFILE, GRAPH = (ROOT / "tests/samples" / name for name in ("layers.csv", "profile-v1.json", "graph-v1.json"))
ORDER = "0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1\n"
SIZES = ("--devices", 2, "--microbatches", 4)


@pytest.fixture
def write(tmp_path):
    def written(text, name="layers.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


@pytest.fixture
def plan(opweave):
    return lambda *arguments: json.loads(opweave("pipeline", *arguments, "--json"))


def unit_table(count):
    return "name,forward_ms,backward_ms,saved_bytes\n" + "".join(f"l{number},1,2,10\n" for number in range(count))


@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [
        ("4-rank", (4, 8, 6), "FIW"),
        ("custom_schedule", (2, 4, 8), "FIW"),
        ("example", (2, 4, 4), "BF"),
        ("interleaved1f1b_8ranks_16mb", (8, 16, 16), "BF"),
    ],
)
def test_torchtitans_schedules_are_scored(data, plan, write, name, sizes, kinds):
    facts = plan(write(unit_table(16)), "--score", data / f"torchtitan/{name}.csv")
    devices, stages, microbatches = sizes
    assert (facts["devices"], len(facts["stages"]), facts["microbatches"]) == sizes
    assert facts["stage_devices"] == [stage % devices for stage in range(stages)]
    assert {cell.strip("0123456789") for cell in facts["actions"][0]} == set(kinds)
    if kinds == "BF":  # Interleaved 1F1B's bubble is (devices - 1) forwards and backwards of one stage.
        assert facts["makespan_s"] == pytest.approx(0.003 * 16 * (microbatches / devices + (devices - 1) / stages))


@pytest.mark.parametrize("name", ["auto", "gpipe", "1f1b", "fast-forward", "modulo"])
def test_an_export_scores_as_it_was_planned(plan, write, tmp_path, name):
    table, link = write(unit_table(4)), ("--latency", "100us")
    planned = plan(table, *SIZES, *link, "--schedule", name, "--export", tmp_path / "order.csv")
    assert plan(table, *link, "--score", tmp_path / "order.csv") == planned | {"schedule": "order.csv"}


def test_transfers_take_their_bytes_and_latency(plan):
    facts = plan(
        LAYERS, "--devices=3", "--microbatches=1", "--schedule=gpipe", "--latency=1ms", "--bandwidth=65536kB/s"
    )
    assert facts["stages"] == [["embed"], ["block"], ["head"]]
    assert facts["makespan_s"] == pytest.approx(0.049375 + 4 * 0.002)


def test_a_profile_is_cut_at_its_modules(plan):
    facts = plan(PROFILE, *SIZES)
    assert facts["stages"] == [["0"], ["3"]]
    assert all(facts["peak_saved_bytes"])


def test_every_output_is_written_and_names_stay_text(opweave, write, tmp_path):
    table = write(unit_table(2).replace("l0", "<script>[bold]"))
    files = {flag: tmp_path / flag for flag in ("html", "trace", "output")}
    shown = opweave("pipeline", table, *SIZES, "--schedule=gpipe", *(f"--{k}={path}" for k, path in files.items()))
    assert "[bold]" in shown
    assert re.search(r"device0 +F+\.+(I+W+){4}\n", shown)
    assert "<script>" not in files["html"].read_text()
    assert sum(event["ph"] == "X" for event in json.loads(files["trace"].read_text())["traceEvents"]) == 16
    assert json.loads(files["output"].read_text())["peak_saved_bytes"] == [40, 40]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LAYERS, "--devices", 2], "--microbatches is needed"),
        ([LAYERS, "--devices", 0, "--microbatches", 1], "--devices must be at least 1"),
        ([LAYERS, "--devices", 4, "--microbatches", 1], "layers.csv: There are 4 devices but only 3 layers"),
        ([LAYERS, "--devices", 2, "--microbatches", 10**12], "more than the limit"),
        ([LAYERS, *SIZES, "--schedule", "best"], "must be one of auto, gpipe"),
        ([LAYERS, *SIZES, "--latency", "1e300"], "--latency is too large"),
        ([LAYERS, *SIZES, "--export", LAYERS], "also reads or writes it"),
        ([PROFILE, *SIZES, "--activation-memory", 100], "on device 0, but the limit is 100 B"),
        ([LAYERS, "--score", GRAPH], "graph-v1.json: No actions were found"),
    ],
)
def test_bad_input_exits_2_with_one_line(opweave, arguments, message):
    error = opweave("pipeline", *arguments, status=2)
    assert message in error
    assert error.count("\n") == 1


def test_a_graph_that_cannot_be_cut_is_refused(opweave, write):
    graph = {"ops": [{"name": "a", "seconds": 1}]}
    assert "no operator has the phase input_grad" in opweave("pipeline", write(json.dumps(graph)), *SIZES, status=2)
    graph["source"] = {"has_data_flow": False}
    assert "no data flow" in opweave("pipeline", write(json.dumps(graph)), *SIZES, status=2)


@pytest.mark.parametrize(
    ("order", "flags", "message"),
    [
        (ORDER.replace(",1W1", ""), [], "1W1 is missing: stage 1 has no weight gradient"),
        (ORDER.replace(",0B1", ""), [], "0B1 is missing"),
        (ORDER.replace("0F1", "0F999999999"), [], "0F1 is missing"),
        (ORDER.replace("0F1", "0F0"), [], "line 1, cell 2: 0F0 is repeated from line 1, cell 1"),
        (ORDER.replace("1W1", "1W1,1B1"), [], "1B1 repeats the work of 1I1"),
        (ORDER.replace(",0B1\n", "\n0B1,"), [], "stage 0 is on two ranks, 0 and 1"),
        (ORDER.replace("1I1", "1X1"), [], "line 2, cell 4: '1X1' is no action"),
        ("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", [], "deadlock: device 0 waits at 0B0 for stage 1's input gradient"),
        ("0F0,1F0,2F0,3F0,3B0,2B0,1B0,0B0", [], "4 stages, but the model has only 3 layers"),
        (ORDER, ["--devices", 3], "2 ranks, but --devices is 3"),
        (ORDER, ["--microbatches", 3], "2 micro-batches, but --microbatches is 3"),
    ],
)
def test_a_bad_schedule_is_explained(opweave, write, order, flags, message):
    error = opweave("pipeline", LAYERS, "--score", write(order, "order.csv"), *flags, status=2)
    assert "order.csv" in error
    assert message in error


@pytest.mark.parametrize(
    "saved",
    [
        ORDER.replace(",", ";").replace("\n", ";;\r\n").encode("utf-8-sig"),
        ORDER.replace(",", "\t").encode("utf-16"),
        b"sep=,\nMy 1F1B order\n,step 1,step 2\n"
        b'Rank 0,"0F0", 0f1,,0SEND_F1,0B0,0B1\n,,\n# 0F0\n1,1F0,1I0,1F1,1I1,1W0,1W1',
        ORDER.replace("0F1,0B0", "(0F1;0B0)OVERLAP_F_B,0REDUCE_GRAD").encode(),
        ORDER.replace("1I", "1B").encode(),
    ],
)
def test_other_spellings_read_the_same(saved):
    assert parse_pipeline_csv(saved).actions == parse_pipeline_csv(ORDER.encode()).actions


def test_damaged_schedules_are_read_or_refused():
    draws, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(ORDER.encode())
        place = draws.randrange(len(damaged))
        damaged[place : place + draws.randrange(4)] = draws.choices(b'019FIWB,;\n"(\0\xff ', k=draws.randrange(4))
        try:
            read = parse_pipeline_csv(bytes(damaged))
        except OpweaveError:
            refused += 1
            continue
        forwards = [action for own in read.actions for action in own if action.kind == "F"]
        assert len(set(forwards)) == len(forwards) == len(read.devices) * read.microbatches
    assert 300 < refused < 500


@pytest.mark.parametrize(("arguments", "unwanted"), [(["--help"], "torch numpy"), ([LAYERS, *SIZES], "torch numba")])
def test_the_command_loads_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "opweave", "pipeline", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert loaded.isdisjoint(unwanted.split())


def test_the_manuals_example_prints_what_it_shows(opweave, tmp_path, monkeypatch):
    (table,), (command,), (shown,) = (blocks("docs/pipeline.md", language) for language in ("csv", "sh", "text"))
    monkeypatch.chdir(tmp_path)
    Path("layers.csv").write_text(table)
    printed = opweave(*command.split()[1:])
    assert printed.split() == shown.split()
