"""`nn.LSTM` and `nn.GRU` are one operator for all time steps, and one program serves every length."""

import pytest
import torch
from torch import nn
from twins import Lambda, Twins

from opweave.jit.program_cache import ProgramCache

KINDS = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])


def tagger(kind, **options):
    def forward(model, x):
        outputs, last = model.layer(x)
        return nn.functional.dropout(outputs, 0.2).square().mean() + sum(state.sin().sum() for state in last)

    return Lambda(forward, layer=kind(3, 5, **options))


def types_in(twins):
    return {op.type for run in twins.report().runs for op in run.graph.ops}


@KINDS
@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "dropout": 0.3, "bidirectional": True, "batch_first": True}]
)
def test_any_length_needs_no_new_recording(kind, route, options, monkeypatch):
    keep, recordings, lengths = ProgramCache.keep, [], iter(range(4, 99))
    monkeypatch.setattr(ProgramCache, "keep", lambda *arguments: recordings.append(1) or keep(*arguments))
    with torch._dynamo.config.patch(allow_rnn=True):
        twins = Twins(tagger(kind, **options), lambda model, x: model(x), route=route)
        twins.train(14, lambda: (torch.randn(length := next(lengths), length % 3 + 2, 3, dtype=torch.float64),))
    assert len(recordings) <= 5 and kind.__name__.lower() in types_in(twins)


@KINDS
def test_a_gradient_penalty_differentiates_it_twice(kind):
    def loss_fn(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        return slope.square().sum()

    twins = Twins(tagger(kind, bidirectional=True), loss_fn)
    twins.train(5, lambda: (torch.randn(4, 2, 3, dtype=torch.float64),))


@KINDS
def test_deterministic_mode_keeps_eagers_bits(kind):
    torch.use_deterministic_algorithms(True)
    try:
        twins = Twins(tagger(kind).float(), lambda model, x: model(x), tolerance={"rtol": 0, "atol": 0})
        for _ in range(5):
            twins.both(lambda _, optimizer: optimizer.param_groups[0].update(lr=0))
            twins(torch.randn(4, 2, 3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert kind.__name__.lower() not in types_in(twins)


def test_a_projection_is_left_to_pytorch():
    twins = Twins(tagger(nn.LSTM, proj_size=2), lambda model, x: model(x))
    assert "lstm" not in types_in(twins.train(5, lambda: (torch.randn(4, 2, 3, dtype=torch.float64),)))
