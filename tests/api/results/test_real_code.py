"""Training code as it is really written, through TrainStep and through the compile backend."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import Lambda, Twins, classify, small_batch, small_network

from opweave.runtime.context import Settings

both_routes = pytest.mark.parametrize("route", ["step", "backend"])
may_fall_back = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")


def layers():
    return {"a": nn.Linear(6, 6), "b": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6), "head": nn.Linear(6, 3)}


def stochastic_depth(m, x):
    for layer in (m.a, m.b):
        x = x + layer(x) * x.new_empty(len(x), 1).bernoulli_(0.7).div_(0.7)
    return x


def write_through_slices(m, x):
    hidden = m.a(x)
    hidden[:, :2] = 0
    hidden[1:, 2:4] += m.b(x)[:-1, :2]
    hidden.t()[5].mul_(3)
    return hidden


def multiple_outputs(m, x):
    values, order = m.a(x).sort(1)
    deviation, mean = torch.std_mean(m.b(x), 1, keepdim=True)
    return values * deviation + mean + x.gather(1, order) + sum(m.a(x).unsafe_split(1, 1))


def attention(m, x):
    heads = m.a(x).view(1, 1, -1, 6)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)[0, 0]


def no_grad_inside(m, x):
    with torch.no_grad():
        target = m.b(x)
        m.a.weight.clamp_(-0.3, 0.3)
    return m.a(x) - target


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].sigmoid()


def checkpointed(**options):
    def forward(m, x):
        x = checkpoint(lambda h: F.dropout(m.norm(m.b(h)), 0.3).tanh(), m.a(x), **options)
        return F.dropout(x, 0.2)

    return forward


SCHEDULED = {
    "dropout branches": lambda m, x: F.dropout(m.a(x), 0.3) + F.dropout(m.b(x), 0.5) + F.alpha_dropout(x, 0.1, True),
    "stochastic depth": stochastic_depth,
    "attention dropout": attention,
    "noise": lambda m, x: F.rrelu(m.a(x), training=True)[torch.randperm(len(x))] + torch.rand(6),
    "slices": write_through_slices,
    "in-place activations": lambda m, x: F.silu(m.b(m.norm(m.a(x)).relu_()), inplace=True),
    "a weight used twice": lambda m, x: m.a(m.a(x).tanh()) @ m.a.weight,
    "one gradient for two parameters": lambda m, x: x * (m.a.bias + m.b.bias),
    "a broadcast gradient": lambda m, x: x + m.a.weight.sum(),
    "multiple outputs": multiple_outputs,
    "unused parameters": lambda m, x: m.a(x),
    "constants": lambda m, x: m.a(x).mul_(torch.tensor([1.0, 2, 3, 4, 5, 6])).add_(torch.tensor(2.0)) + torch.arange(6),
    "one_hot": lambda m, x: m.a(x) * F.one_hot(x.argmax(1), 6),
    "masks": lambda m, x: torch.where(x > 0, m.a(x), 0.5).masked_fill(x > 1, -2),
    "complex numbers": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)) * 2),
    "no_grad inside": no_grad_inside,
    "a custom function": lambda m, x: Reverse.apply(m.a(x)),
    "checkpoint": checkpointed(use_reentrant=False),
    "reentrant checkpoint": checkpointed(use_reentrant=True),
    "checkpoint that draws anew": checkpointed(use_reentrant=False, preserve_rng_state=False),
}


def with_head(function):
    return Lambda(lambda m, x: m.head(function(m, x)), generator=torch.Generator(), dice=random.Random(0), **layers())


def decaying(model):
    return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)


@both_routes
@pytest.mark.parametrize("kind", SCHEDULED)
def test_scheduled_with_eagers_results(kind, route):
    assert Twins(with_head(SCHEDULED[kind]), classify, decaying, route).train(12).scheduled_fraction == 1


def prints(m, x):
    hidden = m.a(x)
    print("", end="")
    return m.b(hidden.relu_())


def python_random(m, x):
    return m.a(x) if random.random() < 0.5 else m.b(m.a(x))


def own_generator(m, x):
    generator = torch.Generator().manual_seed(int(x[0, 0] * 100) % 50)
    return F.dropout(m.b(m.a(x) + torch.randn(x.shape, generator=generator)), 0.2)


def reseeds(m, x):
    hidden = F.dropout(m.a(x), 0.5)
    torch.manual_seed(3)
    return F.dropout(m.b(hidden), 0.5)


def forks_the_generator(m, x):
    with torch.random.fork_rng(devices=[]):
        noise = torch.randn_like(x)
    return F.dropout(m.a(x) + noise, 0.5)


def views_across_a_break(m, x):
    hidden = m.a(x)
    left = hidden[:, :3]
    print("", end="")
    left.mul_(2)
    return m.b(hidden)


def hooks_an_activation(m, x):
    hidden = m.a(x)
    hidden.register_hook(lambda gradient: gradient * 2)
    return m.b(hidden)


def penalises_the_gradient(m, x):
    x = x.clone().requires_grad_()
    hidden = F.dropout(m.norm(m.a(x)), 0.2).tanh()
    (gradient,) = torch.autograd.grad(hidden.square().sum(), x, create_graph=True)
    return hidden + gradient


def shuffles(m, x):
    order = list(range(6))
    random.shuffle(order)
    return m.a(x)[:, order]


BROKEN = {
    "print": prints,
    "item": lambda m, x: m.b(m.a(x) * m.a(x).abs().max().item()),
    "python random": python_random,
    "numpy random": lambda m, x: m.a(x) * np.random.rand() + torch.from_numpy(np.random.randn(6)),
    "numpy choice": lambda m, x: m.a(x)[:, np.random.choice(np.arange(6), 6)] * np.random.uniform(0.5, 1),
    "python choice": lambda m, x: m.a(x) * random.choice([1, 2, 3]) + random.randint(0, 9) * random.uniform(0, 1),
    "python sample": lambda m, x: m.a(x)[:, random.sample(range(6), 6)],
    "python shuffle": shuffles,
    "kept python generator": lambda m, x: m.a(x)[:, m.dice.sample(range(6), 6)] * m.dice.random(),
    "kept generator": lambda m, x: m.b(m.a(x) * torch.empty_like(x).bernoulli_(0.5, generator=m.generator)),
    "control flow": lambda m, x: m.b(x) if m.a(x).sum() > 0 else m.a(x),
    "boolean mask": lambda m, x: m.b(x) + m.a(x)[x > 0].mean(),
    "own generator": own_generator,
    "reseeding": reseeds,
    "fork_rng": forks_the_generator,
    "views across a break": views_across_a_break,
    "activation hook": hooks_an_activation,
    "gradient penalty": penalises_the_gradient,
    "cond": lambda m, x: torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), [m.a(x)]),
    "break inside a checkpoint": lambda m, x: checkpoint(
        lambda h: F.dropout(prints(m, h), 0.3), x, use_reentrant=False
    ),
}


@may_fall_back
@both_routes
@pytest.mark.parametrize("kind", BROKEN)
def test_what_cannot_be_captured_still_gives_eagers_results(kind, route):
    Twins(with_head(BROKEN[kind]), classify, decaying, route, strict=False).train(12)


@may_fall_back
def test_a_graph_break_costs_only_its_own_part_and_the_step_settles():
    def loss_fn(model, x, y):
        hidden = model[:2](x)
        print("", end="")
        return classify(model[2:], hidden, y)

    twins = Twins(small_network(), loss_fn, strict=False)
    assert twins.train(4).scheduled_fraction > 0.8
    assert twins.train(45).step.settled
    assert twins.report().to_dict()["speedup"] >= 1


@both_routes
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_dropout_between_recurrent_layers_and_a_carried_state(make, dtype, route):
    def loss_fn(model, x, state):
        output, state = model(x, state)
        return output.square().mean(), state

    tolerance = {"rtol": 1e-6, "atol": 1e-8} if dtype is torch.float64 else {"rtol": 1e-3, "atol": 1e-4}
    twins, state = Twins(make(3, 4, 2, dropout=0.4).to(dtype), loss_fn, route=route, tolerance=tolerance), None
    for _ in range(6):
        state = torch.utils._pytree.tree_map(torch.detach, twins(torch.randn(4, 2, 3, dtype=dtype), state)[1])
    twins.assert_alike()
    assert route == "backend" or twins.scheduled_fraction == 1


def scale_output(module, args, output):
    return output * 2


def replace_parameter(model, optimizer):
    model.a.weight = nn.Parameter(torch.randn(6, 6, dtype=torch.float64))
    optimizer.add_param_group({"params": [model.a.weight], "lr": 0.1})


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "freeze": lambda model, _: model.b.requires_grad_(False),
    "unfreeze": lambda model, _: model.norm.requires_grad_(True),
    "dropout rate": lambda model, _: setattr(model.drop, "p", 0.6),
    "forward hook": lambda model, _: model.a.register_forward_hook(scale_output),
    "forward pre-hook": lambda model, _: model.b.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward hook": lambda model, _: model.b.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
    "tensor hook": lambda model, _: model.a.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
    "accumulation hook": lambda model, _: model.a.bias.register_post_accumulate_grad_hook(
        lambda p: setattr(p, "grad", -p.grad)
    ),
    "tie": lambda model, _: setattr(model.b, "weight", model.a.weight),
    "share storage": lambda model, _: setattr(model.b.weight, "data", model.a.weight.data),
    "new data": lambda model, _: setattr(model.a.weight, "data", torch.randn(6, 6, dtype=torch.float64).t()),
    "replace parameter": replace_parameter,
    "replace module": lambda model, _: setattr(model, "drop", nn.Tanh()),
    "weight norm": lambda model, _: nn.utils.parametrizations.weight_norm(model.a),
    "load weights": lambda model, _: model.load_state_dict({k: v * 0 + 1 for k, v in model.state_dict().items()}),
    "forget optimizer state": lambda _, optimizer: optimizer.state.clear(),
    "change the rule": lambda _, optimizer: optimizer.param_groups[0].update(maximize=True, weight_decay=0),
    "reseed": lambda *_: torch.manual_seed(5),
}


@may_fall_back
@both_routes
@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_the_first_calls(change, route):
    model = Lambda(lambda m, x: m.head(m.drop(m.norm(m.b(m.a(x).tanh())))), drop=nn.Dropout(0.2), **layers())
    model.norm.requires_grad_(False)
    twins = Twins(model, classify, decaying, route, strict=False).train(4)
    twins.both(CHANGES[change])
    twins.train(5)
    assert twins.scheduled_fraction > 0.5 or change in ("backward hook",)


@both_routes
def test_a_global_hook_added_later(route):
    twins = Twins(small_network(), route=route).train(3)
    with nn.modules.module.register_module_forward_hook(scale_output):
        twins.train(3)
    twins.train(2)


@both_routes
def test_tied_embeddings(route):
    model = Lambda(
        lambda m, x: m.head(m.table(x).tanh()), table=nn.Embedding(3, 4, padding_idx=0), head=nn.Linear(4, 3)
    )
    model.head.weight = model.table.weight
    assert Twins(model, route=route).train(8, lambda: torch.randint(3, (2, 5))).scheduled_fraction == 1


@may_fall_back
@both_routes
@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("make", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients_stay_sparse(make, padding, route):
    model = Lambda(
        lambda m, x: m.head(m.table(x)), table=nn.Embedding(9, 4, padding, sparse=True), head=nn.Linear(4, 3)
    )

    def optimizers(model):
        return [make(model.table.parameters(), 0.1), torch.optim.Adam(model.head.parameters())]

    twins = Twins(model, classify, optimizers, route, strict=False).train(6, lambda: torch.randint(3, (2, 5)))
    assert model.table.weight.grad.is_sparse
    assert padding is not None or twins.scheduled_fraction > 0.8


@both_routes
def test_inputs_that_are_strided_overlapping_or_need_gradients(route):
    twins = Twins(small_network(), lambda model, x, other, y: classify(model, x * other, y), route=route)
    for start in range(8):
        data, y = torch.randn(20, 6, dtype=torch.float64).t().contiguous().t(), small_batch()[1]
        twins(data[start : start + 5], data[1:11:2], y)
    gradients = []
    for step in (twins.reference, twins.step):
        torch.manual_seed(1)
        leaf, upstream = (small_batch()[0].requires_grad_() for _ in range(2))
        for _ in range(3):
            step(leaf, upstream.sin(), y)
        gradients.append([leaf.grad, upstream.grad])
    torch.testing.assert_close(gradients[1], gradients[0])
    twins.assert_alike()
    assert twins.scheduled_fraction == 1


@may_fall_back
@both_routes
def test_a_written_input_that_overlaps_another(route):
    def loss_fn(model, written, read, y):
        written.mul_(2)
        return classify(model, read * 1, y)

    twins = Twins(small_network().eval(), loss_fn, route=route, strict=False)
    for start in (5, 5, 5, 2, 5):
        data, y = small_batch(10)[0], small_batch()[1]
        copies = data.clone(), data.clone()
        for step, rows in zip((twins.reference, twins.step), copies, strict=True):
            step(rows[:5], rows[start : start + 5], y)
        assert torch.equal(*copies)
    twins.assert_alike()


@both_routes
def test_bfloat16_autocast_with_a_float32_region(route):
    def forward(m, x):
        hidden = m.a(m.a(x).relu())
        with torch.autocast("cpu", enabled=False):
            hidden = m.b(hidden.float())
        return m.head(F.dropout(hidden, 0.2))

    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits, y), logits

    sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
    twins = Twins(Lambda(forward, **layers()).float(), loss_fn, sgd, route, tolerance={"rtol": 1e-2, "atol": 1e-3})
    for enabled in (True, True, True, False, False, False, True):
        with torch.autocast("cpu", enabled=enabled):
            logits = twins(torch.randn(5, 6), torch.randint(3, (5,)))[1]
        assert logits.dtype == (torch.bfloat16 if enabled else torch.float32)
    twins.assert_alike()
    assert twins.scheduled_fraction == 1


@both_routes
def test_nans_pass_through(route):
    twins = Twins(small_network(), route=route, clip_grad_norm=1.0).train(3)
    x, y = small_batch()
    x[0, 0] = float("nan")
    assert twins(x, y).isnan()
    twins.train(2)


@both_routes
def test_what_the_user_holds_is_never_overwritten(route):
    def loss_fn(model, x):
        logits = model(x)
        return {"loss": logits.square().mean(), "logits": logits}

    twins, held = Twins(nn.Linear(128, 128).double(), loss_fn, route=route), []
    for _ in range(20):
        result = twins(torch.randn(128, 128, dtype=torch.float64))
        held += [(tensor, tensor.clone()) for tensor in (*result.values(), twins.models[1].weight.grad)]
    assert all(torch.equal(*pair) for pair in held)
    assert route == "backend" or not any(tensor.requires_grad for tensor, _ in held)


def test_checkpointing_keeps_its_memory_saving():
    def peak_bytes(wrap):
        blocks = nn.ModuleList(nn.Sequential(*(nn.Tanh() for _ in range(6)), nn.Linear(16, 16)) for _ in range(8))

        def forward(m, x):
            for block in m.blocks:
                x = wrap(block, x)
            return x.mean()

        twins = Twins(Lambda(forward, blocks=blocks), lambda model, x: model(x))
        return twins.train(42, lambda: [torch.randn(1024, 16, dtype=torch.float64)]).report().to_dict()["peak_bytes"]

    assert peak_bytes(lambda block, x: checkpoint(block, x, use_reentrant=False)) < 0.5 * peak_bytes(
        lambda block, x: block(x)
    )


@both_routes
def test_a_float_that_keeps_changing(route, monkeypatch):
    monkeypatch.setattr("opweave.api.backend.Settings", partial(Settings, strict=True))  # Or eager might win the race.
    twins = Twins(small_network(), lambda model, x, y, weight: weight * classify(model, x, y), route=route)
    for weight in [0.5 + step / 64 for step in range(30)] + [0.25] * 10:
        twins(*small_batch(), weight)
    twins.assert_alike()
    assert twins.scheduled_fraction == 1


@both_routes
def test_the_model_can_be_copied_and_saved(route, tmp_path):
    twins = Twins(small_network(), route=route).train(3)
    torch.save(twins.models[1], tmp_path / "model.pt")
    x = small_batch()[0]
    for other in (copy.deepcopy(twins.models[1]), torch.load(tmp_path / "model.pt", weights_only=False)):
        torch.testing.assert_close(other.eval()(x), copy.deepcopy(twins.models[0]).eval()(x))


def test_autocast_around_the_whole_loop_sees_each_update():
    def losses(steps_per_context):
        torch.manual_seed(0)
        twins, batch = Twins(small_network().float().eval()), (torch.randn(5, 6), torch.randint(3, (5,)))
        found = []
        for _ in range(40 // steps_per_context):
            with torch.autocast("cpu"):
                found += [twins.step(*batch) for _ in range(steps_per_context)]
        return torch.stack(found)

    torch.testing.assert_close(losses(40), losses(1), rtol=0.05, atol=0.01)
