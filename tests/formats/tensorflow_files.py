"""Builds small TensorFlow graphs and traces in each encoding."""

import gzip
import json
from graphlib import TopologicalSorter

from google.protobuf import text_format
from tensorboard.compat.proto import event_pb2, graph_pb2
from tensorboard.summary.writer.record_writer import masked_crc32c

from opweave.formats.tensorflow.protos import read_tensorflow_proto
from opweave.formats.tensorflow.timeline import is_tensorflow_timeline, read_tensorflow_timeline


def node(name, op, *inputs, device="", field="node", **attrs):
    edges = "".join(f' input: "{text}"' for text in inputs)
    values = "".join(f' attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items())
    return f'{field} {{ name: "{name}" op: "{op}" device: "{device}"{edges}{values} }}\n'


def shape(*sizes):
    return "shape {" + "".join(f" dim {{ size: {size} }}" for size in sizes) + " }"


def source(name, op, *sizes, **attrs):
    return node(name, op, dtype="type: DT_FLOAT", shape=shape(*sizes), **attrs)


def integers(name, *values):
    listed = "".join(f" int_val: {value}" for value in values)
    tensor = f"tensor {{ dtype: DT_INT32 tensor_{shape(len(values))}{listed} }}"
    return node(name, "Const", dtype="type: DT_INT32", value=tensor)


def inner(*arguments, **attrs):
    return node(*arguments, field="node_def", **attrs)


def function(name, arguments, body, *results):
    signature = "".join(f' input_arg {{ name: "{argument}" }}' for argument in arguments.split())
    signature += "".join(f' output_arg {{ name: "r{index}" }}' for index in range(len(results)))
    returns = "".join(f' ret {{ key: "r{index}" value: "{text}" }}' for index, text in enumerate(results))
    return f'library {{ function {{ signature {{ name: "{name}"{signature} }} {body}{returns} }} }}\n'


def func(name):
    return f'func {{ name: "{name}" }}'


def binary(text, message=graph_pb2.GraphDef):
    return text_format.Merge(text, message()).SerializeToString()


def saved_model(meta_graph):
    """Field 1 is the version, and field 2 the MetaGraph after its length."""
    size, length = len(meta_graph), b""
    while size >= 0x80:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    return b"\x08\x01\x12" + length + bytes([size]) + meta_graph


def event_file(*events):
    content = b""
    for event in (event_pb2.Event(file_version="brain.Event:2"), *events):
        record = event.SerializeToString()
        for part in (len(record).to_bytes(8, "little"), record):
            content += part + masked_crc32c(part).to_bytes(4, "little")
    return content


def read(content):
    content = content.encode() if isinstance(content, str) else content
    return read_tensorflow_timeline(content) if is_tensorflow_timeline(content) else read_tensorflow_proto(content)


def ops_of(content):
    return {op.name: op for op in read(content).ops}


def load(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def assert_sound(graph):
    edges = {op.name: [getattr(edge, "op", edge) for edge in op.inputs] + op.after for op in graph.ops}
    assert len(list(TopologicalSorter(edges).static_order())) == len(graph.ops)


GRADIENT = "train/gradients/dense/MatMul_grad/"
TRAINING = (
    source("x", "Placeholder", -1, 100)
    + source("dense/w", "VariableV2", 100, 10)
    + source("dense/w/velocity", "VariableV2", 100, 10)
    + integers("size", 100, 10)
    + node("noise", "RandomUniform", "size", dtype="type: DT_FLOAT")
    + node("dense/w/Assign", "Assign", "dense/w", "noise")
    + node("init", "NoOp", "^dense/w/Assign")
    + node("save/SaveV2", "SaveV2", "dense/w", device="/job:ps/device:CPU:0")
    + node("dense/w/read", "Identity", "dense/w")
    + node("dense/MatMul", "MatMul", "x", "dense/w/read:0", device="/gpu:0")
    + node("loss", "SoftmaxCrossEntropyWithLogits", "dense/MatMul", "x")
    + node(GRADIENT + "MatMul", "MatMul", "loss:1", "dense/w/read", transpose_b="b: true")
    + node(GRADIENT + "MatMul_1", "MatMul", "x", "loss:1", transpose_a="b: true")
    + node("apply", "ApplyMomentum", "dense/w", "dense/w/velocity", GRADIENT + "MatMul_1", f"^{GRADIENT}MatMul")
)
META_GRAPH = f"graph_def {{ {TRAINING} }}"
CALLS = (
    source("x", "Placeholder", 4, 8)
    + source("w", "VarHandleOp", 8, 2)
    + node("call", "StatefulPartitionedCall", "x", "w", f=func("model"))
    + node("out", "Relu", "call")
    + node("saver", "StatefulPartitionedCall", "w", f=func("__inference__traced_save_1"))
    + function("model", "a b", inner("layer", "dense", "a", "b"), "layer:r0:0")
    + function(
        "dense",
        "a b",
        inner("read", "ReadVariableOp", "b") + inner("product", "MatMul", "a", "read:value:0"),
        "product:product:0",
    )
    + function("__inference__traced_save_1", "a", inner("save", "SaveV2", "a"))
)


def run_metadata(product_us=30):
    return f"""step_stats {{ dev_stats {{ device: "/job:localhost/device:CPU:0"
      node_stats {{ node_name: "x" all_start_micros: 100 all_end_rel_micros: 10 timeline_label: "x = Placeholder()" }}
      node_stats {{ node_name: "dense/MatMul" all_start_micros: 120 all_end_rel_micros: {product_us}
        timeline_label: "[cpu 1kB] dense/MatMul = MatMul(x/_3, dense/w/read)"
        output {{ tensor_description {{ dtype: DT_FLOAT {shape(32, 10)} }} }} }}
      node_stats {{ node_name: "_SOURCE" all_start_micros: 90 all_end_rel_micros: 10 }} }} }}"""


def timeline(tracks):
    events = []
    for pid, (track, runs) in enumerate(tracks.items()):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{track} Compute"}})
        for name, start_us, duration_us, *inputs in runs:
            args = {"name": name, "op": "Op"} | {f"input{index}": text for index, text in enumerate(inputs)}
            events.append({"ph": "X", "name": "Op", "pid": pid, "ts": start_us, "dur": duration_us, "args": args})
    return json.dumps({"traceEvents": events}).encode()
