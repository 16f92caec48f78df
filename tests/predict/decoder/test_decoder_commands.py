"""The commands, on a language model's config."""

import json
import shlex
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest

from opweave.formats.calibration import Calibration
from opweave.formats.gpu_costs import GpuCosts

LLAMA_70B = Path(__file__).parents[2] / "samples" / "config.json"
SETTINGS = "workers", "tensor_parallel", "batch_size", "accumulate", "microbatches", "schedule", "strategy"
SWITCHES = "shard_optimizer", "shard_gradients", "shard_weights", "recompute"


@pytest.fixture
def facts(opweave):
    return lambda *arguments: json.loads(opweave(*arguments, "--json"))


def flags_of(settings):
    flags = []
    for name, value in settings.items():
        if value:
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return flags


def test_70b_fits_on_no_one_gpu(facts, opweave, gpus):
    arguments = "predict", LLAMA_70B, "--strategy", "all-reduce", "--sequence-length", 2048, "--cluster", gpus()
    alone, sharded = facts(*arguments, "--workers", "1,64", "--shard-weights", "--recompute")["points"]
    assert not alone["fits"] and sharded["fits"]
    assert alone["peak_bytes"] > 16 * 68_976_648_192
    assert sharded["tokens_per_s"] == pytest.approx(2048 * sharded["steps_per_s"])
    assert "does not fit" in " ".join(opweave(*arguments, "--workers", 1).split())


def test_advice_is_what_predict_says_and_its_settings_agree(facts, gpus):
    shared = LLAMA_70B, "--sequence-length", 4096, "--cluster", gpus(128, "h100")
    advice = facts("advise", *shared, "--global-batch", 256)
    options = advice["options"]
    assert any("does not itself run" in note for note in advice["notes"])
    assert {option["strategy"] for option in options} == {"all-reduce", "pipeline"}
    assert options[0]["tokens_per_s"] * 1.02 >= max(option["tokens_per_s"] for option in options)
    for option in options[::10]:
        settings = {name: option[name] for name in (*SETTINGS, *SWITCHES, "replicas")}
        (point,) = facts("predict", *shared, *flags_of(settings))["points"]
        assert (point["tokens_per_s"], point["peak_bytes"]) == (option["tokens_per_s"], option["peak_bytes"])
        assert point["global_batch"] == 256 and point["peak_bytes"] <= 0.9 * 80 * 2**30
        words = shlex.split(option["megatron"])
        given = dict(pairwise(words))
        sizes = [int(given[f"--{name}"]) for name in ("tensor-model-parallel-size", "pipeline-model-parallel-size")]
        assert sizes[0] * sizes[1] * option["replicas"] == 128 and given["--global-batch-size"] == "256"
        assert ("--recompute-granularity" in words) == option["recompute"]
        assert ("optim_grads_params" in words) == option["shard_weights"]
        assert not option["runs_in_opweave"] and "--nnodes 16 --nproc-per-node 8" in option["command"]


def test_of_two_splits_within_two_percent_the_simpler_is_first(facts, config, gpus):
    """Sharding the optimizer saves a little of the update, and nothing else."""
    small = config(n_embd=1024, n_head=8)
    first, *others = facts("advise", small, "--sequence-length", 1024, "--cluster", gpus(8), "--global-batch", 2048)[
        "options"
    ]
    assert not any(first[name] for name in SWITCHES) and first["replicas"] == 8
    assert first["tokens_per_s"] < max(other["tokens_per_s"] for other in others)


def test_flags_narrow_the_search_and_spare_gpus_stay_idle(facts, config, gpus):
    shared = "advise", config(), "--sequence-length", 512, "--cluster", gpus(20), "--global-batch", 64
    options = facts(*shared, "--strategy", "pipeline", "--tensor-parallel", 2, "--recompute")["options"]
    chosen = {(each["strategy"], each["tensor_parallel"], each["recompute"], each["workers"]) for each in options}
    assert chosen == {("pipeline", 2, True, 16)}


