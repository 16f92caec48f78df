"""ONNX models: closed-form costs, published figures, and damaged files."""

import contextlib
import gzip
import os
import signal
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.core.errors import OpweaveError
from opweave.core.estimates import ESTIMATE_NOTE, estimate_s
from opweave.formats.onnx.isolation import run_isolated
from opweave.formats.onnx.model import is_onnx, read_onnx
from opweave.formats.records import FileInput

onnx = pytest.importorskip("onnx")


def model(graph, functions="", weights=None):
    """From ONNX's text syntax. `weights` gives shapes by name."""
    header = '<ir_version: 10, opset_import: ["": 23, "local": 1, "com.microsoft": 1]>\n'
    proto = onnx.parser.parse_model(f"{header}g {graph}\n{functions}")
    for name, shape in (weights or {}).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, np.float32), name))
    return proto


def read(*args, **kwargs):
    return read_onnx(model(*args, **kwargs).SerializeToString())


@pytest.fixture
def count_multiplications(monkeypatch):
    """Makes a node's seconds its number of multiplications."""
    monkeypatch.setattr("opweave.formats.onnx.costs.estimate_s", lambda count=0, _=0: float(count))


@pytest.mark.parametrize(
    ("inputs", "node", "multiplications"),
    [
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv <group=2> (a, b)", 6 * 6 * 6 * 2 * 9),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "com.microsoft.FusedConv <group=2> (a, b)", 6 * 6 * 6 * 2 * 9),
        ("float[1,4,8,8] a, float[4,5,2,2] b", "ConvTranspose <strides=[2,2]> (a, b)", 4 * 64 * 5 * 4),
        ("float[3,2] a, float[5,3] b", "Gemm <transA=1, transB=1> (a, b)", 2 * 3 * 5),
        ("float[7,2,3] a, float[3,5] b", "MatMul (a, b)", 7 * 2 * 3 * 5),
        ("uint8[2,3] a, uint8[3,5] b, float s, uint8 z", "QLinearMatMul (a, s, z, b, s, z, s, z)", 2 * 3 * 5),
        ("float[2,32] a, uint8[5,1,16] b", "com.microsoft.MatMulNBits <K=32, N=5> (a, b)", 2 * 32 * 5),
        ("float[7,4,2,3] a, float[7,4,3,5] b", 'Einsum <equation="...ij,...jk->...ik"> (a, b)', 28 * 2 * 3 * 5),
        ("float[9,2,3] a, float[1,20,3] w, float[1,20,5] r", "LSTM <hidden_size=5> (a, w, r)", 9 * 2 * 20 * (3 + 5)),
        ("float[2,4,5,8] q, float[2,4,7,8] k", "Attention (q, k, k)", 2 * (2 * 4 * 5 * 7 * 8)),
    ],
)
def test_multiplications(count_multiplications, inputs, node, multiplications):
    assert read(f"({inputs}) => (y) {{ y = {node} }}").ops[0].seconds == multiplications


def test_a_shared_weight_counts_once_and_only_a_gather_on_it_is_an_embedding():
    graph = read(
        "(int64[N,3] ids) => (y) <int64[1] at = {0}> { e = Gather(w, ids) t = Transpose(w) "
        "m = MatMul(e, t) y = Gather(m, at) }",
        weights={"w": (10, 4)},
    )
    assert [(op.type, op.parameter_bytes, op.output_bytes) for op in graph.ops] == [
        ("embedding", 160, 48),
        ("Transpose", 0, 160),
        ("MatMul", 0, 120),
        ("Gather", 0, 120),
    ]
    assert graph.ops[2].seconds == estimate_s(3 * 4 * 10, 48 + 160 + 120)
    assert graph.source.notes[:2] == [ESTIMATE_NOTE, "Symbolic dimensions are taken as 1, in these inputs: ids."]


