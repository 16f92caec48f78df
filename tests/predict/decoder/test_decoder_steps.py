"""A language model's simulated step and memory, against closed forms and published formulas."""

import json
import math

import pytest
from msgspec.structs import replace

from opweave.core.cluster import Cluster, Device, Link
from opweave.core.decoder import Sharding, Training
from opweave.formats.calibration import Calibration
from opweave.formats.gpu_costs import GpuCosts
from opweave.formats.read import read_model
from opweave.predict.decoder import model as decoder_model
from opweave.predict.decoder.model import DecoderModel
from opweave.predict.decoder.operators import BLOCK, operators_of, parameters_of
from opweave.predict.point import Job
from opweave.predict.site import Site

WIDTH, BLOCKS, HEADS, LENGTH = 4096, 16, 32, 2048
IDEAL = GpuCosts(
    **dict.fromkeys(["product_share", "attention_share", "memory_share", "update_share"], 1),
    **dict.fromkeys(["inside_share", "network_share"], 1),
    **dict.fromkeys(["product_side", "kernel_s", "launch_s", "inside_latency_s", "network_latency_s"], 0),
    **dict.fromkeys(["congestion", "blocking", "straggling", "launch_straggling"], 0),
)
FLOPS, FREE = 1e14, 1e30
ALL_REDUCE = Job("all-reduce")


