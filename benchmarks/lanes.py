"""The executor against the simulator on 64 lanes, with operators that only wait, so that any machine can run them.

An operator sleeps for 1 ms and takes its result from the arena. The simulator is given its measured time alone, and
no cost for waking a lane or for a barrier, so the gap is all that the executor adds.
"""

import os
import random
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from harness import print_table
from torch.utils import cpp_extension

from opweave.capture.dependencies import graph_of
from opweave.capture.program import Instruction, Program
from opweave.core.costs import Costs
from opweave.core.plan import Plan
from opweave.core.topology import Lane, Topology
from opweave.runtime.cpu.build import load_executor
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram
from opweave.simulator.simulate import simulate

LANES = 64
_DEPTH, _RUNS, _ELEMENTS = 20, 41, 2**14
_SOURCE = f"""
#include <ATen/EmptyTensor.h>
#include <sys/prctl.h>
#include <torch/library.h>
#include <thread>

TORCH_LIBRARY(lanes, library) {{
  library.def("wait", [](std::vector<at::Tensor>) -> at::Tensor {{
    [[maybe_unused]] static thread_local int is_punctual = prctl(PR_SET_TIMERSLACK, 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return at::detail::empty_cpu({{{_ELEMENTS}}}, at::kFloat);
  }});
}}
"""
Task = tuple[Lane, list[int]]  # With the tasks that it reads.


def load_waiting_operator() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "wait.so")
        paths = [f"-I{path}" for path in cpp_extension.include_paths()]
        paths += [f"-L{path}" for path in cpp_extension.library_paths()]
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-xc++", "-", *paths]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", library], input=_SOURCE, text=True, check=True)
        torch.ops.load_library(str(library))


def layered(width: int, others: int) -> list[Task]:
    """Each task reads the one before it on its lane of `width` cores, and those of so many `others`."""
    generator, tasks = random.Random(0), []
    for layer in range(_DEPTH):
        for lane in range(LANES):
            sources = {lane, *generator.sample(range(LANES), others)} if layer else set()
            cores = tuple(range(lane * width, (lane + 1) * width))
            tasks.append((cores, [(layer - 1) * LANES + source for source in sources]))
    return tasks


def with_barriers() -> list[Task]:
    """A task on each lane, then one on all cores, and so on."""
    tasks: list[Task] = []
    for _ in range(_DEPTH // 2):
        first = len(tasks)
        tasks += [((lane,), [first - 1] if first else []) for lane in range(LANES)]
        tasks.append((tuple(range(LANES)), list(range(first, first + LANES))))
    return tasks


SHAPES: dict[str, Callable[[], list[Task]]] = {
    "independent chains": lambda: layered(1, 0),
    "each also reads two other lanes": lambda: layered(1, 2),
    "the same on lanes of two cores": lambda: layered(2, 2),
    "a barrier after every task": with_barriers,
}


def times_s(tasks: list[Task], wait_s: float) -> tuple[float, float]:
    """The median of the measured steps, and the simulated one."""
    program = Program([], [], [], 0)
    for _, sources in tasks:
        operands = [program.instructions[source].results[0] for source in sources]
        result = program.new_buffer(torch.float32, (_ELEMENTS,))
        program.instructions.append(Instruction(torch.ops.lanes.wait.default, (operands,), (result,)))
    graph = graph_of(program, [1] * len(tasks), gate_backward=False)
    plan = Plan(tuple(range(len(tasks))), tuple(lane for lane, _ in tasks), "given")
    topology = Topology.flat(1 + max(lane[-1] for lane in plan.lanes))
    kernels = [[instruction.op] for instruction in program.instructions]
    loaded = LoadedPlan(LoadedProgram(program, kernels), graph, plan, [0] * len(tasks), topology)
    measured_s = []
    for _ in range(_RUNS):
        loaded.run([], interruptible=False)
        measured_s.append(loaded.timeline().makespan_s)
    return median(measured_s), simulate(graph, Costs(({1: wait_s},) * len(tasks)), plan, topology).makespan_s


def measure() -> dict[str, dict[str, float]]:
    load_executor()
    load_waiting_operator()
    wait_s = times_s([((0,), [])] * _DEPTH, 0.0)[0] / _DEPTH
    rows = {}
    for name, make_tasks in SHAPES.items():
        measured_s, simulated_s = times_s(make_tasks(), wait_s)
        rows[name] = {"measured ms": measured_s * 1e3, "simulated ms": simulated_s * 1e3}
        rows[name]["ratio"] = measured_s / simulated_s
    return rows


if __name__ == "__main__":
    print_table(measure(), means=[])