def test_a_filled_constant_is_a_weight_unless_its_shape_follows_the_input():
    maker, product, _, zeros = read(
        "(float[2,3] x) => (y) <int64[2] s = {3,5}> "
        "{ w = ConstantOfShape(s) m = MatMul(x, w) d = Shape(m) y = ConstantOfShape(d) }"
    ).ops
    assert (maker.seconds, maker.parameter_bytes, product.parameter_bytes) == (estimate_s(), 0, 60)
    assert maker.colocate == product.colocate != ""
    assert (zeros.output_bytes, zeros.parameter_bytes, zeros.colocate) == (40, 0, "")


def test_external_and_sparse_weights_count_without_being_loaded():
    proto = model("(float[1,4] x) => (y) { m = MatMul(x, w) y = MatMul(m, s) }")
    external = proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT16, dims=[4, 10**9])
    external.data_location = onnx.TensorProto.EXTERNAL
    external.external_data.add(key="location", value="absent.bin")
    sparse = proto.graph.sparse_initializer.add(dims=[10**9, 2])
    sparse.values.name, sparse.values.data_type = "s", onnx.TensorProto.INT8
    assert [op.parameter_bytes for op in read_onnx(proto.SerializeToString()).ops] == [8e9, 2e9]


def test_computed_shapes_are_followed():
    graph = read(
        "(float[2,12] x) => (y) <int64[2] by = {1,4}, int64[1] rest = {-1}> "
        "{ s = Shape(x) d = Div(s, by) t = Concat <axis=0> (d, rest) r = Reshape(x, t) y = MatMul(r, w) }",
        weights={"w": (4, 7)},
    )
    assert (graph.ops[-1].output_bytes, graph.source.notes) == (4 * 2 * 3 * 7, [ESTIMATE_NOTE])


def test_an_unknown_operator_is_noted_and_stops_nothing():
    graph = read("(float[2,3] x) => (y) { a = local.Mystery(x) y = MatMul(a, w) }", weights={"w": (3, 5)})
    assert graph.ops[1].output_bytes == 40
    assert "1 of the nodes (Mystery)" in graph.source.notes[1]


def test_outputs_keep_their_own_sizes_in_an_unsorted_model():
    split, first, second = read(
        "(float[10] x) => (y, z) <int64[2] s = {3,7}> { y = Relu(a) z = Add(b, b) a, b = Split(x, s) }"
    ).ops
    assert (split.output_bytes, first.inputs, second.inputs) == (12, [split.name], [FileInput(split.name, 28)])


def test_bodies_bring_their_edges_weights_and_time(count_multiplications):
    relu, loop = read(
        "(float[2,3] x, int64 n, bool c) => (y) { r = Relu(x) y = Loop(n, c, x) <body = "
        "b (int64 i, bool go, float[?,?] h) => (bool on, float[?,?] out) "
        "{ on = Identity(go) m = MatMul(h, w) out = Add(m, r) }> }",
        weights={"w": (3, 3)},
    ).ops
    assert (loop.inputs, loop.parameter_bytes, loop.output_bytes) == ([relu.name], 36, 24)
    assert loop.seconds == pytest.approx(2 * 3 * 3, abs=0.01)


FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>\nTwice (a) => (c) {{ b = Relu(a) c = {}(b) }}'
CALLS = "(float[4] x) => (y) { m = local.Twice(x) y = local.Twice(m) }"


def test_functions_are_inlined():
    ops = read(CALLS, FUNCTION.format("Neg")).ops
    assert [(op.type, op.output_bytes) for op in ops] == [("Relu", 16), ("Neg", 16)] * 2


def test_names_are_unique_and_give_layers():
    proto = model("(float[4] x) => (y) { a = Relu(x) b = Relu(a) c = Relu(b) y = Relu(c) }")
    for node, name in zip(proto.graph.node, ["/net/blocks/blocks.0/act/Relu"] * 2 + ["", "Relu_2"], strict=True):
        node.name = name
    ops = read_onnx(proto.SerializeToString()).ops
    assert len({op.name for op in ops}) == 4
    assert [op.layer for op in ops] == ["net.blocks.0.act"] * 2 + ["", ""]


