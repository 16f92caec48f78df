"""`opweave advise`, on models and clusters whose best option is evident."""

import inspect
import json
from types import SimpleNamespace

import pytest

import opweave as package

LAYERS, LAYER_S, BATCH = 4, 0.03, 32
ALONE = BATCH / (LAYERS * LAYER_S)  # Samples per second.
MB = 10**6


@pytest.fixture
def files(tmp_path):
    def write(
        weights=MB, outputs=MB, saved=0, bandwidth="10Gbit/s", count=4, device="price_per_hour = 1.8", kind="cpu"
    ):
        table, cluster = tmp_path / "layers.csv", tmp_path / "cluster.toml"
        rows = "".join(f"layer{number},10,20,{weights},{outputs},{saved}\n" for number in range(LAYERS))
        table.write_text("name,forward_ms,backward_ms,parameter_bytes,output_bytes,saved_bytes\n" + rows)
        cluster.write_text(
            f'[network]\nbandwidth = "{bandwidth}"\n[[device]]\nname = "{kind}"\ncount = {count}\n{device}\n'
        )
        return table, "--cluster", cluster

    return write


@pytest.fixture
def advise(opweave, files):
    def run(*flags, **setting):
        facts = json.loads(opweave("advise", *files(**setting), "--batch-size", BATCH, "--json", *flags))
        rates = [option["samples_per_s"] for option in facts["options"]]
        assert rates[1:] == sorted(rates[1:], reverse=True)
        assert all(0 < each["samples_per_s"] <= ALONE * each["workers"] * (1 + 1e-9) for each in facts["options"])
        return facts

    return run


def winner(facts):
    return facts["options"][0]["strategy"], facts["options"][0]["workers"]


def test_a_terrible_network_leaves_one_device(advise):
    facts = advise(bandwidth="1Mbit/s")
    assert winner(facts) == ("single", 1)
    assert facts["options"][0]["samples_per_s"] == pytest.approx(ALONE)
    assert facts["options"][0]["command"] == "python train.py"


def test_heavy_weights_and_small_activations_want_a_pipeline(advise):
    facts = advise(weights=1000 * MB, outputs=100)
    assert winner(facts) == ("pipeline", 4)
    assert facts["options"][0]["samples_per_s"] >= 0.999 * 4 * ALONE * 16 / (16 + 3)  # 1F1B with 16 micro-batches.


def test_light_weights_want_all_reduce(advise):
    facts = advise(weights=1000, outputs=100 * MB)
    assert winner(facts) == ("all-reduce", 4)
    assert facts["options"][0]["samples_per_s"] == pytest.approx(4 * ALONE, rel=0.01)


def test_what_does_not_fit_is_dropped_with_its_reason(advise):
    """With gradients and Adam's state, each layer takes 400 MB."""
    facts = advise(weights=100 * MB, device='memory = "700MB"')
    assert {(each["strategy"], each["workers"]) for each in facts["options"]} == {
        ("pipeline", 4),
        ("model-parallel", 4),
    }
    assert all(400 * MB <= option["peak_bytes"] <= 700 * MB for option in facts["options"])
    reasons = {item["strategy"]: item["reason"] for item in facts["dropped"]}
    assert "needs 1.5 GiB of memory" in reasons["single"]
    assert reasons.keys() >= {"all-reduce", "sync-ps", "async-ps", "pipeline"}


@pytest.mark.parametrize("size", [8, 32, 200])
def test_every_option_keeps_the_global_batch(advise, size):
    facts = advise("--global-batch", size)
    assert {option["global_batch"] for option in facts["options"]} == {size}
    assert not any("batch size" in change for option in facts["options"] for change in option["changes"])
    assert any(item["workers"] == [3] and "does not divide" in item["reason"] for item in facts["dropped"])
    pipeline = next(option for option in facts["options"] if option["strategy"] == "pipeline")
    assert pipeline["batch_per_call"] * pipeline["replicas"] == size
    assert pipeline["samples_per_s"] > ALONE


def test_changes_to_the_mathematics_are_marked(advise):
    for option in advise()["options"]:
        marks = {change.partition(":")[0] for change in option["changes"]}
        assert ("asynchronous" in marks) == (option["strategy"] == "async-ps" and option["workers"] > 1)
        assert ("batch size" in marks) == (option["global_batch"] != BATCH)


def test_cost_is_price_over_rate(advise):
    options = advise()["options"]
    for option in options:
        price_per_s = 1.8 * (option["workers"] + option["servers"]) / 3600
        assert option["cost_per_million_samples"] == pytest.approx(1e6 * price_per_s / option["samples_per_s"])
    costs = [option["cost_per_million_samples"] for option in sorted(options, key=lambda each: each["cost_rank"])]
    assert costs == sorted(costs)
    assert advise("--workers", 1, device="")["options"][0]["cost_per_million_samples"] is None


def test_every_line_of_code_fits_the_real_signatures(advise):
    names = {"all-reduce": "DataParallel", "pipeline": "Pipeline", "model-parallel": "ModelParallel"}
    names |= {"sync-ps": "ParameterServer", "async-ps": "ParameterServer", "single": "NoneType"}
    strategies = {name: getattr(package, name) for name in set(names.values()) - {"NoneType"}}
    stand_in = SimpleNamespace(TrainStep=inspect.signature(package.TrainStep).bind, **strategies)
    options = advise("--global-batch", 256)["options"] + advise(weights=100 * MB, device='memory = "1GB"')["options"]
    assert {option["strategy"] for option in options} == names.keys()
    for option in options:
        scope = {"opweave": stand_in, "model": None, "optimizer": None, "loss_fn": None}
        exec(option["code"], scope)
        assert type(scope["step"].arguments.get("parallel")).__name__ == names[option["strategy"]]