def test_fewer_gpus_are_advised_where_they_are_faster(facts, config, gpus):
    """All 56 can only be a pipeline of seven stages, with few micro-batches."""
    narrow = config(n_layer=28, n_embd=2048, n_head=4)
    shared = "advise", narrow, "--sequence-length", 4096, "--cluster", gpus(56), "--global-batch", 32
    advice, on_all = facts(*shared), facts(*shared, "--workers", 56)["options"][0]
    assert advice["options"][0]["workers"] < 56 and advice["options"][0]["tokens_per_s"] > on_all["tokens_per_s"]
    assert any("A global batch of 56" in note for note in advice["notes"])


def test_settings_suit_the_gpu_and_the_tool(facts, config, gpus):
    shared = "advise", config(), "--sequence-length", 512, "--global-batch", 64, "--cluster"
    assert all("--fp16" in option["megatron"] for option in facts(*shared, gpus(8, "v100"))["options"])
    for option in facts(*shared, gpus(8))["options"]:
        is_plain = option["replicas"] == 8 and not option["shard_optimizer"]
        assert bool(option["torchtitan"]) == (option["shard_gradients"] or is_plain)


def test_a_fit_keeps_another_clusters_network_and_names_a_wrong_unit(facts, opweave, config, gpus, tmp_path):
    runs, fitted = tmp_path / "runs.csv", tmp_path / "fitted.json"
    flags = "--strategy", "all-reduce", "--sequence-length", 2048, "--workers", 32

    def rate(bandwidth, *more):
        return facts("predict", config(), *flags, "--cluster", gpus(bandwidth=bandwidth), *more)["points"][0][
            "steps_per_s"
        ]

    def calibrated(steps_per_s, status=0):
        runs.write_text(f"profile,workers,sequence_length,steps_per_s\nconfig.json,32,2048,{steps_per_s}")
        return opweave("calibrate", "--from", runs, "--cluster", gpus(), "--output", fitted, "--json", status=status)

    calibrated(usual := rate("800Gbit/s"))
    assert rate("10Gbit/s", "--calibration", fitted) == pytest.approx(rate("10Gbit/s"), rel=0.01)
    assert "counts micro-batches" in calibrated(2048 * usual, status=2)
    assert "counts micro-batches" in calibrated(usual / 32)


def test_a_few_runs_of_other_models_give_back_the_costs(facts, opweave, config, gpus, tmp_path):
    true = GpuCosts(product_share=0.55, launch_s=1e-4, network_share=0.3, inside_share=0.4, kind="a100-80gb")
    truth, fitted, cluster = tmp_path / "true.json", tmp_path / "fitted.json", gpus()
    truth.write_bytes(msgspec.json.encode(Calibration(bandwidth_bytes_per_s=100e9, gpu=true)))

    def point_of(file, settings, *more):
        return facts("predict", file, *flags_of(settings), "--cluster", cluster, *more)["points"][0]

    usual = dict.fromkeys(["tensor_parallel", "microbatches", "replicas", "shard_weights", "recompute"], "")
    usual |= {"strategy": "all-reduce", "workers": 32, "batch_size": 2, "sequence_length": 2048}
    piped = {"strategy": "pipeline", "microbatches": 8, "replicas": 2, "tensor_parallel": 4}
    splits = {"batch_size": 1}, {"shard_weights": True}, {"tensor_parallel": 8, "recompute": True}, piped
    lines = [",".join([*usual, "profile", "steps_per_s"])]
    for width in (1024, 6144):
        for split in splits:
            rate = point_of(config(f"{width}.json", n_embd=width), usual | split, "--calibration", truth)["steps_per_s"]
            lines.append(",".join(map(str, [*(usual | split).values(), f"{width}.json", rate])))
    (tmp_path / "runs.csv").write_text("\n".join(lines).replace("True", "TRUE"))
    printed = opweave("calibrate", "--from", tmp_path / "runs.csv", "--cluster", cluster, "--output", fitted)
    assert "Fitted to 8 past runs" in printed
    for split in splits:
        real = point_of(config(), usual | split, "--calibration", truth)["steps_per_s"]
        before, after = point_of(config(), usual | split), point_of(config(), usual | split, "--calibration", fitted)
        assert after["steps_per_s"] == pytest.approx(real, rel=0.06) != before["steps_per_s"]
        assert after["interval"][1] / after["interval"][0] < before["interval"][1] / before["interval"][0]


