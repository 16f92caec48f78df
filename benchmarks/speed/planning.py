"""Time `auto` on a made-up training graph of 50,000 operators: every candidate, simulated, and the best checked."""

import random
import time

from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.topology import Core, Topology
from opweave.planners.auto import ranked_plans
from opweave.planners.problem import Problem

OPERATORS = 50_000


def training_graph(layers: int, generator: random.Random) -> Graph:
    """Per layer: a forward with up to two recent inputs, an input gradient, a weight gradient and an update."""
    sources = [
        {generator.randrange(max(0, layer - 4), layer) for _ in range(2)} if layer else set() for layer in range(layers)
    ]
    ops = [Op(f"f{layer}", "convolution", "forward", tuple(inputs)) for layer, inputs in enumerate(sources)]
    arriving: list[list[int]] = [[] for _ in range(layers)]
    for layer in reversed(range(layers)):
        inputs = (layer, *arriving[layer]) if arriving[layer] else tuple({layer, layers - 1})
        for source in sources[layer]:
            arriving[source].append(len(ops))
        ops.append(Op(f"i{layer}", "convolution_backward", "input_grad", inputs))
        ops.append(Op(f"w{layer}", "convolution_backward", "weight_grad", inputs))
        ops.append(Op(f"u{layer}", "update", "update", (len(ops) - 1,), (len(ops) - 2,)))
    successors = Graph(tuple(ops)).successors
    return Graph(tuple(ops), tuple(Buffer(2**16, op, tuple(users)) for op, users in enumerate(successors)))


def main() -> None:
    generator = random.Random(0)
    graph = training_graph(OPERATORS // 4, generator)
    for cores in (2, 16, 128):
        topology = Topology(tuple(Core(node=number // 64) for number in range(cores)))
        times = [(generator.uniform(1e-5, 2e-3), generator.uniform(0.02, 0.5)) for _ in graph.ops]
        curves = tuple({1: alone_s, cores: alone_s * (serial + (1 - serial) / cores)} for alone_s, serial in times)
        began = time.perf_counter()
        fresh = Graph(graph.ops, graph.buffers)
        problem = Problem(fresh, Costs(curves, 0.1, 2e-6, 5e-6), topology, int(1.25 * fresh.ordinary_peak_bytes))
        check_plan(fresh, ranked_plans(problem)[0][1], topology, problem.memory_limit_bytes)
        print(f"{len(graph.ops):,} operators on {cores} cores: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
