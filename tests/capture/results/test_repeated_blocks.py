"""A trace copies a model's later blocks. Each must still do what its own code would."""

import weakref

import pytest
import torch
from three_ways import all_routes, assert_same_run, stepper
from torch import nn

import opweave

LAYERS = 6


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.Tanh()
        self.index, self.window, self.scales_by_index = index, 4, False

    def forward(self, x, mask):
        result = self.activation(self.linear(x)) * mask
        if self.window < 4:
            result = result * (torch.arange(4) < self.window)
        return x + (result / (self.index + 1) if self.scales_by_index else result)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(map(Block, range(LAYERS)))
        self.unmasked = None

    def forward(self, x):
        mask, x = x > 0, self.first(x)
        for number, block in enumerate(self.blocks):
            x = block(x, 1 if number == self.unmasked else mask)
        return x


def squared(model, x):
    return model(x).square().mean()


def training(change, at_call, rows=(5,)):
    def program(route):
        model = Stack().double()
        options = {} if route in ("eager", "backend") else {"strict": True}
        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.05), squared, **options)
        for call in range(9):
            if call == at_call:
                change(model)
            yield step(torch.randn(rows[call % len(rows)], 4).double()), model
        return step

    return program


def scale_by_index(model):
    for block in model.blocks:
        block.scales_by_index = True


CHANGES = {
    "mask": lambda model: setattr(model, "unmasked", 4),
    "window": lambda model: setattr(model.blocks[4], "window", 2),
    "index": scale_by_index,
    "hook": lambda model: model.blocks[4].linear.register_forward_hook(lambda _, __, result: 2 * result),
    "activation": lambda model: setattr(model.blocks[5], "activation", nn.Sigmoid()),
    "method": lambda model: setattr(model.blocks[5].activation, "forward", torch.sin),
    "tied": lambda model: setattr(model.blocks[4].linear, "weight", model.blocks[0].linear.weight),
    "frozen": lambda model: model.blocks[3].requires_grad_(False),
}


@all_routes
@pytest.mark.parametrize("rows", [(5,), (5, 3, 7)], ids=["fixed", "changing"])
def test_blocks_that_are_alike_are_copied(route, rows):
    facts = assert_same_run(training(None, None, rows), route, tolerance=1e-10)
    assert facts["captures"]["copied_blocks"] >= LAYERS - 2 and not facts["audit"]["mismatches"]


@pytest.mark.parametrize(("route", "at_call"), [("step", 0), ("compile", 5), ("backend", 5)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_only_looks_alike_does_what_it_should(route, at_call, change):
    facts = assert_same_run(training(CHANGES[change], at_call), route, tolerance=1e-10)
    assert not facts["audit"]["mismatches"] and not facts["ran_eagerly"]


def test_a_weight_that_all_blocks_read_is_not_taken_for_each_ones_own():
    class Borrower(nn.Linear):
        def forward(self, x):
            return (super().forward(x) @ lender[0].weight).tanh()

    def program(route):
        model = nn.Sequential(*(Borrower(4, 4) for _ in range(LAYERS))).double()
        model[2].weight = model[1].weight
        lender[:] = [model[1]]
        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.05), squared)
        for _ in range(6):
            yield step(torch.randn(5, 4).double()), model
        return step

    lender = []
    assert not assert_same_run(program, "step", tolerance=1e-10)["audit"]["mismatches"]


def test_a_copy_names_its_own_layer(monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path))
    assert_same_run(training(None, None), "step")
    (captured,) = tmp_path.rglob("0-captured.txt")
    assert all(f"blocks.{number}.linear" in captured.read_text() for number in range(LAYERS))


def scaled_by(factor):
    return lambda x: x * factor


class Gated(nn.Module):
    """Its gate starts at zero, so that no first call shows what its branch does."""

    def __init__(self, branch):
        super().__init__()
        self.gate, self.branch, self.scale = nn.Parameter(torch.zeros(4)), branch, SHARED_CLOSURE
        self.method = torch.Tensor.sin

    def forward(self, x):
        return x + self.gate * self.branch(self, x)