def test_inspect_and_pipeline_read_a_config(facts, opweave, gpus, tmp_path):
    shared = LLAMA_70B, "--sequence-length", 2048, "--cluster", gpus()
    seen = facts("inspect", *shared, "--output", tmp_path / "graph.json")
    assert seen["parameter_bytes"] == 2 * seen["counts"]["parameters"] == 2 * 68_976_648_192 and seen["estimated"]
    assert facts("inspect", tmp_path / "graph.json")["work_s"] == seen["work_s"]
    plan = facts("pipeline", *shared, "--tensor-parallel", 8, "--microbatches", 16, "--schedule", "1f1b")
    assert plan["devices"] == 8 and plan["fits"] and sum(map(len, plan["stages"])) == 82
    assert plan["step_s"] > 23 / 64 * seen["work_s"]


def test_a_device_may_give_its_own_figures(facts, config, gpus):
    def rate(**cluster):
        flags = "--strategy", "all-reduce", "--workers", 1, "--sequence-length", 2048, "--cluster", gpus(**cluster)
        return facts("predict", config(), *flags)["points"][0]["steps_per_s"]

    assert rate(kind="mine", more='flops = "312 TFLOP/s"\nmemory_bandwidth = "2039GB/s"') == pytest.approx(rate())
    assert rate(kind="v100") < rate(kind="a100-40gb") < rate() < rate(kind="h100") < rate(kind="h200")
    assert rate(more="flops = 1e14") < rate() / 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict CONFIG --strategy all-reduce", "needs --sequence-length"),
        ("predict CONFIG --strategy async-ps --sequence-length 8", "all-reduce or pipeline"),
        ("predict CONFIG --strategy all-reduce --sequence-length 8 --tensor-parallel 3", "32 heads do not divide"),
        ("predict CONFIG --strategy all-reduce --sequence-length 8 --tensor-parallel 4 --workers 6", "multiples of 4"),
        ("predict CONFIG --strategy pipeline --sequence-length 8 --workers 17", "16 blocks"),
        ("predict CONFIG --strategy pipeline --sequence-length 8 --precision int4", "--precision must be"),
        ("predict CONFIG --strategy pipeline --sequence-length 8 --cluster CPUS", "no data sheet"),
        ("predict TABLE --strategy all-reduce --shard-weights", "--shard-weights needs a model's config.json"),
        ("advise LARGE --sequence-length 2048 --cluster GPUS --workers 2", "The leanest needs"),
        ("advise CONFIG --sequence-length 8", "needs --cluster"),
        ("place CONFIG --cluster GPUS", "config, not a graph"),
        ("calibrate --from RUNS", "--cluster has to say"),
    ],
)
def test_mistakes_get_one_error(opweave, config, gpus, tmp_path, line, cause):
    (tmp_path / "runs.csv").write_text("profile,workers,steps_per_s,sequence_length\nconfig.json,8,3,128")
    files = {"CONFIG": config(), "LARGE": LLAMA_70B, "GPUS": gpus(), "RUNS": tmp_path / "runs.csv"}
    files |= {"CPUS": LLAMA_70B.with_name("cluster-v1.toml"), "TABLE": LLAMA_70B.with_name("layers.csv")}
    assert cause in opweave(*(files.get(word, word) for word in line.split()), status=2)
