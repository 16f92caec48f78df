from itertools import pairwise, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweave.core.ordering import CycleError, depth_first_order, topological_order


@st.composite
def graphs(draw):
    """Small enough to try every order. Many have cycles or repeated edges."""
    count = draw(st.integers(1, 6))
    needs = [[] for _ in range(count)]
    nodes = st.integers(0, count - 1)
    for earlier, later in draw(st.lists(st.tuples(nodes, nodes), max_size=6)):
        needs[later].append(earlier)
    return needs


def valid_orders(needs):
    return [
        list(order)
        for order in permutations(range(len(needs)))
        if all(set(needs[node]) <= set(order[:place]) for place, node in enumerate(order))
    ]


@given(graphs(), st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_the_order_is_the_least_of_all_valid_ones_or_a_real_cycle_is_named(needs, priorities):
    if valid := valid_orders(needs):
        assert topological_order(needs) == min(valid)
        least = min(valid, key=lambda order: [(priorities[node], node) for node in order])
        assert topological_order(needs, priorities) == least
        assert depth_first_order(needs) in valid
    else:
        with pytest.raises(CycleError) as caught:
            topological_order(needs)
        cycle = caught.value.cycle
        assert len(set(cycle)) == len(cycle)
        assert all(earlier in needs[later] for earlier, later in pairwise([*cycle, cycle[0]]))


def test_depth_first_pulls_a_need_forward_where_the_heap_puts_its_user_back():
    """2 --> 0    1"""
    assert depth_first_order([[2], [], []]) == [2, 0, 1]
    assert topological_order([[2], [], []]) == [1, 2, 0]


def test_only_the_edge_that_closes_a_cycle_is_skipped():
    """0 --> 1 --> 2 --> 0, and 2 --> 3"""
    assert depth_first_order([[2], [0], [1], [2]], skip_cycles=True) == [1, 2, 0, 3]


def test_a_long_chain_needs_no_recursion():
    needs = [[node + 1] for node in range(5000)] + [[]]
    assert depth_first_order(needs) == topological_order(needs) == list(range(5000, -1, -1))