SHARED_CLOSURE, chosen = scaled_by(1.5), {}
BY_IDENTITY = {
    "is": (lambda block, x: x * (2 if block is chosen["one"] else 1), None),
    "in a list": (lambda block, x: x * (2 if block in chosen["list"] else 1), None),
    "in a table": (lambda block, x: x * chosen["table"].get(block, 1), None),
    "its weight in a table": (lambda block, x: x * chosen["table"].get(block.gate, 1), None),
    "through the model": (lambda block, x: x * (2 if block is chosen["model"][-1] else 1), None),
    "an attribute of its weight": (lambda block, x: x * getattr(block.gate, "factor", 1), ("gate", "factor", 3)),
    "a shared closure": (lambda block, x: block.scale(x), ("", "scale", scaled_by(2.0))),
    "a tensor's method": (lambda block, x: block.method(x), ("", "method", torch.Tensor.cos)),
}


@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize("case", BY_IDENTITY)
def test_a_block_that_no_guard_of_dynamos_tells_apart(case, route):
    branch, late_change = BY_IDENTITY[case]

    def program(way):
        model = nn.Sequential(nn.Linear(4, 4), *(Gated(branch) for _ in range(LAYERS))).double()
        last = model[-1]
        chosen.update(one=last, list=[last], table={last: 2, last.gate: 3}, model=model)
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.05), squared)
        for call in range(8):
            if late_change and call == 5:
                owner, name, value = late_change
                setattr(getattr(last, owner, last), name, value)
            yield step(torch.randn(5, 4).double()), model
        return step

    assert not assert_same_run(program, route, tolerance=1e-10)["audit"]["mismatches"]


@pytest.mark.parametrize("result", ["its own list", "a tensor with an attribute"])
def test_a_result_keeps_its_identity_and_attributes(result):
    class Passing(nn.Linear):
        def forward(self, x, skips):
            y = super().forward(x).tanh()
            if result == "its own list":
                return y, skips
            y.factor = 2.0
            return y, [y]

    def loss_fn(model, x):
        skips = [x.sin()]
        for block in model:
            x, returned = block(x, skips)
            x = x * getattr(x, "factor", 1.0)
        returned.append(x)
        return sum(skips).mean() + x.mean()

    def program(way):
        model = nn.ModuleList(Passing(4, 4) for _ in range(LAYERS)).double()
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.05), loss_fn)
        for _ in range(4):
            yield step(torch.randn(5, 4).double()), model
        return step

    assert not assert_same_run(program, "step", tolerance=1e-10)["audit"]["mismatches"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases compare identities in many places")
@pytest.mark.parametrize(
    "factor_of",
    [
        lambda block: 1 + (block is chosen["one"]),
        lambda block: 1 + (block == chosen["one"]),
        lambda block: 1 + (block in chosen["list"]),
        lambda block: 1 + chosen["list"].count(block),
        lambda block: chosen["table"].get(block, 1),
        lambda block: chosen["table"].get(block.gate, 1),
        lambda block: 1 + (block in chosen["set"]),
        lambda block: chosen["weak"].get(block, 1),
        lambda block: len({block, chosen["one"]}),
    ],
)
def test_a_graph_for_one_block_does_not_serve_another_that_the_code_tells_apart(factor_of):
    first, last, x = Gated(None), Gated(None), torch.ones(4)
    chosen.update(one=last, list=[last], table={last: 2, last.gate: 3}, set={last})
    chosen["weak"] = weakref.WeakKeyDictionary({last: 2})
    compiled = opweave.compile(lambda block: (block.gate + x) * factor_of(block))
    for block in [first] * 5 + [last] * 3 + [first]:
        assert compiled(block)[0] == factor_of(block)
