"""TensorFlow's graphs and traces: small ones with answers in closed form, the public ones, and damaged ones."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto import config_pb2, event_pb2, meta_graph_pb2
from tensorflow_files import (
    CALLS,
    GRADIENT,
    META_GRAPH,
    TRAINING,
    assert_sound,
    binary,
    event_file,
    func,
    function,
    inner,
    integers,
    load,
    node,
    ops_of,
    read,
    run_metadata,
    saved_model,
    shape,
    source,
    timeline,
)

from opweave.core.errors import OpweaveError
from opweave.core.estimates import ESTIMATE_NOTE, estimate_s
from opweave.formats.records import FileInput
from opweave.formats.tensorflow.detect import is_tensorflow_proto
from opweave.formats.tensorflow.timeline import is_tensorflow_timeline
from opweave.formats.with_costs import with_costs

ENCODINGS = [
    ("GraphDef", f"# A comment.\n{TRAINING} field_from_the_future {{ size: 1 }}".encode()),
    ("GraphDef", binary(TRAINING)),
    ("MetaGraph", META_GRAPH.encode()),
    ("MetaGraph", binary(META_GRAPH, meta_graph_pb2.MetaGraphDef)),
    ("SavedModel", f"saved_model_schema_version: 1 meta_graphs {{ {META_GRAPH} }}".encode()),
    ("SavedModel", saved_model(binary(META_GRAPH, meta_graph_pb2.MetaGraphDef))),
    ("event file", event_file(event_pb2.Event(graph_def=binary(TRAINING)))),
]


@pytest.mark.parametrize(("kind", "content"), ENCODINGS, ids=[kind for kind, _ in ENCODINGS])
def test_every_encoding_gives_the_same_operators_and_refuses_truncation(kind, content):
    graph = read(content)
    assert graph.source.kind == f"TensorFlow {kind}"
    assert graph.ops == read(TRAINING).ops
    assert is_tensorflow_proto(content[:-5])
    with pytest.raises(OpweaveError, match="truncated"):
        read(content[:-5])


def test_times_and_sizes_follow_from_shapes():
    graph, ops = read(TRAINING), ops_of(TRAINING)
    product_s = estimate_s(1000, 4 * (100 + 1000 + 10))
    assert ops["dense/MatMul"].seconds == {"gpu": product_s}
    assert ops[GRADIENT + "MatMul"].seconds == ops[GRADIENT + "MatMul_1"].seconds == product_s
    assert ops["loss"].output_bytes == 4
    assert ops[GRADIENT + "MatMul_1"].inputs == ["x", FileInput("loss", 40)]
    assert ops["apply"].after == [GRADIENT + "MatMul"]
    assert graph.source.times == "estimated"
    assert graph.source.notes[0] == ESTIMATE_NOTE
    assert "taken as 1" in graph.source.notes[1]


def test_phases_layers_and_parameters():
    ops = ops_of(TRAINING)
    passes = ["dense/MatMul", GRADIENT + "MatMul", GRADIENT + "MatMul_1", "apply"]
    assert [ops[name].phase for name in passes] == ["forward", "input_grad", "weight_grad", "update"]
    assert {ops[name].layer for name in passes[:3]} == {"dense"}
    assert {name for name, op in ops.items() if op.phase is None} == {
        *("size", "noise", "dense/w/Assign", "init", "save/SaveV2")
    }
    assert (ops["noise"].seconds, ops["save/SaveV2"].seconds) == (0, {"cpu": 0})
    assert {name: op.parameter_bytes for name, op in ops.items() if op.parameter_bytes} == {"dense/w": 4000}
    assert ops["dense/w/velocity"].memory_bytes == 4000
    together = {name for name, op in ops.items() if op.colocate == "dense/w"}
    assert together == {"dense/w", "dense/w/velocity", "dense/w/Assign", "apply"}


def test_a_convolution_and_its_gradients_cost_the_same():
    window = {"strides": "list { i: [1, 2, 2, 1] }", "padding": 's: "VALID"'}
    ops = ops_of(
        source("x", "Placeholder", 2, 9, 9, 3)
        + source("w", "VariableV2", 3, 3, 3, 5)
        + node("y", "Conv2D", "x", "w", **window)
        + node("shapes", "ShapeN", "x", "w")
        + node("dx", "Conv2DBackpropInput", "shapes", "w", "y", T="type: DT_FLOAT", **window)
        + node("dw", "Conv2DBackpropFilter", "x", "shapes:1", "y", **window)
    )
    x, w, y = 2 * 9 * 9 * 3, 3 * 3 * 3 * 5, 2 * 4 * 4 * 5
    assert [ops[name].output_bytes for name in ("y", "dx", "dw")] == [4 * y, 4 * x, 4 * w]
    assert ops["y"].seconds == estimate_s(y * 27, 4 * (x + w + y))
    assert ops["dx"].seconds == ops["dw"].seconds == estimate_s(y * 27, 4 * (x + w + y + 4))


def test_only_a_gather_on_a_weight_is_an_embedding_and_it_reads_only_its_rows():
    table = f"tensor {{ dtype: DT_FLOAT tensor_{shape(1000, 8)} }}"
    ops = ops_of(
        node("table", "Const", dtype="type: DT_FLOAT", value=table)
        + integers("ids", 1, 2, 3)
        + node("rows", "Gather", "table", "ids")
        + node("again", "Gather", "rows", "ids")
    )
    assert (ops["rows"].type, ops["again"].type) == ("embedding", "Gather")
    assert ops["rows"].seconds == estimate_s(0, 2 * 3 * 8 * 4)
    assert ops["table"].parameter_bytes == 32000


def test_colocation_is_transitive_and_the_variable_decides_the_kind():
    graph = read(
        source("v", "VariableV2", 2, device="/cpu:0")
        + node("a", "NoOp", device="/device:GPU:1", _class='list { s: "loc:@v" s: "loc:@pruned" }')
        + node("b", "NoOp", device="/device:GPU:1", _class='list { s: "loc:@pruned" }')
        + node("free", "NoOp", device="/job:worker/task:0")
    )
    assert [(op.colocate, op.seconds) for op in graph.ops] == [("v", {"cpu": 0})] * 3 + [("", 0)]
    assert "soft placement" in graph.source.notes[-1]


def test_a_loop_is_opened_and_its_exit_waits_for_the_body():
    graph = read(
        source("x", "Placeholder", 5)
        + node("enter", "Enter", "x")
        + node("merge", "Merge", "enter", "next")
        + node("go", "LoopCond", "merge")
        + node("switch", "Switch", "merge", "go")
        + node("body", "Tanh", "switch:1")
        + node("next", "NextIteration", "body")
        + node("exit", "Exit", "switch")
    )
    ops = {op.name: op for op in graph.ops}
    assert (ops["merge"].inputs, ops["exit"].after, ops["body"].inputs) == (["enter"], ["next"], ["switch"])
    assert ops["body"].seconds == estimate_s(0, 40)
    assert "counts once" in graph.source.notes[-1]


def test_functions_are_inlined_except_savers():
    ops = ops_of(CALLS)
    assert ops["out"].inputs == ["call/layer/product"]
    assert ops["call/layer/product"].seconds == estimate_s(4 * 8 * 2, 4 * (32 + 16 + 8))
    assert (ops["call/layer/read"].colocate, ops["w"].output_bytes, ops["w"].parameter_bytes) == ("w", 0, 64)
    assert [(name, op.phase) for name, op in ops.items() if name.startswith("saver")] == [("saver", None)]


def test_functional_loops_and_branches_wait_for_their_condition():
    ops = ops_of(
        source("x", "Placeholder", 6)
        + node("while", "While", "x", cond=func("f"), body=func("f"))
        + node("if", "If", "x", "while", then_branch=func("f"), else_branch=func("f"))
        + node("out", "Relu", "if")
        + function("f", "a", inner("y", "Tanh", "a"), "y:y:0")
    )
    assert ops["while/body/y"].after == ["while/cond/y"]
    assert (ops["if/else/y"].inputs, ops["if/else/y"].after) == (["while/body/y"], ["x"])
    assert ops[ops["out"].inputs[0]].inputs == ["if/then/y", "if/else/y"]
    assert ops["out"].output_bytes == 24


def test_only_one_signature_counts():
    signatures = "".join(
        f'signature_def {{ key: "{key}" value {{ outputs {{ key: "y" value {{ name: "{key}:0" }} }} }} }}'
        for key in ("other", "serving_default")
    )
    calls = "".join(node(key, "PartitionedCall", "x", "w", f=func("dense")) for key in ("other", "serving_default"))
    ops = ops_of(f"graph_def {{ {CALLS} {calls} }} {signatures}")
    assert "serving_default/product" in ops
    assert "other/product" not in ops


def chain(length, calls_each):
    bodies = ("".join(inner(f"c{n}", f"f{level + 1}") for n in range(calls_each)) for level in range(length))
    return node("a", "f0") + "".join(function(f"f{level}", "", body) for level, body in enumerate(bodies))


BAD_FILES = {
    "cycle.*a -> b -> a": node("a", "Relu", "b") + node("b", "Relu", "a"),
    "'a' has the input 'ghost'": node("a", "Relu", "ghost:1"),
    "two nodes are named 'a'": node("a", "NoOp") * 2,
    "no nodes": "versions { producer: 1 }",
    "'f' calls itself": node("a", "f") + function("f", "", inner("b", "f")),
    "takes 1 inputs, but node 'a' gives it 0": node("a", "f") + function("f", "x", ""),
    "more than the limit": chain(40, 2),
    "function 'f100' are nested more than 100": chain(200, 1),
    "nested more than 100 deep at line 1": "node { " + "unknown { " * 5000,
    "neither a graph nor": event_file(),
    "records no operators": "step_stats { }",
    "'a' has the impossible duration -1": timeline({"/cpu:0": [("a", 0, -1)]}),
    "timeline is truncated": timeline({"/cpu:0": [("a", 0, 1)]})[:-9],
    "timeline is nested too deeply": timeline({"/cpu:0": []})[:-1] + b', "x": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_get_their_cause(message):
    with pytest.raises(OpweaveError, match=message):
        read(BAD_FILES[message])


@pytest.mark.parametrize("has_merged_stream", [True, False])
def test_a_kernel_counts_once_and_repeats_are_summed(has_merged_stream):
    kernels, copies = [("conv", 20, 7), ("conv", 30, 3)], [("MEMCPYHtoD", 40, 10)]
    tracks = {
        "/job:a/device:GPU:0": [("conv", 0, 500, "while/body/_4/step")],
        "/job:a/device:CPU:0": [("while/body/_4/step", 0, 2, "conv"), ("while/body/_4/step", 5, 4, "conv")],
        "/device:GPU:0/stream:14": kernels + copies,
        "/device:GPU:0/stream:all": kernels if has_merged_stream else [],
        "/device:GPU:0/memcpy": copies,
        "/host:CPU": [("conv", 0, 500)],
    }
    graph = read(timeline(tracks))
    assert_sound(graph)
    assert {op.name: (op.seconds, op.ran_on) for op in graph.ops} == {
        "conv": (10e-6, "/job:a/device:GPU:0"),
        "while/body/step": (6e-6, "/job:a/device:CPU:0"),
    }
    assert (graph.source.times, graph.source.counts["kernels"], graph.profile.step_s) == ("measured", 2, 500e-6)


def test_a_trace_without_inputs_has_no_data_flow():
    assert not read(timeline({"/cpu:0": [("a", 0, 1)]})).source.has_data_flow


@pytest.mark.parametrize("content", [run_metadata(), binary(run_metadata(), config_pb2.RunMetadata)], ids=type)
def test_run_metadata_alone_and_as_costs(content):
    product = ops_of(content)["dense/MatMul"]
    assert (product.type, product.seconds, product.inputs, product.output_bytes) == ("MatMul", 30e-6, ["x"], 1280)

    graph = with_costs(read(TRAINING), read(content))
    ops = {op.name: op for op in graph.ops}
    assert (ops["dense/MatMul"].seconds, ops["dense/MatMul"].output_bytes) == ({"gpu": 30e-6}, 1280)
    assert (ops["apply"].seconds, ops["save/SaveV2"].seconds) == (0, {"cpu": 0})
    assert (graph.source.times, graph.profile.step_s) == ("measured", 60e-6)
    assert ESTIMATE_NOTE not in graph.source.notes
    assert "2 of 14 operators" in graph.source.notes[-1]
    assert "20.0% of the measured time" in graph.source.notes[-1]


def test_costs_must_be_measured_and_match():
    with pytest.raises(OpweaveError, match="no measured times"):
        with_costs(read(TRAINING), read(TRAINING))
    with pytest.raises(OpweaveError, match="same model"):
        with_costs(read(TRAINING), read(timeline({"/cpu:0": [("other", 0, 1)]})))


def test_an_event_file_costs_its_graph_by_its_traced_steps():
    runs = [binary(run_metadata(product_us), config_pb2.RunMetadata) for product_us in (900, 30, 40)]
    steps = [event_pb2.Event(tagged_run_metadata={"run_metadata": run}) for run in runs]
    product = ops_of(event_file(event_pb2.Event(graph_def=binary(TRAINING)), *steps))["dense/MatMul"]
    assert (product.seconds, product.samples_s) == ({"gpu": 40e-6}, [900e-6, 30e-6, 40e-6])


PUBLIC_FILES = {
    "tensorflow-net/xor.meta": 71,
    "tensorflow-net/word_cnn.meta": 403,
    "tensorflow-net/att_rnn_untrained.meta.gz": 2916,
    "tensorflow-net/InceptionV3.meta.gz": 11040,
    "tensorflow-net/cond_test.meta": 14,
    "tensorboard/mnist_graph.pbtxt": 364,
    "tensorboard/mnist_train.tfevents.gz": 363,
    "tensorflow/nested_loop.pbtxt": 41,
    "tensorflow/tfprof_graph.pbtxt": 31,
    "tensorflow/tfprof_run_meta": 7,
    "tf-timeline/anna_timeline.json": 201,
    "tf-timeline/riptide_timeline.json": 47,
}


@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_public_files_open(data, name):
    graph = read(load(data / name))
    assert len(graph.ops) == graph.source.counts["nodes"] == PUBLIC_FILES[name]
    assert_sound(graph)


def test_no_other_public_file_is_taken_for_tensorflow(data):
    contents = {path.relative_to(data).as_posix(): load(path) for path in data.rglob("*") if path.is_file()}
    taken = {
        name for name, content in contents.items() if is_tensorflow_proto(content) or is_tensorflow_timeline(content)
    }
    assert taken == set(PUBLIC_FILES)
    assert not any(map(is_tensorflow_proto, [b"", b"node,forward_ms\n", b"node = {a = 1}", b"\n\n[network]"]))


@pytest.mark.parametrize("name", ["xor.meta", "word_cnn.meta"])
def test_shape_rules_agree_with_the_shapes_that_tensorflow_recorded(data, name):
    graph = meta_graph_pb2.MetaGraphDef.FromString(load(data / "tensorflow-net" / name)).graph_def
    recorded = read(graph.SerializeToString()).ops
    for definition in graph.node:
        definition.attr.pop("_output_shapes", None)
    assert read(graph.SerializeToString()).ops == recorded


def test_reading_imports_no_framework_and_names_a_missing_extra():
    script = f"""
