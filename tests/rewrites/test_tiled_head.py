"""A head and its cross-entropy in tiles, against eager."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins

from opweave.rewrites import tiled_head

WORDS, WIDTH = 37, 8


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setenv("OPWEAVE_REPRODUCIBLE", "1")  # The rewritten program then runs without a race.
    monkeypatch.setattr(tiled_head, "LEAST_LOGITS_BYTES", 0)
    monkeypatch.setattr(tiled_head, "LEAST_ROWS_IN_A_TILE", 4)


def decoder(bias=True, is_tied=False, is_frozen=False):
    table, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=bias).requires_grad_(not is_frozen)
    if is_tied:
        head.weight = table.weight
    return Lambda(lambda own, tokens: own.head(own.table(tokens).tanh()), table=table, head=head).double()


def batch(length=9, ignored_share=0.3):
    tokens, labels = torch.randint(WORDS, (2, 3, length))
    return tokens, labels.masked_fill(torch.rand(3, length) < ignored_share, -100)


def cross_entropy(**options):
    return lambda model, tokens, labels: F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), **options)


def rewrites_of(twins):
    twins.assert_alike()
    facts = twins.report().to_dict()
    assert facts["scheduled_fraction"] == 1 and not facts["self_check"]["mismatches"]
    return facts["rewrites"]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"is_tied": True}, {"is_frozen": True}], ids=str)
def test_it_trains_as_eager(options, reduction):
    twins = Twins(decoder(**options), cross_entropy(reduction=reduction))
    assert "tiled head" in rewrites_of(twins.train(6, batch))


def test_no_buffer_holds_all_the_logits():
    twins = Twins(decoder(), cross_entropy()).train(4, lambda: batch(40))
    graph = twins.report().runs[0].graph
    assert max(buffer.size_bytes for buffer in graph.buffers) < 3 * 40 * WORDS * 8 / 4
    in_tiles = [op for op in graph.ops if op.type == "addmm"]
    assert len(in_tiles) == 8 and all(op.after for op in in_tiles[1:])


def test_the_losss_gradient_may_depend_on_the_loss():
    twins = Twins(decoder(), lambda *arguments: cross_entropy()(*arguments).exp() / 7)
    assert "tiled head" in rewrites_of(twins.train(6, batch))


def test_accumulation_keeps_the_tiles():
    twins = Twins(decoder(), cross_entropy(), accumulate=3).train(9, batch)
    assert "tiled head" in twins.report().to_dict()["rewrites"]


def test_lengths_may_change():
    lengths = iter([9, 10, 12, 11, 14, 9, 13, 7, 16, 8, 15])
    twins = Twins(decoder(), cross_entropy())
    assert "tiled head" in rewrites_of(twins.train(11, lambda: batch(next(lengths))))


def test_a_batch_with_no_label_gives_a_loss_of_nan_and_gradients_of_zero():
    twins = Twins(decoder(), cross_entropy()).train(4, batch)
    assert twins.step(*batch(ignored_share=1)).isnan()
    assert not any(weight.grad.any() for weight in twins.models[1].parameters())


def test_a_bad_label_in_the_last_tile_raises_before_any_update():
    twins = Twins(decoder(), cross_entropy()).train(4, batch)
    tokens, labels = batch()
    labels[-1, -1] = 99
    with pytest.raises(IndexError, match="Target 99 is out of bounds"):
        twins.step(tokens, labels)
    assert "tiled head" in rewrites_of(twins.train(2, batch))


def with_a_penalty(model, tokens, labels):
    logits = model(tokens).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()) + logits.square().mean()


def with_its_logits(model, tokens, labels):
    logits = model(tokens).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()), logits


WEIGHTED = cross_entropy(weight=torch.linspace(0, 1, WORDS, dtype=torch.float64))


@pytest.mark.parametrize("loss_fn", [with_a_penalty, with_its_logits, WEIGHTED, cross_entropy(label_smoothing=0.1)])
def test_logits_that_other_code_reads_stay_whole(loss_fn):
    assert "tiled head" not in rewrites_of(Twins(decoder(), loss_fn).train(4, batch))


def test_a_regions_head_stays_whole_since_its_caller_comes_between_the_passes():
    twins = Twins(decoder(), cross_entropy(), route="backend").train(5, batch)
    twins.assert_alike()
    assert "tiled head" not in twins.report().to_dict()["rewrites"]
