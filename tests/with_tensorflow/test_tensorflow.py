"""What needs TensorFlow itself. Each network is described once, and built in all three frameworks."""

import json
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from onnx import helper, numpy_helper

from opweave import OpweaveError, TrainStep, save_tensorflow_profile
from opweave.formats.read import read_graph
from opweave.predict.step import step_of
from opweave.tune.runner import TrialRunner

WIDTH = 4  # Of every tensor. A network is a list of (kind, inputs); node 0 is the input, and -1 the node before.


def chain(first, length, kind="conv"):
    return [(kind, [first]), *[(kind, [-1])] * (length - 1)]


def inception():
    return [*chain(0, 1), *chain(0, 2), *chain(0, 3), *chain(0, 1), ("add", [1, 3]), ("add", [6, 7]), ("add", [8, 9])]


def resnet50():
    nodes = chain(0, 1)
    for is_first in (block == 0 for blocks in (3, 4, 6, 3) for block in range(blocks)):
        start = len(nodes)
        nodes += [*chain(start, 3), *chain(start, 1) * is_first, ("add", [start + 3, start + 4 * is_first])]
    return nodes + chain(-1, 1)


def squeezenet():
    nodes = chain(0, 1)
    for _ in range(8):
        squeezed = len(nodes) + 1
        nodes += [*chain(-1, 2), *chain(squeezed, 1), ("add", [squeezed + 1, -1])]
    return nodes + chain(-1, 1)


def ncf():
    return [
        *[("embed", [0])] * 4,
        ("add", [1, 2]),
        ("add", [3, 4]),
        *chain(-1, 3, "dense"),
        ("add", [5, -1]),
        *chain(-1, 1, "dense"),
    ]


def evaluate(nodes, first, apply):
    values = [first]
    for number, (kind, inputs) in enumerate(nodes):
        values.append(apply(number, kind, *(values[source] for source in inputs)))
    return values[-1]


def batch_of(nodes):
    return np.zeros(2, "int64") if nodes[0][0] == "embed" else np.ones((2, WIDTH, WIDTH, WIDTH), "float32")


def keras_model(nodes):
    layers, batch = keras.layers, batch_of(nodes)
    kinds = {
        "conv": lambda: layers.Conv2D(WIDTH, 1),
        "dense": lambda: layers.Dense(WIDTH),
        "embed": lambda: layers.Embedding(3, WIDTH),
    }
    first = keras.Input(batch.shape[1:], dtype=batch.dtype.name)
    model = keras.Model(
        first, evaluate(nodes, first, lambda _, kind, *x: x[0] + x[1] if kind == "add" else kinds[kind]()(*x))
    )
    model.compile("adam", "mse")
    return model, (batch, np.zeros((2, *model.output_shape[1:]), "float32"))


def save_keras(nodes, path):
    model, batch = keras_model(nodes)
    save_tensorflow_profile(model.train_step, (batch,), path)


def save_torch(nodes, path):
    nn = torch.nn
    kinds = {
        "conv": lambda: nn.Conv2d(WIDTH, WIDTH, 1),
        "dense": lambda: nn.Linear(WIDTH, WIDTH),
        "embed": lambda: nn.Embedding(3, WIDTH),
    }
    model = nn.ModuleList(kinds.get(kind, nn.Identity)() for kind, _ in nodes)

    def loss_fn(model, batch):
        return evaluate(nodes, batch, lambda at, kind, *x: x[0] + x[1] if kind == "add" else model[at](*x)).mean()

    with TrainStep(model, torch.optim.SGD(model.parameters(), 0.01), loss_fn, strict=True) as step:
        for _ in range(2):
            step(torch.from_numpy(batch_of(nodes)))
        step.save_profile(path)


def save_onnx(nodes, path):
    made, weights, batch = [], [], batch_of(nodes)
    kinds = {
        "conv": ("Conv", (WIDTH, WIDTH, 1, 1)),
        "dense": ("MatMul", (WIDTH, WIDTH)),
        "embed": ("Gather", (3, WIDTH)),
    }

    def apply(number, kind, *inputs):
        if kind != "add":
            weights.append(numpy_helper.from_array(np.ones(kinds[kind][1], "float32"), f"w{number}"))
            inputs = (*inputs, f"w{number}")[:: -1 if kind == "embed" else 1]
        made.append(helper.make_node(kinds.get(kind, ["Add"])[0], inputs, [f"v{number}"]))
        return f"v{number}"

    first = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(batch.dtype), batch.shape)
    last = helper.make_tensor_value_info(evaluate(nodes, "x", apply), onnx.TensorProto.FLOAT, None)
    path.write_bytes(helper.make_model(helper.make_graph(made, "net", [first], [last], weights)).SerializeToString())


