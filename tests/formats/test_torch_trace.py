"""The reader of PyTorch profiler traces. Times in the synthetic traces are microseconds."""

import gzip
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.core.errors import OpweaveError
from opweave.formats.torch_trace.events import read_events
from opweave.formats.torch_trace.reader import read_torch_trace

US = 1e-6
MAIN, AUTOGRAD = 1, 2
ENGINE = "autograd::engine::evaluate_function: "
ACCUMULATE = "torch::autograd::AccumulateGrad"


def span(name, start, end, tid=MAIN, cat="cpu_op", args=None):
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, "ts": start, "dur": end - start, "args": args}


def annotation(name, start, end, tid=MAIN, args=None):
    return span(name, start, end, tid, "user_annotation", args)


def marker(start, end, number=1):
    return annotation(f"ProfilerStep#{number}", start, end)


def call(name, start, end, tid=MAIN):
    return span(name, start, end, tid, "cuda_runtime", {"correlation": start})


def kernel(name, launched, start, end, tid=MAIN, stream=7, args=None):
    """A launch that takes 1 us and returns at `launched`, and its kernel."""
    args = {"correlation": launched - 1, "stream": stream, **(args or {})}
    return [call("cudaLaunchKernel", launched - 1, launched, tid), span(name, start, end, stream, "kernel", args)]


def shape(*dims, dtype="float"):
    return {"Input Dims": [list(dims)], "Input type": [dtype]}


def read(events):
    return read_torch_trace(json.dumps({"traceEvents": events}).encode())


def replay_s(graph, scale=lambda op: 1):
    """The longest path. Fails on a duplicate name, and on an edge to an unknown or later operator."""
    finish = {}
    for op in graph.ops:
        assert op.name not in finish
        finish[op.name] = op.seconds * scale(op) + max((finish[name] for name in op.after), default=0)
    return max(finish.values())


def faster_gpu(op):
    return 0.5 if op.ran_on.startswith("gpu") else 1


def by_name(graph):
    return {op.name: op for op in graph.ops}


def notes(graph):
    return " ".join(graph.source.notes)


def training_step():
    """main      linear ---------.                         .-> add_ -> synchronize
    autograd       |              '-> mm -> AccumulateGrad -'     |         ^
    stream 7       '-> gemm ----------> wgrad ----------------> axpy -------'"""
    return [
        marker(0, 1000),
        annotation("nn.Module: Linear_0", 0, 20),
        span("aten::linear", 0, 20),
        span("aten::addmm", 5, 20, args={"Sequence number": 4}),
        *kernel("gemm", 20, 20, 420),
        span(ENGINE + "AddmmBackward0", 30, 60, AUTOGRAD, args={"Sequence number": 4}),
        span("aten::mm", 30, 60, AUTOGRAD),
        *kernel("wgrad_gemm", 60, 420, 820, AUTOGRAD),
        span(ACCUMULATE, 70, 80, AUTOGRAD, args=shape(10, 3, dtype="c10::BFloat16")),
        annotation("Optimizer.step#SGD.step", 90, 100),
        span("aten::add_", 90, 100),
        *kernel("axpy", 100, 820, 980),
        call("cudaDeviceSynchronize", 110, 990),
    ]


def test_waiting_is_an_edge_and_not_a_duration():
    graph = read(training_step())
    assert replay_s(graph) == pytest.approx(1000 * US)
    assert replay_s(graph, faster_gpu) == pytest.approx((20 + 480 + 20) * US)
    assert replay_s(graph, lambda op: op.ran_on.startswith("thread")) == pytest.approx(130 * US)
    assert sum(op.seconds for op in graph.ops if op.ran_on == "thread 1") == pytest.approx(80 * US)


def test_kernels_inherit_phase_and_layer_and_hold_the_gradient():
    kernels = [op for op in read(training_step()).ops if op.type == "kernel"]
    assert [(op.phase, op.layer, op.parameter_bytes, op.ran_on) for op in kernels] == [
        ("forward", "Linear_0", 0, "gpu 0 stream 7"),
        ("weight_grad", "Linear_0", 60, "gpu 0 stream 7"),
        ("update", "", 0, "gpu 0 stream 7"),
    ]


def test_old_annotation_around_backward_is_not_work():
    graph = read([*training_step(), span("my_backward", 25, 85, cat="Operator")])
    assert by_name(graph)["my_backward#1"].seconds == pytest.approx(5 * US)


