"""A call bumps the version counters that eager bumps, and no others: an earlier loss's backward pass depends on it."""

import contextlib
import copy

import pytest
import torch
from stories import may_fall_back
from torch import nn
from twins import PlainLoop

import opweave

ROUTES = ["step", "function", "backend"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
        self.average, self.total, self.each = (nn.Buffer(torch.ones(4)) for _ in range(3))

    def forward(self, x, rows):
        self.frozen.data.mul_(0.9)
        self.average.data.lerp_(x.mean(0), 0.1)
        self.total.detach()[:2].add_(1)
        torch._foreach_add_([self.each], 1)
        return self.layers(x[rows] * self.frozen).square().mean()


def loss_fn(model, *batch):
    return model(*batch)


def trainer(route, model, optimizer):
    if route == "step":
        return opweave.TrainStep(model, optimizer, loss_fn, strict=True)
    if route != "function":
        return PlainLoop(model, optimizer, torch.compile(loss_fn, backend="opweave") if route == "backend" else loss_fn)

    def train(*batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    return opweave.compile(train, strict=True)


def bumped_in_each_call(route, is_fused, rows_by_call):
    model = Network()
    optimizer = torch.optim.Adam(model.layers.parameters(), fused=is_fused)
    step, bumped = trainer(route, model, optimizer), []
    for rows in rows_by_call:
        tensors = dict(model.state_dict(keep_vars=True)) | optimizer.state.get(model.layers[0].weight, {})
        before = {name: tensor._version for name, tensor in tensors.items()}
        with contextlib.suppress(IndexError):
            step(torch.randn(3, 4), torch.tensor(rows))
        bumped.append({name for name, tensor in tensors.items() if tensor._version != before[name]})
    return bumped


@pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("route", ROUTES)
def test_the_same_versions_are_bumped_also_by_a_call_that_fails(route, is_fused):
    rows_by_call = [[0, 1]] * 4 + [[0, 7], [0, 1]]
    assert bumped_in_each_call(route, is_fused, rows_by_call) == bumped_in_each_call("eager", is_fused, rows_by_call)


def test_an_earlier_loss_survives_a_write_through_data():
    weight = nn.Parameter(torch.ones(3))
    shrink = opweave.compile(lambda: weight.data.mul_(0.5).sum(), strict=True)
    for _ in range(4):
        loss = weight.square().sum()
        shrink()
        torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], 2 * weight.detach())


def test_a_write_to_one_of_two_parts_of_a_buffer_is_noticed():
    left, right = torch.ones(2, 3)
    add = opweave.compile(lambda first, second: second.add_(first).sum(), strict=True)
    for _ in range(3):
        loss = (right * torch.ones(3, requires_grad=True)).sum()
        add(left, right)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@may_fall_back
def test_a_rerun_neither_repeats_a_write_through_data_nor_reads_it_twice():
    class Shrinking(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            return super().forward(x).tanh().sum()

    plain, x = Shrinking(3, 2), torch.ones(3)
    model = copy.deepcopy(plain)
    compiled = torch.compile(model, backend="opweave")
    for creates_graph in (False, False, True):
        gradients = [torch.autograd.grad(m(x), m.weight, create_graph=creates_graph) for m in (compiled, plain)]
        torch.testing.assert_close(*gradients)
        torch.testing.assert_close(model.weight, plain.weight)