@pytest.mark.parametrize(
    ("graph", "functions", "message"),
    [
        ("(float[4] x) => (y) { a = Add(x, y) y = Relu(a) }", "", "cycle.*Add_0.*Relu_1"),
        ("(float[4] x) => (y) { y = Add(x, lost) }", "", "unknown input 'lost'"),
        ("(float[4] x) => (y) { y = Relu(x) y = Neg(x) }", "", "both write 'y'"),
        (CALLS, FUNCTION.format("local.Twice"), "'Twice' calls itself"),
    ],
)
def test_messages(graph, functions, message):
    with pytest.raises(OpweaveError, match=message):
        read(graph, functions)


def test_the_extra_is_needed_only_for_reading(monkeypatch):
    content = model(CALLS).SerializeToString()
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert is_onnx(content)
    with pytest.raises(OpweaveError, match=r'pip install "opweave\[onnx\]"'):
        read_onnx(content)


def test_a_crash_or_a_runaway_costs_only_the_child():
    assert run_isolated(lambda: b"fine", 2**28, 60) == b"fine"
    assert run_isolated(lambda: os.kill(os.getpid(), signal.SIGFPE) or b"", 2**28, 60) is None
    if sys.platform == "linux":
        assert run_isolated(lambda: bytes(2**30)[:1], 2**28, 60) is None


def content_of(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize(
    ("name", "parameters", "multiplications"),
    [("light_resnet50.onnx", 25.6e6, 4.1e9), ("light_densenet121.onnx.gz", 8.0e6, 2.85e9)],
)
def test_published_figures(data, count_multiplications, name, parameters, multiplications):
    graph = read_onnx(content_of(data / "onnx" / name))
    assert sum(op.parameter_bytes for op in graph.ops) / 4 == pytest.approx(parameters, rel=0.02)
    assert sum(op.seconds for op in graph.ops) == pytest.approx(multiplications, rel=0.02)
    assert (graph.source.times, graph.source.notes) == ("estimated", [ESTIMATE_NOTE])


def test_only_models_are_recognised(data):
    for path in (*data.glob("onnx/*"), *data.glob("tensor*/*")):
        assert is_onnx(content_of(path)) == (".onnx" in path.name), path
    meta_graph = (data / "tensorflow-net" / "xor.meta").read_bytes()[:100]
    assert not is_onnx(b"\x08\x01\x12\x64" + meta_graph)  # A SavedModel.


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.99])
def test_a_truncated_model_is_recognised_and_refused(kept):
    whole = model(CALLS).SerializeToString()
    content = whole[: int(len(whole) * kept)]
    assert is_onnx(content)
    with pytest.raises(OpweaveError, match="truncated"):
        read_onnx(content)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_graph_or_a_message(edits):
    proto = model(
        "(float[1,1,4,4] x) => (y) "
        "{ c = Conv <strides=[1,1]> (x, w) s = Shape(c) r = Reshape(c, s) y = local.Twice(r) }",
        FUNCTION.format("Neg"),
        {"w": (1, 1, 2, 2)},
    )
    content = bytearray(proto.SerializeToString())
    for position, byte in edits:
        content[position % len(content)] = byte
    is_onnx(bytes(content))
    with contextlib.suppress(OpweaveError):
        assert all(op.seconds > 0 and op.output_bytes >= 0 for op in read_onnx(bytes(content)).ops)


def test_shape_gives_dynamic_axes_their_sizes(opweave, tmp_path):
    def saved(name, shape):
        proto = model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")
        (tmp_path / name).write_bytes(proto.SerializeToString())
        return tmp_path / name

    dynamic, fixed = saved("dynamic.onnx", "batch, ?, 64"), saved("fixed.onnx", "32, 100, 64")
    assert "batch, x.1" in opweave("inspect", dynamic, "--json")
    sized = opweave("inspect", dynamic, "--shape", "batch=32", "--shape", "x.1=100", "--json")
    assert sized == opweave("inspect", fixed, "--json")
    assert "Its dynamic axes are 'batch', 'x.1'" in opweave("inspect", dynamic, "--shape", "bach=2", status=2)
    assert "such as batch=32" in opweave("inspect", dynamic, "--shape", "batch", status=2)
