"""Data-parallel plans for a chain of layers, against closed forms."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.core.cluster import Link
from opweave.core.graph import Buffer, Graph, Op, Weight
from opweave.planners.data_parallel import ExchangeProblem, backward_groups, ranked_exchanges


def chain(sizes, deferred=True, limit_bytes=math.inf, bytes_per_s=1.0):
    """F0 --> F1 ... --> I1 --> I0, where I(n+1) also feeds W(n). Each takes a second, and each I makes 10 bytes."""
    count = len(sizes)
    ops = [Op(f"F{layer}", inputs=(layer - 1,) * (layer > 0)) for layer in range(count)]
    weights, buffers, incoming = [], [], count - 1
    for layer in reversed(range(count)):
        ops += [Op(f"{kind}{layer}", phase=phase, inputs=(incoming, layer)) for kind, phase in GRADIENTS]
        buffers.append(Buffer(10, incoming, (len(ops) - 2, len(ops) - 1)))
        weights.insert(0, Weight(sizes[layer], None, layer, len(ops) - 2))
        incoming = len(ops) - 1
    graph = Graph(tuple(ops), tuple(buffers))
    return ExchangeProblem(graph, [1.0] * len(ops), weights, Link(bytes_per_s), Link(), limit_bytes, deferred)


GRADIENTS = (("W", "weight_grad"), ("I", "input_grad"))


def best(problem, schedule):
    return ranked_exchanges(problem, schedule)[0]


def test_in_order_the_link_is_idle_through_the_forward_pass():
    """8 forwards and one W, then 8 transfers of 3 s back to back."""
    exchange = best(chain([3] * 8), "in-order")
    assert exchange.buckets == tuple((layer,) for layer in reversed(range(8)))
    assert exchange.step_s == pytest.approx(8 + 1 + 24, abs=0.01)


def test_reversing_the_first_layers_lets_the_forward_pass_hide_transfers():
    problem = chain([3] * 8)
    exchange = best(problem, "reverse-first-k")
    k = exchange.reordered
    assert [layer for (layer,) in exchange.buckets] == [*range(7, k - 1, -1), *range(k)]
    assert exchange.step_s == pytest.approx(24 + 5 + 1, abs=0.01)  # The link idles only from F3 to the first W.
    assert 24 <= best(problem, "auto").step_s < 29


def test_auto_sends_a_heavy_last_layer_under_the_next_forward_pass():
    problem = chain([1, 1, 1, 1, 1, 1, 9, 9])
    assert best(problem, "auto").step_s <= best(problem, "reverse-first-k").step_s < best(problem, "in-order").step_s


def test_memory_caps_k():
    """Each postponed weight gradient keeps 10 bytes alive."""
    roomy, tight = (best(chain([3] * 8, limit_bytes=limit), "reverse-first-k") for limit in (math.inf, 30))
    assert 0 < tight.reordered <= 3 < roomy.reordered


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.booleans(), st.sampled_from([0.2, 1.0, 9.0]))
def test_every_exchange_sends_each_weight_once_and_beats_neither_bound(sizes, deferred, bytes_per_s):
    problem = chain(sizes, deferred, bytes_per_s=bytes_per_s)
    for exchange in ranked_exchanges(problem, "auto"):
        assert sorted(layer for bucket in exchange.buckets for layer in bucket) == list(range(len(sizes)))
        order = [
            *range(len(sizes)),
            *(op for group in backward_groups(problem.graph, problem.weights, exchange) for op in group),
        ]
        assert sorted(order) == list(range(3 * len(sizes)))
        assert all(order.index(source) < order.index(op) for op in order for source in problem.graph.ops[op].inputs)
        assert exchange.step_s >= max(3 * len(sizes) - 1, sum(sizes) / bytes_per_s) - 1e-6
