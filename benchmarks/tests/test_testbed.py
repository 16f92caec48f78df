"""The benchmarks' testbed on loopback, which needs no root."""

import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.measuring import testbed
from benchmarks.measuring.testbed import Testbed, TestbedError

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(1 + dist.get_rank())
dist.all_reduce(total)
assert total == 3
dist.destroy_process_group()
"""


def sleepers(folder, then="true"):
    """Each rank leaves its process id as a file's name, waits for the other's, runs `then` and sleeps."""
    script = f'cd "$0"; touch $$; until [ $(ls | wc -l) = 2 ]; do sleep 0.02; done; {then}; exec sleep 60'
    return ["sh", "-c", script, str(folder)]


def survivors(folder):
    return [file.name for file in folder.iterdir() if os.path.exists(f"/proc/{file.name}")]


def test_ranks_find_each_other():
    with Testbed(2) as hosts:
        hosts.run([sys.executable, "-c", ALL_REDUCE], timeout_s=90)


def test_a_failing_rank_is_named_and_ends_the_others(tmp_path):
    with pytest.raises(TestbedError, match="Rank 1 exited with status 3"), Testbed(2) as hosts:
        hosts.run(sleepers(tmp_path, then="[ $RANK = 1 ] && exit 3"), timeout_s=30)
    assert not survivors(tmp_path)


def test_the_timeout_ends_the_ranks(tmp_path):
    with pytest.raises(TestbedError, match=r"Ranks \[0, 1\] were still running"), Testbed(2) as hosts:
        hosts.run(sleepers(tmp_path), timeout_s=0.5)
    assert not survivors(tmp_path)


def test_terminating_the_launcher_ends_the_ranks(tmp_path):
    command = [sys.executable, testbed.__file__, "--hosts", "2", "--timeout", "30", "--", *sleepers(tmp_path)]
    with subprocess.Popen(command) as launcher:
        while len(list(tmp_path.iterdir())) < 2 and launcher.poll() is None:
            time.sleep(0.02)
        launcher.terminate()
    assert launcher.returncode == 128 + signal.SIGTERM
    assert not survivors(tmp_path)


def test_loopback_has_no_rate():
    with pytest.raises(TestbedError, match="Loopback has no rate"), Testbed(2) as hosts:
        hosts.set_rate(1e6)


def test_a_rate_needs_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(TestbedError, match="need root"), Testbed(2, 1e6):
        pass
