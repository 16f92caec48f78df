"""The executor's queues, counters and arena under ThreadSanitizer."""

import platform
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from random_programs import random_plan

from opweave.core.graph import Graph, Op
from opweave.core.topology import Topology
from opweave.runtime.cpu.sources import EXECUTOR_SOURCES
from opweave.runtime.cpu.stages import encode_stages


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("tsan") / "stress", Path(__file__).parent / "native/stress.cpp"
    flags = ["-std=c++20", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{EXECUTOR_SOURCES}"]
    subprocess.run(["g++", *flags, source, "-o", program], check=True, timeout=120)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    steady = ["setarch", platform.machine(), "-R"]
    works = shutil.which("setarch") and subprocess.run([*steady, "true"], timeout=10).returncode == 0
    return [*steady, program] if works else [program]


@pytest.mark.parametrize("seed", range(12))
def test_random_plans_run_clean(stress, seed):
    generator = random.Random(seed)
    ops, depths = [], []
    for number in range(150):
        inputs = tuple(generator.sample(range(number), min(number, generator.randrange(3))))
        ops.append(Op(str(number), phase="update" if number > 140 else "forward", inputs=inputs))
        depths.append(max((depths[source] + 1 for source in inputs), default=0))
    graph, topology = Graph(tuple(ops)), Topology.flat([2, 4, 8][seed % 3])
    words, _ = encode_stages(graph, random_plan(graph, topology, generator), topology, range(len(ops)))
    edges = [word for op in ops for word in (len(op.inputs), *op.inputs)]
    text = " ".join(map(str, [len(ops), *edges, *words]))
    result = subprocess.run(stress, input=text, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) >= 12
    assert set(result.stdout.splitlines()) == {f"{len(ops)} {sum(depths)}"}
