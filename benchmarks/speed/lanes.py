"""The executor against the simulator on 64 lanes, with operators that only wait, so that any machine can run them.

An operator sleeps for 1 ms and takes its result from the arena. The simulator gets the costs that a search would
measure: the time alone, and from a few early steps, crowding and barriers. The ideal time has only the first.
"""

import os
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from torch.utils import cpp_extension

from benchmarks.measuring.harness import print_table
from opweave.capture.dependencies import graph_of
from opweave.core.costs import Costs
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.core.topology import Lane, Topology
from opweave.ir.program import Instruction, Program
from opweave.runtime.cpu.build import load_executor
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram
from opweave.search.samples import Samples
from opweave.search.trial import Trial
from opweave.simulator.simulate import simulate

LANES = 64
_DEPTH, _ELEMENTS = 20, 2**14
_CROWDING_RUNS, _RUNS = 5, 41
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


def compared(tasks: list[Task]) -> dict[str, float]:
    program = Program([], [], [], 0)
    for _, sources in tasks:
        operands = [program.instructions[source].results[0] for source in sources]
        result = program.new_buffer(torch.float32, (_ELEMENTS,))
        program.instructions.append(Instruction(torch.ops.lanes.wait.default, (operands,), (result,)))
    graph, kernels = graph_of(program, [1] * len(tasks), gate_backward=False), (0,) * len(tasks)
    plan = Plan(tuple(range(len(tasks))), tuple(lane for lane, _ in tasks), "given")
    topology = Topology.flat(1 + max(lane[-1] for lane in plan.lanes))
    loaded = LoadedProgram(program, [[instruction.op] for instruction in program.instructions])

    def timelines(own: Plan, runs: int) -> Iterator[Timeline]:
        runnable = LoadedPlan(loaded, graph, own, kernels, topology)
        for _ in range(runs):
            runnable.run([], interruptible=False)
            yield runnable.timeline()

    samples, alone = Samples(graph, 0, topology), Plan(plan.order, ((0,),) * len(tasks), "profile")
    samples.add(Trial(alone, 0, kernels), next(timelines(alone, 1)))
    ideal_s = simulate(graph, Costs(samples.costs().curves), plan, topology).makespan_s
    runs = list(timelines(plan, _CROWDING_RUNS + _RUNS))
    samples.measure_crowding([(plan, timeline) for timeline in runs[1:_CROWDING_RUNS]])
    measured_s = median(timeline.makespan_s for timeline in runs[_CROWDING_RUNS:])
    simulated_s = simulate(graph, samples.costs(), plan, topology).makespan_s
    return {"measured ms": measured_s * 1e3, "/ simulated": measured_s / simulated_s, "/ ideal": measured_s / ideal_s}


def measure() -> dict[str, dict[str, float]]:
    load_executor()
    load_waiting_operator()
    return {name: compared(make_tasks()) for name, make_tasks in SHAPES.items()}


if __name__ == "__main__":
    print_table(measure(), means=[])
