"""Attention with dropout keeps eager's results and draws, and is fused only where nothing else needs its insides."""

import math

import pytest
import torch
from recorded import record, run_in_order
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins

from opweave.rewrites.dropout_attention import fuse_dropout_attention
from opweave.rewrites.recomputation import ordinary_peak_bytes
from opweave.rewrites.variants import rewritten

LENGTH = 19
LATER = torch.ones(LENGTH, LENGTH).triu(1)


def by_hand(query, key, value, mask=lambda scores: scores, scale=lambda scores: scores * 0.3):
    weights = F.dropout(mask(scale(query @ key.mT)).softmax(-1), 0.25)
    return weights @ value, weights


def library(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, **options)


def changed_mask(query, key, value, later):
    output = library(query, key, value, attn_mask=(mask := later * -3))
    mask.zero_()
    return output


FUSED = {
    "plain": lambda *heads, later: library(*heads),
    "causal": lambda *heads, later: library(*heads, is_causal=True, scale=0.7),
    "a mask of booleans": lambda *heads, later: library(*heads, attn_mask=later == 0),
    "queries that see nothing": lambda *heads, later: library(*heads, attn_mask=later == 1),
    "a mask that is an input": lambda *heads, later: library(*heads, attn_mask=later),
    "a mask that changes afterwards": lambda *heads, later: changed_mask(*heads, later),
    "grouped heads": lambda q, k, v, later: library(q, k[:, :1], v[:, :1], enable_gqa=True),
    "one tensor": lambda q, k, v, later: library(q, q, q),
    "fixed keys": lambda q, k, v, later: library(q, k.detach(), v),
    "only values learn": lambda q, k, v, later: library(q.detach(), k.detach(), v),
    "nothing learns": lambda q, k, v, later: library(q.detach(), k.detach(), v.detach()),
    "joined heads": lambda *heads, later: library(*heads).transpose(1, 2).flatten(2),
    "no heads": lambda q, k, v, later: library(q[0], k[0], v[0]),
    "by hand": lambda *heads, later: by_hand(*heads)[0],
    "divided": lambda *heads, later: by_hand(*heads, scale=lambda scores: scores / 3)[0],
    "filled": lambda *heads, later: by_hand(*heads, lambda scores: scores.masked_fill(later == 1, -math.inf))[0],
    "all of a row filled": lambda *heads, later: by_hand(*heads, lambda s: s.masked_fill(later == 0, -math.inf))[0],
    "huge masks": lambda *heads, later: by_hand(*heads, lambda scores: scores + (later - 1) * 1e30)[0],
}
LEFT_ALONE = {
    "its weights are returned": lambda *heads, later: by_hand(*heads),
    "its mask learns": lambda q, k, v, later: library(q, k, v, attn_mask=q[..., :1] * later),
    "filled with a number": lambda *heads, later: by_hand(*heads, lambda s: s.masked_fill(later == 0, -1e9))[0],
    "another softmax": lambda q, k, v, later: F.dropout((q @ k.mT).softmax(-2), 0.25) @ v,
    "capped scores": lambda *heads, later: by_hand(*heads, scale=torch.tanh)[0],
    "its scores are its mask": lambda *heads, later: by_hand(*heads, lambda scores: scores + scores.detach())[0],
    "float64": lambda q, k, v, later: library(q.double(), k.double(), v.double()),
}


@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_results_and_draws_are_eagers(name):
    def attend(x, later):
        return (FUSED | LEFT_ALONE)[name](*(x * 1).permute(2, 0, 3, 1, 4), later=later)

    x = torch.randn(2, LENGTH, 3, 3, 5, requires_grad=True)
    torch.manual_seed(0)
    program, inputs, expected = record(attend, [x, LATER])
    after, fused = torch.get_rng_state(), rewritten(program, ["fused attention"]).program
    torch.manual_seed(0)
    torch.testing.assert_close(run_in_order(fused, inputs), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), after)
    assert any(item.type == "bmm" for item in fused.instructions) == (name in LEFT_ALONE)


def test_only_a_byte_for_each_score_is_kept():
    def layers(x):
        for _ in range(8):
            x = library(x, x, x)
        return x

    program, _, _ = record(layers, [torch.randn(1, 2, 256, 4, requires_grad=True)])
    assert ordinary_peak_bytes(fuse_dropout_attention(program)) < 0.2 * ordinary_peak_bytes(program)


@pytest.mark.parametrize("route", ["step", "backend"])
def test_an_encoder_layer_at_changing_lengths(route):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)
    model = Lambda(lambda own, x: own.layer(x, src_key_padding_mask=x[..., 0] > 1).square().mean(), layer=layer).float()
    tolerance, lengths = {"rtol": 1e-3, "atol": 1e-4}, iter(range(5, 99, 3))
    twins = Twins(model, lambda own, x: own(x), lambda own: torch.optim.SGD(own.parameters(), 0.1), route, tolerance)
    twins.train(14, lambda: (torch.randn(3, next(lengths), 8),))
    check = twins.report().to_dict()["self_check"]
    assert "fused attention" in str(check) and not check["mismatches"]