@pytest.fixture
def model_of(config):
    def make(workers, job=ALL_REDUCE, flops=FLOPS, inside=FREE, network=FREE, per_host=8, costs=IDEAL, **settings):
        decoder = read_model(config(vocab_size=settings.pop("words", 1), n_positions=1))
        gpu = {"host_bytes_per_s": inside, "flops": flops, "memory_bytes_per_s": FREE}
        devices = tuple(Device(f"gpu{number}", number // per_host, **gpu) for number in range(workers))
        site = Site(Cluster(devices, Link(network)), Calibration(bandwidth_bytes_per_s=network, gpu=costs))
        return DecoderModel(decoder, Training(sequence_length=LENGTH, **settings), job, site, workers)

    return make


def step_s(model):
    point = model.predict()
    return point.batches_per_update / point.steps_per_s


def test_computing_is_megatrons_count_of_operations(model_of):
    """Narayanan et al. 2021, equation 3."""
    words, batch = 50_000, 4
    flops = 96 * batch * LENGTH * BLOCKS * WIDTH**2 * (1 + LENGTH / 6 / WIDTH + words / 16 / BLOCKS / WIDTH)
    settings = {"batch_size": batch, "words": words, "recompute": True, "plain_attention": True}
    assert step_s(model_of(1, **settings)) == pytest.approx(flops / FLOPS)
    assert step_s(model_of(4, tensor_parallel=4, **settings)) == pytest.approx(flops / FLOPS / 4)


@pytest.mark.parametrize("group", [1, 4])
def test_a_block_saves_what_korthikanti_counts(config, group):
    """Their equation 2, less the two masks of dropout after attention and the MLP."""
    training = Training(sequence_length=LENGTH, batch_size=3, tensor_parallel=group, plain_attention=True)
    saved = sum(op.saved_bytes for op in operators_of(read_model(config()), training)[BLOCK])
    assert saved == 3 * LENGTH * WIDTH * (8 + 24 / group + 5 * HEADS * LENGTH / WIDTH / group)


@pytest.mark.parametrize(
    ("sharding", "each_bytes"), zip(Sharding, [16, 4 + 12 / 64, 2 + 14 / 64, 16 / 64], strict=True)
)
def test_state_is_that_of_the_zero_paper(config, gpus, opweave, sharding, each_bytes):
    """Rajbhandari et al. 2020, figure 1. Beyond it, a rank has a few layers whole."""
    flags = [f"--{name.replace('_', '-')}" for name, is_on in sharding.switches.items() if is_on][-1:]
    arguments = "--strategy", "all-reduce", "--workers", 64, "--sequence-length", 1, "--cluster", gpus(), "--json"
    (point,) = json.loads(opweave("predict", config(n_layer=200), *arguments, *flags))["points"]
    whole_layers = [0, 0, 1, 3][sharding] * 2 * (50_257 + 2048) * WIDTH
    expected = each_bytes * parameters_of(read_model(config(n_layer=200))) + whole_layers
    assert point["peak_bytes"] == pytest.approx(expected, rel=0.005)
    assert point["fits"] == (expected < 80 * 2**30)


@pytest.mark.parametrize(("sharding", "halves"), zip(Sharding, [2, 2, 1 + 7, 3 * 7], strict=True))
def test_replicas_send_what_their_sharding_needs(model_of, sharding, halves):
    """Seven calls, with free computing. Each gather and each reduce-scatter is half of a ring's all-reduce."""
    model = model_of(16, Job("all-reduce", accumulate=7), flops=FREE, network=1e9, sharding=sharding)
    assert step_s(model) == pytest.approx(halves * 2 * parameters_of(model.layers.decoder) * 15 / 16 / 1e9)


@pytest.mark.parametrize(("recompute", "all_reduces"), [(False, 4), (True, 6)])
def test_tensor_parallel_groups_wait_for_their_all_reduces(model_of, recompute, all_reduces):
    def expected_s(group, bytes_per_s):
        return (all_reduces * BLOCKS + 2) * 2 * LENGTH * WIDTH * 2 * (group - 1) / group / bytes_per_s

    links = {"flops": FREE, "inside": 1e11, "network": 1e9, "recompute": recompute}
    assert step_s(model_of(8, tensor_parallel=8, **links)) == pytest.approx(expected_s(8, 1e11))
    assert step_s(model_of(16, tensor_parallel=16, **links)) == pytest.approx(expected_s(16, 1e9))


def test_the_groups_of_a_host_share_its_link(model_of):
    """Eight pairs of replicas each exchange an eighth of the gradients, all through one link."""
    model = model_of(16, tensor_parallel=8, flops=FREE, network=1e9)
    assert step_s(model) == pytest.approx(2 * parameters_of(model.layers.decoder) / 1e9, rel=0.002)


def test_collectives_hide_behind_computing_unless_they_block(model_of):
    settings = {"network": 4e11, "sharding": Sharding.WEIGHTS}
    alone_s, sending_s = step_s(model_of(1)), step_s(model_of(16, flops=FREE, **settings))
    assert alone_s < step_s(model_of(16, **settings)) < alone_s + sending_s / 10
    blocked_s = step_s(model_of(16, costs=replace(IDEAL, blocking=1), **settings))
    assert blocked_s == pytest.approx(alone_s + sending_s)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize(("stages", "microbatches", "calls"), [(1, 9, 1), (4, 2, 1), (4, 100, 1), (8, 16, 3)])
def test_a_pipeline_has_the_textbook_bubble(model_of, schedule, stages, microbatches, calls):
    job = Job("pipeline", accumulate=calls, microbatches=microbatches, schedule=schedule, replicas=2)
    point, one_s = model_of(2 * stages, job).predict(), step_s(model_of(1))
    assert point.batches_per_update == 2 * microbatches * calls
    expected_s = calls * (microbatches + stages - 1) * one_s / stages
    assert point.batches_per_update / point.steps_per_s == pytest.approx(expected_s, rel=1e-3)


@pytest.mark.parametrize("sharding", Sharding)
@pytest.mark.parametrize("stages", [1, 3, 4])
def test_a_few_rounds_stand_for_a_long_pipeline(model_of, monkeypatch, sharding, stages):
    job = Job("pipeline", microbatches=12 * stages, schedule="1f1b", replicas=2)
    settings = {"network": 2e10, "per_host": 2, "costs": GpuCosts(), "words": 50_000, "sharding": sharding}
    short = model_of(4 * stages, job, tensor_parallel=2, **settings)
    monkeypatch.setattr(decoder_model, "_ROUNDS", math.inf)
    whole = model_of(4 * stages, job, tensor_parallel=2, **settings)
    assert step_s(short) == pytest.approx(step_s(whole), rel=0.01)
    assert short.memory_bytes == whole.memory_bytes


def test_a_searched_schedule_beats_1f1b(model_of):
    def of(schedule):
        return step_s(model_of(4, Job("pipeline", microbatches=8, schedule=schedule), sharding=Sharding.WEIGHTS))

    assert 2 * step_s(model_of(1)) <= of("auto") < 0.9 * of("1f1b")


def test_a_small_micro_batch_waits_for_the_host(model_of):
    slow = replace(IDEAL, launch_s=1.0)
    assert step_s(model_of(1, costs=slow)) == pytest.approx(step_s(model_of(1, costs=slow, batch_size=4)), rel=0.01)
    assert "launches" in model_of(1, costs=slow).predict().bottleneck
