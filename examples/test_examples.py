"""Runs each example briefly. Three of them download a pretrained model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STEPS = dict.fromkeys(["plain_loop.py", "trainer_distilbert.py", "lora_distilgpt2.py", "lightning_gan.py"], 10)
STEPS |= {"sb3_sac.py": 120, "sb3_ppo.py": 1, "deepxde_burgers.py": 12, "pyg_gin.py": 12}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("script", STEPS)
def test_example_trains_scheduled(script, cache, tmp_path):
    command = [sys.executable, Path(__file__).parent / script, str(STEPS[script])]
    environment = os.environ | {"OPWEAVE_CACHE": str(cache)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=380)
    assert result.returncode == 0, result.stderr
    assert "OpweaveWarning" not in result.stderr
    assert set(re.findall(r"scheduled +(\d+)% of", result.stdout)) == {"100"}, result.stdout


@pytest.mark.timeout(400)
def test_gpt2_is_fine_tuned_on_two_ranks(cache, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command += [Path(__file__).parent / "pipeline_gpt2.py", "4"]
    environment = os.environ | {"OPWEAVE_CACHE": str(cache)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=380)
    assert result.returncode == 0, result.stderr
    assert "OpweaveWarning" not in result.stderr
    before, after = map(float, re.findall(r"held-out loss (\S+)", result.stdout))
    assert after < before < 5  # Untrained, it would be near 11.
    shutil.rmtree(tmp_path / "gpt2-checkpoint")
