import gzip
import json
import math
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave import OpweaveError
from opweave.core.cluster import Link
from opweave.core.units import parse_bytes_per_s, parse_seconds
from opweave.formats import opening
from opweave.formats.assemble import assemble
from opweave.formats.cluster_file import parse_cluster, read_cluster
from opweave.formats.read import parse_graph, read_graph
from opweave.reports.inspection import Inspection

SAMPLES = Path(__file__).parent.parent / "samples"
GRAPH, CLUSTER = (SAMPLES / "graph-v1.json").read_text(), (SAMPLES / "cluster-v1.toml").read_text()
TABLE = "name,forward_ms,backward_ms\nfirst,1,2\nsecond,3,4\n"


@pytest.fixture
def opened(tmp_path):
    def open_content(content):
        (tmp_path / "input").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_graph(tmp_path / "input")

    return open_content


def graph_text(*ops, **fields):
    return json.dumps({"format": "opweave-graph", "version": 1, **fields, "ops": ops})


def test_the_version_1_profile_opens_whole():
    stored, workload = json.loads((SAMPLES / "profile-v1.json").read_text()), read_graph(SAMPLES / "profile-v1.json")
    again = json.loads(msgspec.json.encode(workload.file))
    assert {"accumulate": 1} | again["profile"] == stored["profile"]
    assert [{"output_bytes": 0} | op for op in again["ops"]] == stored["ops"]


def test_the_version_1_cluster_opens_whole():
    cluster = read_cluster(SAMPLES / "cluster-v1.toml")
    assert [(device.name, device.host) for device in cluster.devices] == [
        *(("gpu0", 0), ("gpu1", 0), ("gpu2", 1), ("gpu3", 1), ("host", 2))
    ]
    assert (cluster.network, cluster.links) == (Link(1.25e9, 50 * 1e-6), {(0, 1): Link(300e9)})
    gpu, host = cluster.devices[3:]
    assert (gpu.memory_bytes, gpu.host_bytes_per_s, gpu.price_per_hour) == (2**34, 50e9, 1.2)
    assert (host.kind, host.speed, host.memory_bytes) == ("cpu", 0.5, math.inf)


@pytest.mark.parametrize(("text", "work_s"), [(GRAPH, 0.015), (TABLE, 0.010)], ids=["graph", "table"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_reader_is_chosen_by_content(opened, text, work_s, encoding, pack):
    assert Inspection(opened(pack(text.encode(encoding)))).facts["work_s"] == pytest.approx(work_s)


def test_operators_may_come_in_any_order(opened):
    facts = Inspection(opened(graph_text(*json.loads(GRAPH)["ops"][::-1]))).facts
    assert (facts["ops"], facts["average_width"]) == (5, None)
    assert facts["critical_path_s"] == pytest.approx(0.002 + 0.006 + 0.001 + 0.001)


def one(name="a", **fields):
    return {"name": name, "seconds": 1, **fields}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            graph_text(one("z", inputs=["a"]), one(inputs=["c"]), one("b", inputs=["a"]), one("c", after=["b"])),
            "cycle: 'a' -> 'b' -> 'c' -> 'a'",
        ),
        (graph_text(one(inputs=["a"])), "cycle: 'a' -> 'a'"),
        (graph_text(one("dense"), one(inputs=["denze"])), "'a' has the unknown input 'denze'. Did you mean 'dense'"),
        (graph_text(one(), one()), "Duplicate name.*'a'"),
        (graph_text(one(seconds=-1)), "'a' has seconds -1, which is negative"),
        (graph_text(one(seconds={"cpu": math.nan})), "'a' has seconds nan, which is NaN"),
        (graph_text(one(seconds=math.inf)), "too large"),
        (graph_text(one(seconds={})), "at least one kind"),
        (graph_text(one(seconds="1ms")), r"ops\[0\].seconds \('a'\): expected"),
        (graph_text(one(output_bytes=-5)), "output_bytes -5"),
        (graph_text(one(imputs=[])), r"\('a'\): unknown key 'imputs'. Did you mean 'inputs'"),
        (graph_text({"name": "a"}), "'seconds' is missing"),
        (graph_text(one("\ud800")), "lone surrogate"),
        (graph_text(), "0 operators"),
        (graph_text(one(colour=1), version=2), "version 2, newer"),
        (graph_text(one()).replace('"seconds": 1', '"seconds": 1, "seconds": 2'), "'seconds' appears twice in 'a'"),
        (GRAPH.replace("}]}", "}],}"), "line 6.*(property name|trailing comma)"),
        ("// mine\n" + GRAPH, "Not valid JSON at line 1"),
        (GRAPH[:200], "line 3.*cut short"),
        (gzip.compress(GRAPH.encode())[:-20], "gzip file is cut short"),
        (gzip.compress(bytes(2**27), 6), "expands more than the limit"),
        ('{"ops": ' + "[" * 100_000, "nested too deeply"),
        ("[" * 100_000, "."),
        ('{"some": "thing"}', "neither a trace nor a graph"),
        (b"PK\x03\x04 pickled weights", "zip archive"),
        (b"", "empty"),
        (b"\n\xc1\x02\x12\t/host:CPU\x1a\x00", "save_tensorflow_profile"),
        ("Dear reader", "none of the formats"),
    ],
    ids=lambda value: "" if len(value) > 45 else None,
)
def test_a_bad_graph_gets_one_message_that_names_the_file_and_the_cause(opened, content, message):
    with pytest.raises(OpweaveError, match=f"^[^\n]*input: [^\n]*{message}[^\n]*$"):
        opened(content)


