"""A sample of each format that users keep, which every later release must open. Samples are added, never changed."""

import json

import pytest
from manual import ROOT

SAMPLES = ROOT / "tests/samples"
PREDICT = "predict layers.csv --strategy all-reduce --workers 2"
CASES = {
    "graph-v1.json": ("inspect graph-v1.json", "ops", 5),
    "profile-v1.json": ("inspect profile-v1.json", "ops", 23),
    "profile-with-steps-v1.json": ("inspect profile-with-steps-v1.json", "ops", 23),
    "layers.csv": ("inspect layers.csv", "parameter_bytes", 32_001_200),
    "cluster-v1.toml": ("place graph-v1.json --cluster cluster-v1.toml --partitioner heft", "devices", "host"),
    "calibration-v1.json": (f"{PREDICT} --calibration calibration-v1.json", "notes", "Gbit/s"),
    "config.json": ("inspect config.json", "parameter_bytes", 2 * 68_976_648_192),
    "calibration-with-gpu-v1.json": (
        "predict config.json --strategy all-reduce --sequence-length 8 --calibration calibration-with-gpu-v1.json",
        "notes",
        "eight a100-80gb",
    ),
    "runs.csv": ("calibrate --from runs.csv", "format", "opweave-calibration"),
    "schedule.csv": ("pipeline layers.csv --score schedule.csv", "stage_devices", [0, 1]),
}


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_it_still_opens(opweave, monkeypatch, name):
    monkeypatch.chdir(SAMPLES)
    command, key, expected = CASES[name]
    found = json.loads(opweave(*command.split(), "--json"))[key]
    if isinstance(expected, str):
        assert expected in str(found)
    else:
        assert found == expected