def test_optimizer_closure_keeps_its_phases():
    events = [annotation("Optimizer.step#Adam.step", 0, 40), span("aten::mm", 0, 10), span("MmBackward0", 10, 30)]
    graph = read([*events, span("aten::add_", 30, 40)])
    assert [op.phase for op in graph.ops] == ["forward", "input_grad", "update"]


def test_collective_follows_its_producer_and_precedes_the_update():
    """stream 7   wgrad -.           .-> axpy
    stream 9              '-> nccl -'"""
    message = {"Collective name": "allreduce", "In msg nelems": 100, "dtype": "Half"}
    graph = read(
        [
            span("MmBackward0", 0, 10),
            *kernel("wgrad", 10, 10, 300),
            span("c10d::allreduce_", 10, 20),
            span("record_param_comms", 11, 20, args=message),
            *kernel("ncclDevKernel_AllReduce", 20, 300, 900, stream=9),
            annotation("Optimizer.step#SGD.step", 20, 30),
            *kernel("axpy", 30, 900, 1000),
        ]
    )
    assert replay_s(graph, faster_gpu) == pytest.approx((10 + 495) * US)
    assert {op.name: op.output_bytes for op in graph.ops if op.output_bytes} == {"ncclDevKernel_AllReduce#1": 200}
    assert {op.name: op.parameter_bytes for op in graph.ops if op.parameter_bytes} == {"wgrad#1": 200}


