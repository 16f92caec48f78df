"""Code to which Dynamo would give another meaning than eager's."""

import collections
import copy
import functools
import math
import random
import warnings

import numpy as np
import pytest
import torch
from programs import run
from stories import assert_same_story, asserts, both_routes, may_fall_back, plain_loss
from torch import distributions, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import opweave


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """Other tests use other backends, which turn it off."""
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


def poisoned(x):
    return x.index_fill(0, torch.tensor([1]), math.nan)


CHECKS = {
    "a parameter": lambda m, x: distributions.Normal(m.a(x), 1.0).rsample().square().mean(),
    "a sample": lambda m, x: -distributions.Normal(m.a.bias, m.b.bias.exp()).log_prob(x).mean(),
    "logits": lambda m, x: distributions.Categorical(logits=m.a(x)).entropy().mean(),
    "a support with tensors": lambda m, x: distributions.Uniform(m.a.bias - 9, m.b.bias + 9).log_prob(x).mean(),
    "a nested distribution": lambda m, x: (
        distributions.Independent(distributions.Normal(m.a(x), 1.0), 1).log_prob(x).mean()
    ),
}


@both_routes
@pytest.mark.parametrize("loss_fn", [*CHECKS.values(), asserts], ids=[*CHECKS, "assert"])
def test_a_check_stays_in_the_program_and_raises_before_any_update(loss_fn, route):
    def tell(story):
        story.start(loss_fn, strict=True)
        for _ in range(4):  # While it is recorded, checked and run.
            state = torch.get_rng_state()
            story.train(1, poisoned)
            torch.set_rng_state(state)
            story.train(1)
        assert sum(isinstance(item, str) for item in story.log) == 4

    facts = assert_same_story(tell, route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


def test_a_failed_check_says_what_eager_says():
    model = nn.Linear(1, 1)
    step = opweave.TrainStep(
        model, torch.optim.SGD(model.parameters()), lambda m, x: distributions.Normal(m(x), 1.0).rsample().sum()
    )
    for _ in range(3):
        step(torch.ones(1))
    message = (
        r"(?s)Expected parameter loc \(Tensor of shape \(1,\)\) of distribution Normal.*Real\(\).*\[nan\].*No parameter"
    )
    with pytest.raises(ValueError, match=message):
        step(torch.tensor([math.nan]))


@both_routes
def test_validation_can_be_turned_off_and_on(route):
    def tell(story):
        story.start(lambda m, x: plain_loss(m, x) + distributions.Normal(x[0], x[1].abs() * -1).mean.sum())
        for validates in (False, True, False):
            distributions.Distribution.set_default_validate_args(validates)
            story.train(3)

    assert_same_story(tell, route)


@pytest.mark.parametrize(
    "start", ["Twins(small_network())", "Twins(small_network(), route='backend')"], ids=["step", "backend"]
)
def test_the_rest_of_the_process_is_as_it_would_be_without_opweave(start):
    program = f"""
        import torch._dynamo
        before, draws = torch._dynamo.config.get_config_copy(), random.getstate()
        {start}.train(3)
        assert random.getstate() == draws
        print(torch.distributions.Distribution._validate_args, torch._dynamo.config.get_config_copy() == before)
        normal = torch.compile(lambda x: torch.distributions.Normal(x, 1.0).mean * 2, backend="eager", fullgraph=True)
        print(normal(torch.ones(())).item(), torch.distributions.Distribution._validate_args)
    """
    assert run(program)[0].split() == ["True", "True", "2.0", "False"]


def with_cache(make, use=lambda cached, model, x: (model.a(x) * cached()).square().mean(), between=lambda *_: None):
    def tell(story):
        story.factor = 1.0
        cached = functools.lru_cache(lambda: make(story))
        story.start(lambda model, x: use(cached, model, x))
        for call in range(6):
            story.train(1)
            story.factor += 1
            between(cached, call)

    return tell


def cached_method(story):
    class Noisy(nn.Module):
        @functools.cache  # noqa: B019
        def noise(self, size):
            return torch.randn(size)

        @functools.cached_property
        def offset(self):
            return torch.randn(4)

    noisy = Noisy()
    story.start(lambda m, x: (m.a(x) * noisy.noise(4) + noisy.offset).square().mean()).train(5)


def told(loss_fn):
    return lambda story: story.start(loss_fn).train(5)


def adds_jitter(model, x):
    matrix = model.a.weight @ model.a.weight.T + torch.eye(4) * x[0, 0]
    try:
        root = torch.linalg.cholesky(matrix)
    except torch.linalg.LinAlgError:
        root = torch.linalg.cholesky(matrix + torch.eye(4) * 9)
    return root.square().mean()


def catches_a_bad_scale(model, x):
    try:
        with torch.enable_grad():
            return distributions.Normal(model.a(x), x[0, 0]).rsample().mean()
    except ValueError:
        return plain_loss(model, x)


def caches_a_parametrization(story):
    parametrize.register_parametrization(story.model.a, "weight", nn.Dropout(0.5))

    def loss_fn(model, x):
        with parametrize.cached():
            return model.a(model.a(x)).square().mean()

    story.start(loss_fn).train(4)


def warns(story):
    def loss_fn(model, x):
        warnings.warn("mind the gap", stacklevel=1)
        return plain_loss(model, x)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        story.start(loss_fn).train(4)
    story.log += [str(item.message) for item in caught if "gap" in str(item.message)]


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def adds_in_place(model, x):
    hidden = model.a(x).addcmul_(x, x, value=0.5).addcdiv_(x, x.exp(), value=2)
    return torch.addcdiv(hidden, x, x.exp(), value=3).square().mean()


def copies(model, x):
    weights = copy.deepcopy(model.a.bias.detach())
    return (model.a(x) * weights.add_(1) * copy.copy([2.0])[0]).square().mean()


def with_state(make, use, between=lambda state: None):
    def tell(story):
        state = make()
        story.start(lambda model, x: plain_loss(model, x) * use(state))
        for _ in range(6):
            story.train(1)
            between(state)

    return tell


def counts_in_place(array):
    array += 1
    return float(array[0])


def sums_a_window(window):
    window.append(len(window) + 1)
    return sum(window)


def three_ones():
    return np.ones(3)


ARRAY_USES = {
    "an element": lambda array: float(array[0]),
    "its sum": lambda array: array.sum().item(),
    "a list": lambda array: array.tolist()[1],
    "iteration": lambda array: sum(float(item) for item in array),
    "a comparison": lambda array: 2 if (array > 1.5).any() else 1,
    "a tensor": lambda array: torch.tensor(array).mean() + torch.as_tensor(array)[0] + torch.from_numpy(array)[1],
    "its size": lambda array: len(array) + array.shape[0] + isinstance(array, np.ndarray),
}

STORIES = {
    **{
        f"an array: {name}": with_state(three_ones, use, lambda array: array.__iadd__(0.25))
        for name, use in ARRAY_USES.items()
    },
    "an array that is written": with_state(three_ones, counts_in_place),
    "a deque with a maxlen": with_state(lambda: collections.deque(maxlen=3), sums_a_window),
    "a cached draw": with_cache(lambda _: torch.randn(1)),
    "a cached Python draw": with_cache(lambda _: random.random()),
    "a cached number that has gone stale": with_cache(lambda story: story.factor),
    "a cache that is cleared": with_cache(
        lambda story: story.factor, between=lambda f, call: call % 2 and f.cache_clear()
    ),
    "a cached side effect": with_cache(lambda story: story.log.append("called") or 2),
    "a cached tensor that is written": with_cache(
        lambda _: torch.ones(4), lambda f, m, x: (m.a(x) + f().add_(1)).mean()
    ),
    "a cached list": with_cache(lambda _: [], lambda f, m, x: f().append(1) or m.a(x).mean() * len(f())),
    "cached methods": cached_method,
    "a cached parametrization": caches_a_parametrization,
    "a reentrant checkpoint of the input": told(lambda m, x: m.b(reentrant(m.a, x)).square().mean()),
    "a reentrant checkpoint of a list": told(lambda m, x: m.b(reentrant(lambda h: h[0].sin(), [m.a(x)])).mean()),
    "a reentrant checkpoint with a dict": told(lambda m, x: m.b(reentrant(lambda h: {0: h.sin()}, m.a(x))[0]).mean()),
    "np.fix": told(lambda m, x: plain_loss(m, torch.from_numpy(np.fix(x.numpy() * 3)))),
    "NumPy's types": told(lambda m, x: plain_loss(m, x * torch.from_numpy(np.arange(4, dtype=np.uint8) - 1) / 99)),
    "unsqueeze_ of an input": told(lambda m, x: plain_loss(m, x.contiguous().unsqueeze_(1))),
    "t_ of an input": told(lambda m, x: plain_loss(m, x.double().t_().t())),
    "unsqueeze_ of an activation": told(lambda m, x: m.b(m.a(x).unsqueeze_(1)).square().mean()),
    "resize_ of an input": told(lambda m, x: plain_loss(m, x.resize_(2, 4))),
    "a caught error of an operator": told(adds_jitter),
    "a caught error of a distribution": told(catches_a_bad_scale),
    "a warning": warns,
    "addcmul_": told(adds_in_place),
    "copies": told(copies),
}


@may_fall_back
@both_routes
@pytest.mark.parametrize("name", STORIES)
def test_it_means_what_it_does_in_eager(name, route):
    assert_same_story(STORIES[name], route)


BATCH_NOTES = {"ids": np.arange(3)}


@functools.cache
def head_width(width, heads):
    return width // heads


@both_routes
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, x: plain_loss(m, x) / head_width(4, 2),
        lambda m, x: plain_loss(m, x) / np.sqrt(x.shape[1]) * np.log(2 * np.pi) / np.prod(x.shape),
        lambda m, x: m.b(reentrant(m.a, x)).square().mean(),
        lambda m, x: plain_loss(m, x) * len(BATCH_NOTES) * (BATCH_NOTES["ids"] is not None),
    ],
    ids=["a pure cached function", "NumPy on numbers", "a reentrant checkpoint without gradients", "an unused array"],
)
def test_harmless_cases_stay_whole(loss_fn, route):
    facts = assert_same_story(told(loss_fn), route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


def test_forward_mode_tangents_pass_through_a_compiled_function():
    compiled = torch.compile(torch.sin, backend="opweave")
    for _ in range(4):
        with forward_ad.dual_level():
            x = torch.randn(3)
            torch.testing.assert_close(
                forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * x.cos()
            )


def test_where_the_user_forbids_a_graph_break_there_is_a_warning():
    compiled = torch.compile(lambda x: torch.from_numpy(np.abs(x.numpy())) + 1, backend="opweave", fullgraph=True)
    with pytest.warns(opweave.OpweaveWarning, match=r"may differ.*calls NumPy, at test_dynamo_departures.py"):
        assert compiled(torch.tensor([-2.0])) == 3


@both_routes
def test_a_graph_break_prints_nothing_but_our_warning(route):
    program = f"""
        import os
        def loss_fn(model, x, y):
            pooled = x.new_zeros(int(y.max()) + 1 + 0 * os.getppid(), 3).index_add(0, y, model(x))
            return pooled.square().mean() * y.max().item()
        Twins(small_network(), loss_fn, route={route!r}, strict=False).train(4)
    """
    lines = [line for line in run(program)[1].splitlines() if not line.startswith(" ")]
    assert len(lines) == (route == "step") and all("OpweaveWarning" in line for line in lines), lines