@pytest.mark.parametrize(
    ("network", "width", "pools"),
    [(inception, 7 / 3, 2), (resnet50, 54 / 50, 1), (squeezenet, 26 / 18, 1), (ncf, 4, 4)],
)
def test_the_guideline_is_the_same_from_every_framework(opweave, tmp_path, network, width, pools):
    for save in (save_keras, save_torch, save_onnx):
        save(network(), path := tmp_path / save.__name__)
        found = json.loads(opweave("inspect", path, "--cores", 24, "--json"))
        assert (found["average_width"], found["pools"], found["threads"]) == (
            pytest.approx(width),
            pools,
            24 // pools,
        ), save


def test_a_keras_profile_leaves_the_model_alone_and_serves_place_and_predict(opweave, tmp_path):
    model, batch = keras_model(inception())
    model.train_on_batch(*batch)
    before = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    save_tensorflow_profile(tf.function(model.train_step), (batch,), path := tmp_path / "profile.json")
    for value, variable in zip(before, (*model.variables, *model.optimizer.variables), strict=True):
        np.testing.assert_array_equal(value, variable.numpy())
    found, ops = json.loads(opweave("inspect", path, "--json")), json.loads(path.read_text())["ops"]
    assert found["parameter_bytes"] == 4 * model.count_params() and not found["estimated"]
    assert all(found["work_s_by_phase"][phase] for phase in ("forward", "input_grad", "weight_grad", "update"))
    assert [min(op["samples_s"]) > 0 for op in ops if op["type"] == "Conv2DBackpropFilter"] == [True] * 7
    result = json.loads(
        opweave("predict", path, "--strategy", "sync-ps", "--workers", 4, "--bandwidth", "1kB/s", "--json")
    )
    assert result["points"][0]["samples_per_s"] == pytest.approx(2 * 1000 / (2 * found["parameter_bytes"]), rel=0.1)
    assert len({weight.gradient for weight in step_of(read_graph(path)).weights}) == 14
    (cluster := tmp_path / "cluster.toml").write_text('[[device]]\nname = "cpu"\ncount = 2\n')
    placed = json.loads(opweave("place", path, "--cluster", cluster, "--partitioner", "heft", "--json"))
    assert placed["makespan_s"] >= 0.999 * sum(found["work_s_by_phase"].values()) / 2
    with pytest.raises(OpweaveError, match="a tuple or list of its arguments"):
        save_tensorflow_profile(model.train_step, batch[0], path)


KERAS = """
import keras, numpy as np, tensorflow as tf
ids = keras.Input((), dtype="int32")
model = keras.Model(ids, keras.layers.Add()([keras.layers.Embedding(3, 1)(ids) for _ in range(4)]))
model.compile("sgd", "mse")
batch = np.zeros(8, "int32"), np.zeros((8, 1), "float32")
"""
SESSION = """
import tensorflow.compat.v1 as tf
tf.disable_eager_execution()
x = tf.Variable(tf.ones((4, 4)))
total = tf.add_n([x @ x for _ in range(4)])
session = tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=1))
session.run(tf.global_variables_initializer())
while True: session.run(total)
"""
SCRIPTS = {
    "Keras fit": KERAS + "model.fit(tf.data.Dataset.from_tensors(batch).repeat(), steps_per_epoch=10**9, verbose=0)",
    "train_on_batch": KERAS + "while True: model.train_on_batch(*batch)",
    "tf.function": KERAS + "score = tf.function(model)\nwhile True: score(batch[0])",
    "Session.run": SESSION,
}


@pytest.mark.parametrize("steps", SCRIPTS)
def test_the_probe_finds_steps_and_width(tmp_path, steps):
    with TrialRunner([sys.executable, "-c", SCRIPTS[steps]], tmp_path, least_s=0.3) as runner:
        outcome = runner.run({}, 120, "inspect")
    facts = outcome.facts
    assert outcome.step_s and "trouble" not in facts, outcome
    assert (facts["framework"], facts["width"], facts["steps"].startswith(steps)) == ("TensorFlow", 4, True)
    assert ("overridden" in facts) == (steps == "Session.run")