@pytest.mark.parametrize("setting", [{"bandwidth": "1Mbit/s"}, {"weights": 1000 * MB}, {"weights": 1000}])
def test_the_terminal_and_the_files_show_the_winner(opweave, files, tmp_path, setting):
    html, trace, output = (tmp_path / name for name in ("advice.html", "trace.json", "advice.json"))
    printed = opweave("advise", *files(count=2, **setting), "--html", html, "--trace", trace, "--output", output)
    best = json.loads(output.read_text())["options"][0]
    assert best["samples_per_s"] is None
    for text in (printed, html.read_text()):
        assert f"The fastest is {best['strategy']}" in text
        assert "opweave.TrainStep(" in text
    assert any(event["ph"] == "X" for event in json.loads(trace.read_text())["traceEvents"])


def test_a_change_to_the_mathematics_must_win_by_more_than_its_interval(advise):
    """On this link a second worker gains a few percent, by doubling the batch."""
    facts = advise("--workers", "1-2", count=2, outputs=1000 * MB, bandwidth="160Mbit/s")
    first, second = facts["options"][:2]
    assert (first["strategy"], first["changes"]) == ("single", [])
    assert second["changes"] and second["interval"][0] < first["steps_per_s"] < second["steps_per_s"]


def test_what_is_too_large_recomputes(advise):
    (option,) = advise("--workers", 1, count=1, saved=100 * MB, device='memory = "250MB"')["options"]
    assert (option["recomputed"], option["peak_bytes"]) == (0.5, 216 * MB)
    assert option["samples_per_s"] == pytest.approx(ALONE * 30 / 35)
    assert "memory_limit=250000000" in option["code"]


def test_ranks_have_their_devices_and_layers(advise):
    options = advise(device="per_host = 2")["options"]
    twice = next(option for option in options if option["replicas"] == 2)
    assert [(rank["node"], rank["device"]) for rank in twice["ranks"]] == [(n // 2, f"cpu{n}") for n in range(4)]
    first, second, *others = (rank["layers"] for rank in twice["ranks"])
    assert sorted(first + second) == [f"layer{number}" for number in range(LAYERS)] and others == [first, second]
    served = next(option for option in options if (option["servers"], option["workers"]) == (1, 3))
    assert [rank["role"] for rank in served["ranks"]] == ["server", "worker", "worker", "worker"]
    assert f"--nnodes {served['ranks'][-1]['node'] + 1} " in served["command"]


@pytest.mark.parametrize("kind", ["gpu", "a100", "nvidia-t4"])
def test_gpus_get_no_code_that_runs_only_on_cpus(advise, kind):
    options = advise("--global-batch", 256, kind=kind)["options"]
    codes = {option["strategy"]: option["code"] for option in options}
    assert "DistributedDataParallel" in codes["all-reduce"] and "--export" in codes["pipeline"]
    assert all(("opweave.TrainStep" in code) == (strategy == "single") for strategy, code in codes.items())
    assert all(option["command"] for option in options)


def test_tensorflow_gets_its_own_strategies(opweave, files, data):
    options = json.loads(opweave("advise", data / "tensorflow-net/xor.meta", *files(count=2)[1:], "--json"))["options"]
    assert all(option["code"].startswith("# Use") and "tf." in option["code"] for option in options)
    assert not any("torch" in option["code"] + option["command"] for option in options)


def test_a_page_has_its_notes_first_and_one_row_for_equal_workers(opweave, files, tmp_path):
    opweave("advise", *files(count=3, weights=1000, outputs=100 * MB), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.index("<th>note</th>") < page.index('<section id="figure-0">')
    opweave("predict", files()[0], "--strategy", "sync-ps", "--workers", 9, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "worker 0 (x9)" in page and "worker 1" not in page


def test_a_kind_without_times_is_named(opweave, files, tmp_path):
    forward = {"name": "f", "seconds": {"cpu": 1}, "phase": "forward", "parameter_bytes": 8}
    backward = {"name": "b", "seconds": {"cpu": 1}, "phase": "weight_grad", "inputs": ["f"]}
    graph = tmp_path / "graph.json"
    graph.write_text(json.dumps({"format": "opweave-graph", "version": 1, "ops": [forward, backward]}))
    facts = json.loads(opweave("advise", graph, *files(count=2, kind="gpu")[1:], "--json"))
    assert any("none for the kind 'gpu'" in note for note in facts["notes"])


@pytest.mark.parametrize(
    ("setting", "flags", "cause"),
    [
        ({}, ["--workers", "0"], "--workers takes counts"),
        ({}, ["--workers", "9"], "cluster.toml: It has 4 devices"),
        ({}, ["--global-batch", "0"], "--global-batch must be"),
        ({}, ["--global-batch", "64"], "Give it with --batch-size"),
        ({"weights": 0}, [], "Add the column parameter_bytes"),
        ({"bandwidth": "fast"}, [], "cluster.toml"),
        ({"device": 'memory = "1kB"'}, [], "No option can run"),
    ],
)
def test_bad_input_gets_one_message(opweave, files, setting, flags, cause):
    message = opweave("advise", *files(**setting), *flags, status=2)
    assert cause in message
    assert len(message.strip().splitlines()) == 1
