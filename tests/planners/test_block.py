"""The block's planner against its checker, and the checker against planted faults."""

import random
from dataclasses import replace

import pytest
from random_programs import random_plan

from opweave.core.block import Block, check_block
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.planners.block import plan_block

TWO = Topology.flat(2)
MIB = 1 << 20


def graph_with(inputs, sizes, kept=()):
    """Each operator makes one buffer."""
    ops = tuple(Op(f"op{number}", inputs=own) for number, own in enumerate(inputs))
    users = [tuple(user for user, own in enumerate(inputs) if number in own) for number in range(len(ops))]
    return Graph(ops), {
        number: Buffer(size, number, users[number], number in kept) for number, size in enumerate(sizes)
    }


def serial(count):
    return Plan(tuple(range(count)), (TWO.whole,) * count, "serial")


@pytest.mark.parametrize("seed", range(40))
def test_random_plans_pass_the_checker_and_reuse_memory(seed):
    generator, count = random.Random(seed), 120
    inputs = [tuple({generator.randrange(max(op - 9, 0), op) for _ in range(2)}) if op else () for op in range(count)]
    graph, buffers = graph_with(inputs, [generator.choice([0, 4, 100, 4096, 5000]) for _ in inputs])
    topology = Topology.flat([2, 4, 8][seed % 3])
    plan = random_plan(graph, topology, generator)
    block = plan_block(plan, topology, buffers, set(buffers))
    check_block(graph, plan, topology, buffers, block)
    assert set(block.offsets) == {number for number, buffer in buffers.items() if buffer.size_bytes}
    assert all(offset % 64 == 0 for offset in block.offsets.values())
    assert block.size_bytes < sum(buffer.size_bytes for buffer in buffers.values())


def test_a_chain_needs_two_buffers():
    _, buffers = graph_with([(), *((op,) for op in range(9))], [640] * 10)
    assert plan_block(serial(10), TWO, buffers, set(buffers)).size_bytes == 2 * 640


def test_activations_stay_outside_if_gradients_need_their_memory():
    """a0 -> a1 -> ... -> a39, and then gradients g39 ... g0, each of which frees its activation."""
    forward = [(), *((op,) for op in range(39))]
    backward = [(39 - step, 39 + step) for step in range(40)]
    _, buffers = graph_with(forward + backward, [MIB] * 80, kept=range(40, 80))
    assert plan_block(serial(80), TWO, buffers, set(range(40))).size_bytes <= 2 * MIB


def test_the_checker_wants_a_hold_between_lanes():
    """op0 -> op1 on one core, and op2 on the other in op0's bytes."""
    graph, buffers = graph_with([(), (0,), ()], [64] * 3)
    plan, block = Plan((0, 1, 2), ((0,), (0,), (1,)), "hand"), Block(128, {0: 0, 1: 64, 2: 0}, ((1, 2),))
    check_block(graph, plan, TWO, buffers, block)
    check_block(graph, serial(3), TWO, buffers, replace(block, holds=()))
    for lanes in (plan.lanes, ((0,),) * 3):  # Another core may take op2 while op1 runs.
        with pytest.raises(InvalidPlanError, match="op2 may overwrite memory that op1 is using"):
            check_block(graph, replace(plan, lanes=lanes), TWO, buffers, replace(block, holds=((0, 2),)))


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        (Block(128, {0: 0, 1: 32}, ()), "op1 may overwrite"),
        (Block(100, {0: 0, 1: 64}, ()), "op1 cannot lie"),
        (Block(128, {0: 0, 1: 64}, ((1, 0),)), "deadlock"),
    ],
)
def test_the_checker_refuses(block, complaint):
    graph, buffers = graph_with([(), (0,)], [64] * 2)
    with pytest.raises(InvalidPlanError, match=complaint):
        check_block(graph, serial(2), TWO, buffers, block)
