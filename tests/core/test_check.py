import numpy as np
import pytest
from placements import op, placer_of

from opweave.core.check import check_placement, check_plan
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.topology import Topology


@pytest.mark.parametrize(
    ("order", "lanes", "limit_bytes", "complaint"),
    [
        ((0, 1, 1), [(0,)] * 3, None, "exactly once"),
        ((0, 2, 1), [(0,)] * 3, None, "runs op2 before op1"),
        ((0, 1, 2), [(0,), (2,), (0,)], None, "uses cores"),
        ((0, 1, 2), [(0,), (), (0,)], None, "uses cores"),
        ((0, 1, 2), [(0,)] * 3, 29, "needs 30 B at op1"),
    ],
)
def test_the_checker_refuses(order, lanes, limit_bytes, complaint):
    ops = Op("op0"), Op("op1", inputs=(0,)), Op("op2", inputs=(1,))
    graph = Graph(ops, buffers=(Buffer(10, 0, (1,)), Buffer(20, 1, (2,))))
    with pytest.raises(InvalidPlanError, match=complaint):
        check_plan(graph, Plan(order, tuple(lanes), "bad"), Topology.flat(2), limit_bytes)


def test_the_checker_refuses_each_kind_of_fault():
    ops = [op("a", {"gpu": 1}, colocate="g"), op("b", 1, "a", colocate="g"), op("c", 1, memory_bytes=9)]
    instance = placer_of(ops, '[[device]]\nname="gpu"\nmemory=8\n[[device]]\nname="cpu"').instance

    def check(order, devices):
        plan = Plan.on_devices(np.array(order), np.array(devices), "hand")
        check_placement(instance.graph, instance.costs, plan, instance.cluster)

    check([0, 1, 2], [0, 0, 1])
    for order, devices, complaint in (
        ([1, 0, 2], [0, 0, 1], "runs b before a"),
        ([0, 1, 1], [0, 0, 1], "exactly once"),
        ([0, 1, 2], [1, 1, 1], "puts a on cpu"),
        ([0, 1, 2], [0, 1, 1], "parts b from a"),
        ([0, 1, 2], [0, 0, 0], "needs 9 B on gpu"),
        ([0, 1, 2], [0, 0, 2], "there are 2"),
    ):
        with pytest.raises(InvalidPlanError, match=complaint):
            check(order, devices)