def test_a_file_past_the_limit_is_refused_packed_or_not(tmp_path):
    for pack in (bytes, gzip.compress):
        (tmp_path / "large").write_bytes(pack(b"x" * 2000))
        with pytest.raises(OpweaveError, match="limit of 1000 B"):
            opening.read_bytes(tmp_path / "large", 1000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('bandwidth = "10G', 'bandwith = "10G', "unknown key 'bandwith'. Did you mean 'bandwidth'"),
        ("10Gbit/s", "10gb/s", "could be bits or bytes"),
        ("10Gbit/s", "10GB", "bandwidth of the network must be"),
        ("50us", "-1us", "latency of the network"),
        ("count = 4", "count = 0", "count of 'gpu'"),
        ("count = 4", "count = 99999999999", "count of 'gpu'"),
        ("speed = 0.5", "speed = nan", "speed of 'host'"),
        ('"16GiB"', '"lots"', "memory of 'gpu'"),
        ('"host"', '"gpu1"', "two devices are called 'gpu1'"),
        ('"gpu1"]', '"gpu9"]', "no device 'gpu9'"),
        ('"gpu1"]', '"gpu0"]', "joins a device to itself"),
        ("[network]", "version = 2\n[network]", "newer"),
        ("[network]", "[network", "line 1"),
    ],
)
def test_a_bad_cluster_names_the_cause(old, new, message):
    with pytest.raises(OpweaveError, match=message):
        parse_cluster(CLUSTER.replace(old, new))


def test_units():
    rates = ("10Gbit/s", "10 Gb/s", "10gbps", "1.25GB/s", "1250 MB/s", "1.25e9", 1.25e9)
    assert {parse_bytes_per_s(rate, "") for rate in rates} == {1.25e9}
    assert parse_bytes_per_s("1GiB/s", "") == 2**30
    assert [parse_seconds(time, "") for time in ("2m", "15s", "500 ms", 3)] == [120, 15, 0.5, 3]


def damaged(text):
    edits = st.tuples(st.integers(0, len(text)), st.integers(0, 30), st.binary(max_size=3) | st.sampled_from(SPARE))
    return edits.map(lambda edit: text.encode()[: edit[0]] + edit[2] + text.encode()[edit[0] + edit[1] :])


SPARE = [b"-", b"NaN", b"null", b"1e999", b"9" * 400, b'"', b"[]", b"{}", b"0", b""]


@settings(max_examples=400)
@given(damaged(GRAPH) | damaged(TABLE) | st.binary(max_size=40))
def test_damaged_graphs_open_or_are_refused(content):
    with suppress(OpweaveError):
        assert math.isfinite(Inspection(assemble(parse_graph(content))).facts["work_s"])


@settings(max_examples=400)
@given(damaged(CLUSTER))
def test_damaged_clusters_open_or_are_refused(content):
    with suppress(OpweaveError):
        assert parse_cluster(content.decode("latin-1")).seconds_per_byte.max() < math.inf


def test_every_public_graph_opens_and_survives_saving(data, opened):
    folders = ("hta", "kineto", "tf-timeline", "tensorflow-net", "tensorboard", "tensorflow", "onnx")
    counts = {}
    for folder in folders:
        for path in (path for path in (data / folder).iterdir() if not path.name.startswith("LICENSE")):
            workload = read_graph(path)
            assert opened(msgspec.json.encode(workload.file)).graph == workload.graph
            counts[path.name.partition(".")[0]] = Inspection(workload).facts["ops"]
    published = {"xor": 71, "word_cnn": 403, "att_rnn_untrained": 2916, "InceptionV3": 11040, "mnist_graph": 364}
    assert published.items() <= counts.items()


@pytest.mark.parametrize("name", ["hta/nccl_data.json.gz", "kineto/resnet50_num_workers_0.pt.trace.json.gz"])
def test_the_simulator_replays_a_trace_within_5_percent(data, name):
    facts = Inspection(read_graph(data / name)).facts
    assert facts["replay_s"] == pytest.approx(facts["step_s"], rel=0.05)


def test_halving_kernels_shortens_a_gpu_bound_step(data):
    file = read_graph(data / "hta/ns_resolution_rank0.json.gz").file
    for op in file.ops:
        op.seconds /= 2 if op.ran_on.startswith("gpu") else 1
    assert 0.5 <= Inspection(assemble(file)).facts["replay_s"] / file.profile.step_s < 0.6


@pytest.mark.parametrize(("name", "pools"), [("resnet50.onnx", 1), ("squeezenet.onnx", 1), ("inception_v1.onnx", 2)])
def test_onnx_models_have_their_width(data, name, pools):
    assert int(Inspection(read_graph(data / f"onnx/light_{name}")).facts["average_width"]) == pools
