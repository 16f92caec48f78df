"""Sizes that follow from a mask of the inputs are lengths like any other. Other masks break the graph."""

import pytest
import torch
from torch import nn
from twins import Lambda, Twins

import opweave

ROWS = 12


def assigned(out, y):
    filled = torch.zeros_like(out)
    filled[y > 0] = out[y > 1 - 1] * 2
    return filled * out


def with_a_learned_row(out, y):
    filled = out.clone()
    filled[y > 0] = out[0].cos()
    return filled


def unless_empty(out, y):
    try:
        return out[y > 0].max()
    except RuntimeError:
        return out * 2


def stacked(out, y):
    rows = torch.cat([torch.arange(ROWS)[y != 1], torch.arange(3)])
    return out[rows] * torch.ones(rows.size(0), 1, dtype=out.dtype).cumsum(0)


def changed_first(out, y):
    y[0] = 5
    return out[y > 0]


WHOLE = {
    "rows": lambda out, y: out[y > 0],
    "columns": lambda out, y: out.t()[:, y > 0],
    "two dimensions": lambda out, y: out[(y[:, None] + torch.arange(3)) > 1],
    "two masks": lambda out, y: torch.cat([out[y == 0], out[y == 2] * 3]),
    "two of one size": lambda out, y: out[y > 0] * y[~(y <= 0)][:, None],
    "nonzero": lambda out, y: out[(y > 0).nonzero()[:, 0]],
    "where": lambda out, y: out[torch.where(y > 0)[0]],
    "masked_select": lambda out, y: out[:, 0].masked_select(y > 0),
    "assigned": assigned,
    "assigned a row": with_a_learned_row,
    "a handler for no rows": unless_empty,
    "its count": stacked,
}
IN_PIECES = {
    "a mask of results": lambda out, y: out[out[:, 0] > 0],
    "a random mask": lambda out, y: out[torch.rand(ROWS) < 0.5],
    "a mask of what has changed": changed_first,
    "a branch on the count": lambda out, y: out * 2 if len(out[y > 0]) > 5 else out,
    "a quotient of the count": lambda out, y: out * (1 / (out[y > 0].shape[0] + 1)),
    "squeezed": lambda out, y: out * out[y > 0].squeeze().dim(),
}


def batches(counts):
    for count in counts:
        labels = torch.cat([torch.randint(1, 3, (count,)), torch.zeros(ROWS - count, dtype=torch.int64)])
        yield torch.randn(ROWS, 4, dtype=torch.float64), labels[torch.randperm(ROWS)]


def trained(select, **options):
    model = Lambda(lambda own, x: own.layer(x), layer=nn.Linear(4, 3))
    twins = Twins(model, lambda model, x, y: select(model(x), y).sin().sum(), **options)
    counts = [6, 6, 7, 4, 9, 5, 8, 1, 0, ROWS, 3, 1, 0, 10]
    return twins.train(len(counts), batches(counts).__next__)


@pytest.mark.parametrize("name", WHOLE)
def test_a_mask_of_the_inputs_keeps_the_step_whole(name):
    facts = trained(WHOLE[name]).report().to_dict()
    assert not facts["ran_eagerly"] and facts["audit"]["passed"] == 1


@pytest.mark.parametrize("name", IN_PIECES)
def test_any_other_gives_eagers_results_in_pieces(name):
    with pytest.warns(opweave.OpweaveWarning):
        trained(IN_PIECES[name], strict=False)


def test_counts_that_do_not_fit_raise_as_in_eager():
    model = Lambda(lambda own, x: own.layer(x), layer=nn.Linear(4, 3))
    twins = Twins(model, lambda model, x, y: (model(x)[y > 0] * x[y == 1][:, :3]).sum())
    x, ones = torch.randn(ROWS, 4, dtype=torch.float64), torch.ones(ROWS, dtype=torch.int64)
    twins.train(5, lambda: (x, ones))
    twins.train(1, lambda: (x, torch.tensor([1] + [2] * (ROWS - 1))))  # One row is broadcast.
    with pytest.raises(RuntimeError, match="must match the size"):
        twins.step(x, torch.tensor([1, 1] + [2] * (ROWS - 2)))
    twins.train(1, lambda: (x, ones))


def test_a_mask_that_does_not_fit_an_assignment_raises():
    def loss_fn(model, x, mask, rows):
        filled = torch.zeros_like(rows)
        filled[mask] = model(x)[mask]
        return filled.sum()

    def batch(length, rows):
        return torch.randn(length, 4).double(), torch.arange(length) % 3 > 0, torch.ones(rows, 3).double()

    twins = Twins(nn.Linear(4, 3).double(), loss_fn)
    for length in range(6, 12):
        twins(*batch(length, length))
    with pytest.raises(IndexError, match="shape of the mask"):
        twins.step(*batch(9, 12))


def test_changes_before_an_error_on_an_empty_selection_are_kept():
    def loss_fn(model, x, y):
        model.calls += 1
        return model(x)[y > 0].max()

    twins = Twins(nn.Linear(4, 3).double(), loss_fn)
    twins.both(lambda model, _: setattr(model, "calls", 0))
    twins.train(5, batches([3, 4, 5, 6, 7]).__next__)
    with pytest.raises(RuntimeError, match="reduction dim"):
        twins.step(*next(batches([0])))
    assert twins.models[1].calls == 6


@pytest.mark.parametrize("view_of", [lambda mask: mask[0], lambda mask: mask.view(torch.uint8)[:4]])
def test_a_write_through_another_input_reaches_the_mask(view_of):
    model = nn.Linear(4, 3).double()

    @opweave.compile
    def select(x, mask, written):
        written.fill_(1)
        with torch.no_grad():
            return model(x)[mask]

    for call in range(9):
        x, mask = torch.randn(ROWS, 4).double(), torch.arange(ROWS) > 5
        selected = select(x, mask, view_of(mask if call > 4 else mask.clone()))
        torch.testing.assert_close(selected, model(x)[mask])


@pytest.mark.parametrize("kind", ["GCN", "GAT"])
def test_a_graph_network_that_adds_self_loops_is_one_program(kind):
    from torch_geometric import nn as geometric

    def make_batch():
        weights = [torch.rand(40, dtype=torch.float64)] * (kind == "GCN")
        return torch.randn(9, 4, dtype=torch.float64), torch.randint(9, (2, 40)), *weights

    twins = Twins(getattr(geometric, kind)(4, 6, 4, 3).double(), lambda model, *graph: model(*graph).square().mean())
    assert twins.train(10, make_batch).scheduled_fraction == 1


def test_layers_with_masks_of_their_own_get_counts_of_their_own():
    class Layer(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) + torch.ones(x[mask].shape[0], dtype=x.dtype).sum()

    def forward(model, x, masks):
        for layer, mask in zip(model.layers, masks.unbind(), strict=True):
            x = layer(x, mask)
        return x.sin().sum()

    twins = Twins(Lambda(forward, layers=nn.ModuleList(Layer(4, 4) for _ in range(5))), lambda own, *batch: own(*batch))
    twins.train(2, lambda: (torch.randn(ROWS, 4, dtype=torch.float64), torch.ones(5, ROWS, dtype=torch.bool)))
    twins.train(8, lambda: (torch.randn(ROWS, 4, dtype=torch.float64), torch.rand(5, ROWS) < 0.6))
