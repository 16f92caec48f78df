import math

import pytest
from programs import run

from opweave.core.topology import Core
from opweave.machine.cores import read_cores, select_cores
from opweave.machine.quota import quota_cores


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def describe_cpu(root, cpu, siblings, package=0, node=0, khz=3_000_000):
    files = {
        "topology/thread_siblings_list": siblings,
        "topology/physical_package_id": str(package),
        "cpufreq/cpuinfo_max_freq": str(khz),
        f"node{node}/present": "",
    }
    write(root / f"sys/devices/system/cpu/cpu{cpu}", files)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu:/x", {"cpu/x/cpu.cfs_quota_us": "-1", "cpu/x/cpu.cfs_period_us": "100000"}, math.inf),
        ("3:cpuset:/x", {"cpu/x/cpu.cfs_quota_us": "1", "cpu/x/cpu.cfs_period_us": "1"}, math.inf),
    ],
)
def test_quota(tmp_path, membership, files, expected):
    write(tmp_path, {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert quota_cores(tmp_path) == expected


def test_hyper_threads_and_interleaved_sockets(tmp_path):
    for cpu in range(8):
        describe_cpu(tmp_path, cpu, f"{cpu % 4},{cpu % 4 + 4}", package=cpu % 2, node=cpu % 2)
    topology = select_cores(read_cores(range(8), tmp_path), math.inf, None, 8)
    assert [topology.cpus(group) for group in topology.groups] == [[0, 2], [1, 3]]
    assert topology.cpus(topology.spares) == [4, 6, 5, 7]
    assert read_cores({1, 2, 6}, tmp_path) == [Core((1,), 0), Core((2, 6), 1)]


def test_performance_cores_come_first(tmp_path):
    for cpu, khz in enumerate([3_000_000, 3_000_000, 5_000_000, 4_800_000]):
        describe_cpu(tmp_path, cpu, str(cpu), khz=khz)
    topology = select_cores(read_cores(range(4), tmp_path), math.inf, None, 4)
    assert [(topology.cpus(group), topology.speed(group)) for group in topology.groups] == [([2, 3], 1), ([0, 1], 0.6)]


@pytest.mark.parametrize(
    ("quota", "threads", "torch_threads", "count", "pinned"),
    [
        (math.inf, None, 8, 8, True),
        (2.5, None, 8, 2, False),
        (0.5, None, 8, 1, False),
        (math.inf, None, 3, 3, False),
        (2, 16, 8, 16, False),
    ],
)
def test_threads_are_pinned_only_when_they_own_the_mask(tmp_path, quota, threads, torch_threads, count, pinned):
    topology = select_cores(read_cores(range(8), tmp_path), quota, threads, torch_threads)
    assert (len(topology.cores), topology.pinned) == (count, pinned)


@pytest.mark.usefixtures("cache")
def test_openmp_binding_does_not_hide_the_other_cores():
    code = "print(Twins(small_network()).train(3).report().to_dict()['threads'], torch.get_num_threads())"
    ours, torchs = run(code, OMP_PROC_BIND="true", OMP_NUM_THREADS="2")[0].split()
    assert int(ours) == max(1, int(min(int(torchs), quota_cores())))