import sys
from opweave.formats.tensorflow.detect import is_tensorflow_proto
from opweave.formats.tensorflow.protos import read_tensorflow_proto
content = {binary(node("a", "NoOp"))!r}
assert is_tensorflow_proto(content) and "google.protobuf" not in sys.modules
sys.modules["tensorboard"] = None
try:
    read_tensorflow_proto(content)
except Exception as error:
    print(type(error).__name__, error)
del sys.modules["tensorboard"]
read_tensorflow_proto(content)
assert not {{"torch", "tensorflow"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("OpweaveError")
    assert 'pip install "opweave[tensorboard]"' in output


INTACT = [content for _, content in ENCODINGS] + [
    binary(CALLS),
    binary(run_metadata(), config_pb2.RunMetadata),
    timeline({"/cpu:0": [("a", 0, 1), ("b", 2, 1, "a:1", "^a")]}),
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(INTACT) - 1), st.randoms(use_true_random=True), st.binary(min_size=1, max_size=2))
def test_damaged_bytes_give_a_sound_graph_or_one_error(index, random, noise):
    content = bytearray(INTACT[index])
    at = random.randrange(len(content))
    content[at : at + random.choice([0, len(noise), len(noise), len(content)])] = noise
    try:
        graph = read(bytes(content))
    except OpweaveError:
        return
    assert_sound(graph)
