"""Runs what `advise` prints, and two orders of pulls, on the testbed, as root. Run nothing else meanwhile."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring.cluster_runs import STEP, Network, Run, command, measure, save_calibration, save_profile
from benchmarks.measuring.two_ranks import shared_cache
from benchmarks.workloads.waiting_models import BATCH, WAITING_MODELS

CASES = (("resnet", 300, 6), ("transformer", 20, 6), ("vgg", 20, 1))  # Model, Mbit/s, global batch.
_HOSTS, _ORDER_MBIT = 3, 100
_UPDATES, _TIMED_S = 3, 5.0


def _calibrated(mbit: float, folder: Path) -> tuple[Network, Path]:
    network, path = Network("jumbo", mbit * 1e6 / 8), folder / f"{mbit}mbit.json"
    if not path.exists():
        save_calibration(network, _HOSTS, path)
    return network, path


def compare_orders(folder: Path) -> None:
    (network, calibration), orders = _calibrated(_ORDER_MBIT, folder), ("auto", "reverse")
    print("\n| auto / reverse | measured | predicted |")
    for model in WAITING_MODELS:
        codes = [STEP.format(f"ParameterServer(order={order!r})") for order in orders]
        (auto,), (reverse,) = measure(network, [Run(model, 2, code, [1], BATCH, _UPDATES) for code in codes])
        flags = folder / f"{model}.json", "--calibration", calibration, "--strategy", "async-ps", "--workers", 1
        rates = [command("predict", *flags, "--order", order)["points"][0]["steps_per_s"] for order in orders]
        print(f"| {model} | {auto / reverse:.3f} | {rates[0] / rates[1]:.3f} |")


def _run_of(model: str, option: dict[str, Any]) -> Run:
    seconds = _TIMED_S if option["strategy"] == "async-ps" else 0.0
    hosts = option["workers"] + option["servers"]
    return Run(model, hosts, option["code"], [option["workers"]], option["batch_per_call"], _UPDATES, seconds)


def follow_advice(folder: Path) -> None:
    """Each strategy's best option, in samples a second."""
    (cluster := folder / "cluster.toml").write_text(f'[[device]]\nname = "cpu"\ncount = {_HOSTS}\n')
    for model, mbit, global_batch in CASES:
        network, calibration = _calibrated(mbit, folder)
        flags = "--cluster", cluster, "--calibration", calibration, "--global-batch", global_batch
        firsts: dict[str, dict[str, Any]] = {}
        for option in command("advise", folder / f"{model}.json", *flags)["options"]:
            firsts.setdefault(option["strategy"] + (", deferred" if option["defer_updates"] else ""), option)
        rates = measure(network, [_run_of(model, option) for option in firsts.values()])
        print(f"\n| {model}, {mbit} Mbit/s, global batch {global_batch} | workers | predicted | measured |")
        for (name, option), (rate,) in zip(firsts.items(), rates, strict=True):
            workers = option["workers"]
            sharing = workers // option["replicas"] if option["strategy"] in ("pipeline", "model-parallel") else 1
            measured = rate * option["batch_per_call"] / sharing
            print(f"| {name} | {workers} | {option['samples_per_s']:.1f} | {measured:.1f} |")


def main() -> None:
    with shared_cache(), tempfile.TemporaryDirectory() as folder:
        for model in WAITING_MODELS:
            save_profile(model, Path(folder, f"{model}.json"))
        compare_orders(Path(folder))
        follow_advice(Path(folder))


if __name__ == "__main__":
    main()
