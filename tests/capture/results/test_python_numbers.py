"""Numbers that change from call to call have Python's values, types and errors, and cost no new trace."""

import bisect
import math
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opweave

pytestmark = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")
FRONT_ENDS = {"compile": opweave.compile, "backend": lambda function: torch.compile(function, backend="opweave")}
both_front_ends = pytest.mark.parametrize("front_end", FRONT_ENDS)
FLOATS = (0.25, 0.5, 1.5, 2.0, -2.5, 0.0, -0.0, 900.0, math.inf, math.nan, 1e300, 3.0)
INTEGERS = (2, 3, 15, 25, 0, -7, 1, 2**70, 4)


def plain(value):
    """In a form that `==` compares exactly, types included."""
    if isinstance(value, torch.Tensor):
        return value.dtype, repr(value.tolist())
    if isinstance(value, tuple | list):
        return type(value), [plain(item) for item in value]
    return type(value), repr(value)


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return plain(function(*args))
    except (ArithmeticError, AssertionError, ValueError, TypeError, IndexError, RuntimeError) as error:
        return type(error), str(error).partition("\n")[0]


def assert_as_python(work, values, front_end):
    """The function also runs an operator, so that there is a graph."""
    compiled = FRONT_ENDS[front_end](lambda x, value: (x + 1, work(value)))
    for value in values:
        assert outcome(compiled, torch.ones(1), value) == outcome(lambda: (torch.full((1,), 2.0), work(value))), value  # noqa: B023


def caught(function, value):
    try:
        return function(value)
    except (OverflowError, ZeroDivisionError, ValueError, TypeError) as error:
        return type(error).__name__


