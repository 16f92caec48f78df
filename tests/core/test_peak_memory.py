from hypothesis import given
from hypothesis import strategies as st

from opweave.core.graph import Buffer, Graph, Op
from opweave.core.memory import peak_live_bytes


def test_the_peak_counts_what_is_held_from_the_start():
    assert peak_live_bytes([10, -10, 4, 7, -11], 100) == 111
    assert peak_live_bytes([-3, 2], 5) == peak_live_bytes([], 5) == 5


@given(
    st.permutations(range(6)),
    st.lists(st.tuples(st.integers(0, 99), st.sets(st.integers(0, 5), min_size=1), st.booleans()), max_size=8),
)
def test_the_peak_of_an_order_is_the_largest_sum_of_buffers_alive_together(order, drawn):
    buffers, lives = [], []
    for size_bytes, places, kept in drawn:
        producer, *users = (order[place] for place in sorted(places))
        buffers.append(Buffer(size_bytes, producer, tuple(users), kept))
        lives.append((size_bytes, min(places), len(order) if kept else max(places)))
    graph = Graph(tuple(Op(f"op{number}") for number in range(6)), tuple(buffers))
    expected = max(sum(size for size, first, last in lives if first <= place <= last) for place in range(6))
    assert peak_live_bytes(graph.memory_changes(order)) == expected