def test_recorded_event_wait_is_an_edge_even_if_it_delayed_nothing():
    wait = {"correlation": 30, "stream": 9, "wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 20}
    events = [*kernel("first", 10, 10, 15), call("cudaEventRecord", 20, 21), call("cudaStreamWaitEvent", 30, 31)]
    events += [span("Stream Wait Event", 30, 31, 9, "cuda_sync", wait), *kernel("second", 40, 40, 50, stream=9)]
    assert "first#1" in by_name(read(events))["second#1"].after


def test_blocking_copy_waits_for_the_stream():
    copy = span("Memcpy DtoH (Device -> Pageable)", 410, 490, 7, "gpu_memcpy", {"correlation": 20})
    events = [marker(0, 500), *kernel("gemm", 10, 10, 410), span("aten::item", 15, 500)]
    graph = read([*events, call("hipMemcpyWithStream", 20, 490), copy])
    assert replay_s(graph, faster_gpu) == pytest.approx((10 + 240 + 10) * US)


def test_gpu_work_that_overlaps_the_next_step_does_not_lengthen_this_one():
    """host  |load  launch|load  launch|
    gpu             [a    |b]    [a    |b]"""
    events = []
    for t in (0, 1000, 2000):
        events += [marker(t, t + 1000, t), span("enumerate(DataLoader)#Iter.__next__", t, t + 500)]
        events += [*kernel("a", t + 600, t + 600, t + 1000), *kernel("b", t + 700, t + 1000, t + 1300)]
    graph = read(events)
    assert replay_s(graph) == pytest.approx(1000 * US)
    assert [op.name for op in graph.ops if op.type == "kernel"] == ["b#1", "a#1"]
    assert by_name(graph)["data_loading#1"].samples_s == pytest.approx([500 * US] * 3)


def test_wait_for_gloo_is_an_edge():
    events = [marker(0, 5000), span("c10d::allreduce_", 0, 100), annotation("gloo:all_reduce", 100, 4900, 3, shape(8))]
    graph = read([*events, span("aten::mm", 100, 500), span("aten::add_", 4950, 5000)])
    assert replay_s(graph) == pytest.approx(5000 * US)
    assert replay_s(graph, lambda op: op.ran_on == "thread 1") == pytest.approx(600 * US)
    assert by_name(graph)["gloo:all_reduce#1"].output_bytes == 32


def test_median_step_ignores_gpu_markers_and_an_incomplete_last_step():
    events = [marker(600, 602, 9), span("ProfilerStep#0", 0, 5, 7, "gpu_user_annotation")]
    for start, end in ((0, 300), (300, 400), (400, 600)):
        events += [marker(start, end, start), span("aten::mm", start, end), span("aten::t", start, start + 1)]
    graph = read(events)
    assert (graph.source.counts["steps"], graph.profile.step_s) == (3, pytest.approx(200 * US))
    assert [(op.type, op.seconds, op.samples_s) for op in graph.ops] == [("mm", 200e-6, [300e-6, 100e-6, 200e-6])]
    assert "ProfilerStep#9, is incomplete" in notes(graph)


def test_accumulated_gradients_count_once():
    events = []
    for t in (0, 100):
        number = {"Sequence number": t}
        events += [span("aten::mm", t, t + 10, args=number), span("MmBackward0", t + 10, t + 20, args=number)]
        events += [span(ACCUMULATE, t + i, t + i + 1, args=shape(5)) for i in (20, 22)]
        events += [span("aten::add", t + 21, t + 22)]  # The engine sums gradients between nodes.
    assert sum(op.parameter_bytes for op in read(events).ops) == 40


def test_legacy_open_array_with_begin_end_pairs_keeps_nanoseconds():
    data = b"""[{"name": "conv2d", "ph": "B", "ts": 1712195495519689.001, "tid": "1", "pid": "CPU functions"},
    {"name": "convolution", "ph": "X", "ts": "1712195495519689.002", "dur": 0.005, "tid": 1, "args": []},
    {"ph": "E", "ts": 1712195495519689.012, "tid": "1", "pid": "CPU functions"},"""
    graph = read_torch_trace(data)
    assert [(op.type, op.seconds) for op in graph.ops] == [("conv2d", 11e-9)]
    assert "one step" in notes(graph) and "no backward pass" in notes(graph)


def test_profiler_misprints_are_tolerated():
    data = json.dumps([span("aten::NAME", 0, 5, args={"GB/s": "RATE"}), span("aten::t", 9, 8)]).encode()
    graph = read_torch_trace(data.replace(b'"RATE"', b"inf").replace(b"NAME", b"m\xff"))
    assert [op.seconds for op in graph.ops] == [5e-6]
    assert "event 1" in notes(graph)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"traceEvents": [{"ph": "X"', "truncated"),
        (b'{"traceEvents": 3}', "traceEvents"),
        (b'{"traceEvents": []}', "no operators"),
        (b"[{}, 4]", "event 1"),
        (b'[{"ph": "X", "ts": 1, "dur": -1}]', "negative"),
        pytest.param(b"[" * 100_000 + b"]" * 100_000, "nested", id="deep"),
    ],
)
def test_bad_input_names_its_cause(data, message):
    with pytest.raises(OpweaveError, match=message):
        read_torch_trace(data)


RESNET50_BYTES = 4 * 25_557_032


@pytest.mark.parametrize(
    ("path", "counts", "gradient_bytes", "with_faster_gpu"),
    [
        ("hta/nccl_data.json.gz", (3, 2700, 21), RESNET50_BYTES, 1),
        ("kineto/resnet50_num_workers_0.pt.trace.json.gz", (6, 8772, 0), RESNET50_BYTES, 1),
        ("hta/ns_resolution_rank0.json.gz", (5, 4350, 0), RESNET50_BYTES, 0.5),
        ("hta/amd_mi250_train.json.gz", (1, 14, 0), 4 * (128 * 128 + 128), 1),
        ("hta/alexnet.json.gz", (1, 79, 0), 0, 1),
        ("hta/cpu_only.json.gz", (1, 0, 0), 0, 1),
    ],
)
def test_public_traces_replay(data, path, counts, gradient_bytes, with_faster_gpu):
    graph = read_torch_trace(gzip.decompress((data / path).read_bytes()))
    assert tuple(graph.source.counts[key] for key in ("steps", "kernels", "nccl_kernels")) == counts
    assert sum(op.parameter_bytes for op in graph.ops) == gradient_bytes
    assert replay_s(graph) == pytest.approx(graph.profile.step_s, rel=0.05)
    assert replay_s(graph, faster_gpu) / graph.profile.step_s == pytest.approx(with_faster_gpu, abs=0.05)


@pytest.mark.parametrize("detailed", [False, True])
def test_recorded_training_loop(tmp_path, detailed):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1) if detailed else None
    activities = [torch.profiler.ProfilerActivity.CPU]
    options = {"schedule": schedule, "record_shapes": detailed, "with_stack": detailed, "acc_events": True}
    with torch.profiler.profile(activities=activities, **options) as profiler:
        for _ in range(3 + detailed):
            optimizer.zero_grad()
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    graph = read_torch_trace((tmp_path / "trace.json").read_bytes())

    def phases(op_type):
        return [op.phase for op in graph.ops if op.type == op_type]

    assert graph.source.counts["steps"] == 3
    assert (phases("linear"), phases("threshold_backward")) == (["forward"] * 2, ["input_grad"])
    assert (phases("AccumulateGrad"), phases("add_")) == (["weight_grad"] * 4, ["update"] * 4)
    assert replay_s(graph) == pytest.approx(graph.profile.step_s)
    layers = [op.layer.lower() for op in graph.ops if op.type == "AccumulateGrad"]
    assert layers == ["linear_1", "linear_1", "linear_0", "linear_0"]
    assert sum(op.parameter_bytes for op in graph.ops) == detailed * sum(4 * p.numel() for p in model.parameters())
    assert ("record_shapes=True" in notes(graph)) != detailed


