"""`opweave predict` gives sane figures for each kind of file, or says what the file lacks."""

import json
import math

import pytest

from opweave.core.cluster import Cluster, Link
from opweave.formats.read import read_graph
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import Job
from opweave.predict.site import Site
from opweave.predict.step import step_of

EXCHANGES = ("all-reduce", "sync-ps", "async-ps")
STRATEGIES = (*EXCHANGES, "pipeline")
NO_BACKWARD, NO_SIZES = "no backward pass", "no tensor sizes"


@pytest.fixture
def predict(opweave):
    def run(file, strategy, *flags, workers="1"):
        facts = json.loads(opweave("predict", file, "--strategy", strategy, "--workers", workers, "--json", *flags))
        for point in facts["points"]:
            assert 0 < point["interval"][0] <= point["steps_per_s"] <= point["interval"][1] < math.inf
        return [point["steps_per_s"] for point in facts["points"]], " ".join(facts["notes"])

    return run


def write_table(folder, rows, columns=""):
    (path := folder / "layers.csv").write_text(
        f"name,forward_ms,backward_ms{columns}\n" + "".join(f"layer{number},{row}\n" for number, row in enumerate(rows))
    )
    return path


@pytest.mark.parametrize(
    ("name", "step_s", "strategies"),
    [
        ("hta/amd_mi250_train.json.gz", 0.00929, EXCHANGES),
        ("hta/nccl_data.json.gz", 0.2224, ["all-reduce"]),
        ("hta/ns_resolution_rank0.json.gz", 0.0956, ["sync-ps"]),
        ("kineto/resnet50_num_workers_0.pt.trace.json.gz", 0.1763, ["all-reduce"]),
    ],
)
def test_one_worker_takes_as_long_as_the_traced_step(predict, data, name, step_s, strategies):
    for strategy in strategies:
        (rate,), notes = predict(data / name, strategy)
        assert 1 / rate == pytest.approx(step_s, rel=0.03)
        assert "collectives are left out" in notes


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "name", ["tensorflow-net/xor.meta", "tensorflow-net/word_cnn.meta", "tensorboard/mnist_train.tfevents.gz"]
)
def test_a_graph_without_costs_says_that_its_times_are_estimates(opweave, predict, data, name, strategy):
    work_s = json.loads(opweave("inspect", data / name, "--json"))["work_s"]
    (one, two), notes = predict(data / name, strategy, "--microbatches", 1, workers="1,2")
    assert 1 / one == pytest.approx(work_s, rel=0.1)
    assert 0.9 * one <= two <= 2.01 * one
    assert "none is measured" in notes


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_training_graph_takes_its_times_from_costs(predict, data, tmp_path, strategy):
    """The timeline runs the graph's own operators one after another, for a millisecond each."""
    graph, timeline = data / "tensorflow-net/xor.meta", tmp_path / "timeline.json"
    ops = read_graph(graph).graph.ops
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "/job:localhost/device:CPU:0 Compute"}}]
    for number, op in enumerate(ops):
        span = {"ph": "X", "cat": "Op", "pid": 1, "tid": 0, "ts": 1000 * number, "dur": 1000}
        events.append({**span, "name": op.type, "args": {"name": op.name, "op": op.type}})
    timeline.write_text(json.dumps({"traceEvents": events}))
    (rate,), notes = predict(graph, strategy, "--costs", timeline, "--microbatches", 1)
    assert 1 / rate == pytest.approx(len(ops) / 1000, rel=0.1)
    assert "none is measured" not in notes


@pytest.mark.parametrize(
    ("name", "costs", "strategies", "lack", "remedy"),
    [
        ("hta/alexnet.json.gz", None, STRATEGIES, NO_BACKWARD, "Profile whole training steps"),
        ("hta/cpu_only.json.gz", None, STRATEGIES, NO_BACKWARD, "Profile whole training steps"),
        ("hta/amd_mi250_train.json.gz", None, ["pipeline"], "no data flow", "TrainStep.save_profile"),
        ("tf-timeline/anna_timeline.json", None, EXCHANGES, NO_SIZES, "--costs"),
        ("tf-timeline/riptide_timeline.json", None, EXCHANGES, NO_SIZES, "--costs"),
        ("tensorflow/nested_loop.pbtxt", None, STRATEGIES, NO_BACKWARD, "training graph"),
        ("tensorflow/tfprof_graph.pbtxt", "tensorflow/tfprof_run_meta", STRATEGIES, NO_BACKWARD, "training graph"),
        ("onnx/light_squeezenet.onnx", None, STRATEGIES, NO_BACKWARD, "layer table"),
    ],
)
def test_a_file_that_lacks_something_says_what(opweave, data, name, costs, strategies, lack, remedy):
    for strategy in strategies:
        flags = ["--costs", data / costs] if costs else []
        message = opweave("predict", data / name, "--strategy", strategy, *flags, status=2)
        assert name in message and lack in message and remedy in message


def test_a_pipeline_from_a_timeline_says_that_it_has_no_sizes(predict, data):
    (rate,), notes = predict(data / "tf-timeline/riptide_timeline.json", "pipeline", "--microbatches", 1)
    assert 1 / rate == pytest.approx(0.001412, rel=0.01)
    assert "no sizes of what passes between layers" in notes


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("microbatches", [1, 8])
def test_a_pipeline_meets_the_closed_form(predict, tmp_path, schedule, microbatches):
    """M micro-batches take M + P - 1 turns of one stage."""
    flags = "--schedule", schedule, "--microbatches", microbatches
    rates, _ = predict(write_table(tmp_path, ["10,20"] * 8), "pipeline", *flags, workers="1,2,4,8")
    assert rates == pytest.approx([microbatches / ((microbatches + p - 1) * 0.24 / p) for p in (1, 2, 4, 8)])


def test_replicas_of_a_pipeline_add_the_first_stages_all_reduce(tmp_path):
    step = step_of(read_graph(write_table(tmp_path, ["10,20,100000000"] * 2, ",parameter_bytes")))
    site = Site(Cluster.uniform(1, Link(1e9)))
    model = PipelineModel(step, site, Job("pipeline", microbatches=8, schedule="1f1b", replicas=4))
    assert model.predict(8).steps_per_s == pytest.approx(4 * 8 / (9 * 0.03 + 2 * 3 / 4 * 0.1))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_step_that_only_updates_is_refused(opweave, tmp_path, strategy):
    ops = [
        {"name": "f", "seconds": 0, "phase": "forward", "parameter_bytes": 8},
        {"name": "b", "seconds": 0, "phase": "weight_grad", "inputs": ["f"]},
        {"name": "u", "seconds": 1, "phase": "update", "inputs": ["b"]},
    ]
    (graph := tmp_path / "graph.json").write_text(json.dumps({"format": "opweave-graph", "version": 1, "ops": ops}))
    assert "takes any time" in opweave("predict", graph, "--strategy", strategy, status=2)