ON_FLOATS = {
    "identities that NaN breaks": lambda v: (v != v, v - v, v * 0, v == math.inf, min(v, 1.0), min(1.0, v)),
    "types": lambda v: (max(1, v), v // 1, v % 1 == 0, divmod(v, 2), isinstance(v, float), type(v) is int),
    "rounding": lambda v: (round(v, 1), caught(round, v), caught(math.floor, v)),
    "errors in a handler": lambda v: (caught(math.exp, v), caught(lambda own: 1 / own, v)),
    "an error": lambda v: math.sqrt(v),
    "a branch": lambda v: "low" if v < 1 else v or "nothing",
    "a complex power": lambda v: v**0.5,
    "text": lambda v: (f"{v:8.3f}|{v!r}", "%.1f" % v, str(v), v.is_integer()),  # noqa: UP031
    "containers": lambda v: (v in (0.5, 2), [v, 1] == [2, 1], sorted([v, 1.0]), sum([v, 1e16, -1e16])),
    "a fill that overflows": lambda v: torch.ones(2).masked_fill(torch.tensor([True, False]), v),
    "a narrow operand": lambda v: torch.zeros(1).add_(torch.full((1,), 0.7, dtype=torch.float16), alpha=v * 1e-8),
    "a tensor in max": lambda v: max(torch.ones(()), v),
}
ON_INTEGERS = {
    "powers": lambda n: ((-1) ** n, n**-1 if n else None, torch.ones(1) * (-1) ** n),
    "a constant base": lambda n: (-2.0) ** torch.full((1,), n % 5),
    "division": lambda n: (round(n, -1), -n // 4, n % -3, caught(lambda own: own // own, n)),
    "bits": lambda n: (~n, n >> 1, n & 6, n.bit_length(), (n > 2) + (n > 3), (n > 2) is True),
    "sizes": lambda n: torch.arange(30)[: n % 9].sum() + len(range(n % 3)),
    "an index": lambda n: (torch.arange(5)[n % 7], (1, 2, 3)[n % 3], torch.arange(2)[n > 3]),
    "a key": lambda n: {"task0": 1, "task1": 2}[f"task{n % 2}"],
    "membership": lambda n: (n in range(2, 4), n not in {3, 15}, bisect.bisect_right([3, 20], n)),
    "texts": lambda n: caught(lambda own: ("%d of %d" % (own, 9), len(str(own)), hasattr(math, f"log{own}")), n),  # noqa: UP031
    "an operand": lambda n: torch.ones(1, dtype=torch.int64) * n,
}
ON_NUMPY_SCALARS = {
    "its type": lambda v: (v, v * 2, isinstance(v, float), type(v).__name__, v.item(), float(v)),
    "no errors": lambda v: (1 / (v - v), np.sqrt(-v), np.sqrt(64), np.float32(0.1) * 3),
    "with tensors": lambda v: (torch.ones(3).mean() * v, v * torch.ones(()), v < torch.ones(1), v / torch.ones(1)),
    "as a count": lambda v: ([0] * np.int64(v > 0.5), torch.arange(2) * (v > 0.5)),
    "as a method's size": lambda v: torch.ones(4).split(np.int64(v > 0) + 1)[0],
    "as a function's size": lambda v: torch.split(torch.ones(4), np.int64(v > 0) + 1)[0],
    "as a tensor": lambda v: (torch.tensor(v), torch.full((1,), v), torch.tensor([v, v])),
}


@both_front_ends
@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_float_argument(name, front_end):
    assert_as_python(ON_FLOATS[name], FLOATS, front_end)


@both_front_ends
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_an_integer_argument(name, front_end):
    assert_as_python(ON_INTEGERS[name], INTEGERS, front_end)


@both_front_ends
@pytest.mark.parametrize("name", ON_NUMPY_SCALARS)
def test_a_numpy_argument(name, front_end):
    values = [*np.linspace(0.25, 1, 4), np.float32(0.3), np.float32(0.7), np.int64(3), np.uint8(200)]
    assert_as_python(ON_NUMPY_SCALARS[name], values, front_end)


@both_front_ends
def test_equal_numbers_of_other_types(front_end):
    values = [1, 1, 1.0, True, 0.0, 0.0, -0.0, Fraction(1), 1 + 0j]
    assert_as_python(lambda v: (v * 2, math.copysign(1, v.real)), values, front_end)


@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_value_from_item(name):
    tensors = [torch.tensor(value, dtype=torch.float64) for value in FLOATS]
    assert_as_python(lambda tensor: ON_FLOATS[name](tensor.item()), tensors, "compile")


@both_front_ends
@pytest.mark.parametrize("name", ["powers", "division", "bits", "sizes", "a key"])
def test_a_size(name, front_end):
    assert_as_python(lambda x: ON_INTEGERS[name](len(x) - 5), [torch.ones(n) for n in (7, 8, 20, 5, 30, 2)], front_end)


def skips_nan(loss):
    value = loss.item()
    if value != value:
        raise FloatingPointError


def asserts_a_bound(loss):
    exec_assert(float(loss.detach()) < 1000)


scope = {}
exec("def check(condition):\n assert condition, 'diverged'", scope)  # pytest would rewrite it.
exec_assert = scope["check"]


@pytest.mark.parametrize("route", ["compile", "step", "backend"])
@pytest.mark.parametrize(
    "check", [skips_nan, asserts_a_bound, lambda loss: int(loss.item()), lambda t: round(t.tolist())]
)
def test_a_check_on_the_loss_comes_before_the_update(check, route):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def loss_fn(model, x):
        loss = model(x).sum()
        check(loss)
        return loss

    forward = FRONT_ENDS["backend"](loss_fn) if route == "backend" else loss_fn

    def train(x):
        loss = forward(model, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    step = {"compile": opweave.compile(train), "step": opweave.TrainStep(model, optimizer, loss_fn)}.get(route, train)
    for _ in range(4):
        step(torch.ones(1)), step(torch.ones(1))
        with pytest.raises((FloatingPointError, AssertionError, ValueError)):
            step(torch.tensor([math.nan]))
    assert model.weight.item() == -8


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Linear(4, 2).double()
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.steps, self.total, self.best, self.log = 0, 0.0, 99, []

    def train(self, x, weight):
        self.steps += 1
        group = self.optimizer.param_groups[0]
        group["lr"] = 0.01 * min(1.0, self.steps / 1000) * (1 + math.cos(math.pi * self.steps / 50))
        group["betas"] = (0.9 - 0.1 / self.steps, 0.999)
        kept = F.pad(x[: int(len(x) * 0.75)], (0, 0, 0, -len(x) % 4 + 4))
        loss = weight * self.net(kept).square().sum() / math.sqrt(len(x)) * np.exp(-self.steps / 99)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        value = loss.item()
        self.total += value * len(x) / self.steps
        self.best = min(self.best + 0.0, value)
        self.log += [f"{self.steps}: {value:.4f}", round(float(loss.detach()), 3), max(0, value) > 1]
        norm = sum(weight.grad.float().norm().item() ** 2 for weight in self.net.parameters()) ** 0.5
        self.log.append("%d: %.3f" % (self.steps, norm))  # noqa: UP031
        return value


def test_schedules_sizes_and_logging_stay_in_one_graph():
    reference, trainer = Trainer(), Trainer()
    step = opweave.compile(trainer.train, strict=True)

    def train(calls):
        for call in calls:
            batch = torch.randn(8 + call % 11, 4, dtype=torch.float64), np.float64(1 + call / 7)
            assert step(*batch) == pytest.approx(reference.train(*batch))

    train(range(8))
    with torch.compiler.set_stance("fail_on_recompile"):
        train(range(8, 30))
    facts = step.report().to_dict()
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]
    assert trainer.log == reference.log
    assert (trainer.steps, trainer.total, trainer.best) == pytest.approx((30, reference.total, reference.best))
    torch.testing.assert_close(trainer.net.state_dict(), reference.net.state_dict())


def test_a_perplexity_after_the_update_needs_no_warning():
    trainer = Trainer()
    step = opweave.compile(lambda x: math.exp(trainer.train(x, 1.0)), strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", opweave.OpweaveWarning)
        for _ in range(8):
            assert step(torch.zeros(8, 4, dtype=torch.float64)) > 1
    assert step.report().to_dict()["scheduled_fraction"] > 0.9


def test_a_list_of_tensors_takes_a_changing_number_by_keyword():
    averages = [torch.ones(1, dtype=torch.float64)]
    step = opweave.compile(lambda decay: torch._foreach_mul_(averages, scalar=decay) and None, strict=True)
    for call in range(20):
        step(1 - 1 / (call + 2))
    assert averages[0].item() == pytest.approx(1 / 21)
    assert step.report().to_dict()["hit_rate"] > 0.7