def read_or_refuse(data):
    try:
        graph = read_torch_trace(data)
    except OpweaveError:
        return
    assert replay_s(graph) >= 0
    assert all(op.seconds >= 0 for op in graph.ops)


SEED_EVENTS = [
    *training_step(),
    marker(1000, 1100, 2),
    span("c10d::allreduce_", 82, 85, AUTOGRAD),
    annotation("gloo:all_reduce", 85, 89, 3, shape(30)),
    *kernel("ncclKernel", 84, 820, 1200, AUTOGRAD, 9),
]
ODD_VALUES = st.sampled_from([None, True, -1, 0, 1e300, 10**30, "", "7", "nan", "B", "E", [], [[2, "x"]], [[]], {}])
FIELDS = ["ph", "cat", "name", "pid", "tid", "ts", "dur", "args"]
ARGUMENTS = ["correlation", "stream", "Sequence number", "Input Dims", "Input type", "In msg nelems"]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.data())
def test_mutated_events_give_a_graph_or_one_error(data):
    events = json.loads(json.dumps(SEED_EVENTS))
    for _ in range(data.draw(st.integers(1, 8))):
        event = events[data.draw(st.integers(0, len(events) - 1))]
        key = data.draw(st.sampled_from(FIELDS + ARGUMENTS))
        plausible = st.sampled_from([other.get(key) for other in SEED_EVENTS]) | st.integers(0, 1200)
        value = data.draw(ODD_VALUES | plausible)
        if key in FIELDS:
            event[key] = value
        elif isinstance(event["args"], dict):
            event["args"] = {**event["args"], key: value}
    read_or_refuse(json.dumps(events).encode())


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.data())
def test_damaged_bytes_give_a_graph_or_one_error(data):
    whole = json.dumps({"distributedInfo": {"rank": 0}, "traceEvents": SEED_EVENTS}).encode()
    start = data.draw(st.integers(0, len(whole)))
    end = start + data.draw(st.sampled_from([0, 1, 5, len(whole)]))
    read_or_refuse(whole[:start] + data.draw(st.binary(max_size=4)) + whole[end:])


UNESCAPED_NAMES = ['batch "a"', r"C:\Users\me\data", '"', 'say "a", then "b"', "ends with \\", "tab\there", 'a", "b']


@pytest.mark.parametrize("name", UNESCAPED_NAMES)
@pytest.mark.parametrize("separator", [",\n    ", ", ", ",\r\n    "], ids=["a field a line", "older", "Windows"])
def test_names_that_the_profiler_did_not_escape(name, separator):
    fields = ['"ph": "X"', '"cat": "cpu_op"', f'"name": "{name}"', '"pid": 1', '"tid": 1,\n"ts": 1', '"dur": 5']
    event = "{\n    " + separator.join(fields) + "\n}"
    data = '{\n  "note": "D:\\data "x"",\n"traceEvents": [\n' + event + '\n],"traceName": "C:\\Users\\t.json" }'
    assert [event.name for event in read_events(data.encode()).host] == [name]


def test_a_real_trace_with_quotes_in_its_names(tmp_path):
    with torch.profiler.profile() as profile, torch.profiler.record_function('batch "a"'):
        torch.ones(3).add(1)
    profile.export_chrome_trace(str(path := tmp_path / 'run "1".json'))
    names = [event.name for event in read_events(path.read_bytes()).host]
    assert {'batch "a"', "batch 'a'"} & set(names) and "aten::add" in names  # Newer profilers change the quotes.
