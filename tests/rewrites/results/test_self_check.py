"""Faults are planted in kernels and rewrites. The self-check must catch them, and take no rounding for one."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from stories import both_routes
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins

from opweave.core.plan import Plan
from opweave.rewrites import channels_last, known_layouts, variants
from opweave.rewrites.loops import elementwise
from opweave.rewrites.selfcheck.comparison import Outcome, compare
from opweave.rewrites.selfcheck.digest import digest_of
from opweave.search.trial import Trial

FLOAT32 = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


@pytest.fixture(autouse=True)
def every_choice_runs(monkeypatch):
    """The rewritten program with each kernel in turn, so that whatever the check lets through shows in the results."""

    def search(request):
        graph = request.graphs[-1]
        plan = Plan(tuple(range(len(graph.ops))), (request.topology.whole,) * len(graph.ops), "serial")
        for turn in itertools.count():
            yield Trial(plan, len(request.graphs) - 1, tuple(turn % op.kernels for op in graph.ops))

    monkeypatch.setattr("opweave.search.tuner.search", search)
    monkeypatch.setattr("opweave.runtime.cpu.variants.MEMORY_FACTOR", 100)


@pytest.fixture
def plant():
    """Puts a function in the place of one of our kernels."""
    with torch.library._scoped_library("opweave", "IMPL") as library:
        yield lambda name, function: library.impl(name, function, "CPU")


def network():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Upsample(scale_factor=(1.2, 1.0))]
    return nn.Sequential(
        *layers, nn.Conv2d(8, 2, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(48, 9), nn.Tanh(), nn.Linear(9, 3)
    )


def images():
    return torch.randn(4, 3, 4, 6), torch.randint(3, (4,))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def train(route="step", model=None, batch=images, calls=6, **options):
    """Compares every call with eager's. Returns the report."""
    twins = Twins(model or network(), make_optimizer=sgd, route=route, tolerance=FLOAT32, **options)
    return twins.train(calls, batch).report()


def mismatches(report):
    return [entry["name"] for entry in report.to_dict()["self_check"]["mismatches"]]


@both_routes
def test_the_report_says_what_was_checked_and_the_largest_difference(route):
    report = train(route)
    facts = json.loads(json.dumps(report.to_dict()["self_check"], allow_nan=False))
    checked = {entry["name"] for entry in facts["close"]}
    assert checked >= {"channels_last", "fused batch norm", "generated loops", "convolution kernel", "matmul kernel"}
    assert ("update kernel" in checked) == (route == "step")
    assert 0 < max(entry["largest_difference"] for entry in facts["close"]) < 1e-5
    assert facts["where"] and not facts["mismatches"]
    assert "the largest difference is" in str(report)


def last_element_wrong(left, right):
    product = left @ right
    product[..., -1, -1] *= 1.5
    return product


FAULTY_PRODUCTS = {
    "a thousandth too large": lambda left, right: left @ right * 1.001,
    "one element": last_element_wrong,
    "a term left out": lambda left, right: left[..., :-1] @ right[..., :-1, :],
    "NaN": lambda left, right: left @ right * torch.nan,
    "a wrong shape": lambda left, right: left,
    "an error": lambda left, right: 1 / 0,
}


@both_routes
@pytest.mark.parametrize("fault", FAULTY_PRODUCTS)
def test_a_faulty_kernel_is_dropped_and_training_stays_right(fault, route, plant):
    plant("matmul", FAULTY_PRODUCTS[fault])
    report = train(route)
    assert mismatches(report) == ["matmul kernel"]
    assert "matmul kernel differed" in str(report)
    assert report.to_dict()["scheduled_fraction"] == 1 and len(report.to_dict()["rewrites"]) == 3


def test_a_kernel_that_leaves_the_generator_elsewhere(plant):
    from opweave.rewrites.kernels import _draws_alike

    def one_draw_too_many(mask, probability, generator):
        mask.bernoulli_(probability)
        torch.rand(1)
        return mask

    if not _draws_alike():
        pytest.skip("this build of PyTorch draws its masks through MKL")
    plant("bernoulli_", one_draw_too_many)
    assert mismatches(train()) == ["bernoulli_ kernel"]


def test_a_faulty_update_kernel_leaves_the_update_to_the_optimizer(plant):
    plant("update", lambda parameter, gradient, *_: parameter.sub_(gradient, alpha=0.01) is None or None)
    report = train()
    assert mismatches(report) == ["update kernel"]
    assert "failed the self-check" in " ".join(report.to_dict()["ran_eagerly"])


def wrong_formula(patch):
    patch.setitem(elementwise.OF_FLOATS, "tanh_backward", lambda gradient, y: gradient * (1 - y))


def wrong_pixels(patch):
    """PyTorch's own kernel, for arguments at which the layouts disagree."""
    patch.setitem(known_layouts.LAYERS, "upsample_nearest2d", lambda _: True)


def wrong_layout(patch):
    patch.setattr(channels_last._Relayout, "_read", lambda self, ref, reader, any_strides: ref)


def editing(name, edit):
    def plant_fault(patch):
        rewrite = variants.REWRITES[name]
        patch.setitem(variants.REWRITES, name, lambda program: edit(rewrite(program).copy()))

    return plant_fault


def without_the_activation(program):
    for number, item in enumerate(program.instructions):
        if item.op is torch.ops.opweave.batch_norm_backward.default:
            program.instructions[number] = replace(item, args=(*item.args[:5], torch.nan, *item.args[6:]))
    return program


def without_a_write(program):
    program.instructions = [item for item in program.instructions if item.type != "add_"]
    return program


@both_routes
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (wrong_formula, "generated loops"),
        (wrong_layout, "channels_last"),
        (editing("fused batch norm", without_the_activation), "fused batch norm"),
        (editing("fused batch norm", without_a_write), "fused batch norm"),
    ],
    ids=["a formula", "a layout", "an argument", "a lost write"],
)
def test_a_faulty_rewrite_is_dropped_and_training_stays_right(fault, name, route, monkeypatch):
    fault(monkeypatch)
    report = train(route)
    assert mismatches(report) == [name]
    assert report.to_dict()["scheduled_fraction"] == 1
    assert report.to_dict()["rewrites"] and name not in report.to_dict()["rewrites"]


def test_it_catches_pytorchs_own_disagreement_between_layouts(monkeypatch):
    wrong_pixels(monkeypatch)
    model = Lambda(lambda m, x: F.interpolate(m.conv(x), scale_factor=(1.2, 1.0))[:, :, -1, 0], conv=nn.Conv2d(1, 4, 1))
    report = train(model=model.float(), batch=lambda: (torch.randn(1, 1, 4, 126), torch.randint(3, (1,))))
    assert mismatches(report) == ["channels_last"]


def test_a_shape_with_a_fault_of_its_own_is_checked_too(plant):
    plant("addmm", lambda bias, left, right, *_: left @ right + bias * (len(left) != 7))
    twins = Twins(nn.Linear(6, 3), make_optimizer=sgd, tolerance=FLOAT32)
    for rows in (4, 4, 4, 7, 7, 7, 7, 4, 4):
        twins(torch.randn(rows, 6), torch.randint(3, (rows,)))
    twins.assert_alike()
    assert mismatches(twins.report()) == ["addmm kernel"]


def test_a_weight_of_zeros_hides_no_fault_from_the_first_check(plant):
    plant("matmul", lambda left, right: left @ right * 2)
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4, bias=False), nn.Linear(4, 3, bias=False))
    for layer in model:
        nn.init.zeros_(layer.weight)
    twins = Twins(model, make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0), tolerance=FLOAT32)
    twins.train(4, lambda: (torch.zeros(4, 6), torch.randint(3, (4,))))
    assert mismatches(twins.report()) == ["matmul kernel"]


def test_a_mask_of_zeros_and_infinities_counts_as_tested():
    mask = torch.tensor([0.0, -torch.inf])
    assert compare([mask], [mask], None, {torch.float32}).outcome is Outcome.CLOSE
    assert compare([mask[:1]], [mask[:1]], None, {torch.float32}).outcome is Outcome.UNTESTED


def test_a_check_that_met_only_zeros_is_made_again(plant):
    plant("matmul", lambda left, right: left @ right * 2)
    model = nn.Linear(6, 3, bias=False)
    twins = Twins(model, make_optimizer=sgd, tolerance=FLOAT32)
    twins.train(3, lambda: (torch.zeros(4, 6), torch.randint(3, (4,))))
    assert mismatches(twins.report()) == []
    for _ in range(16):
        twins.step(torch.randn(4, 6), torch.randint(3, (4,)))
    assert mismatches(twins.report()) == ["matmul kernel"]


@both_routes
@pytest.mark.parametrize(
    "make_input",
    [
        lambda: torch.randn(64, 16) * 1e-2 + 100,
        lambda: torch.full((64, 16), 0.7),
        lambda: torch.randint(3, (64, 16)) * 0.1 + 0.3,
        lambda: torch.tensor([0.1, 0.7, 1.3, 0.7]).repeat(16)[:, None] * torch.linspace(1, 3, 16),
    ],
    ids=["a large mean", "no variance", "few values", "values at the mean, whose ReLU flips"],
)
def test_an_ill_conditioned_batch_norm_is_no_fault(make_input, route):
    model = nn.Sequential(nn.PReLU(), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    twins = Twins(model, make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0), route=route)
    for _ in range(3):
        twins.step(make_input(), torch.randint(3, (64,)))
    assert mismatches(twins.report()) == []
    assert "fused batch norm" in twins.report().to_dict()["rewrites"]


def test_a_flip_is_excused_only_at_its_threshold():
    x, gradient = torch.tensor([0.3, 0.3 + 3e-8, 0.9, -1.0]), torch.ones(4)

    def passed(disturb=torch.clone):
        return [gradient * (disturb(x) > 0.3)]

    def outcome(*values):
        return compare([torch.tensor(values)], passed(), passed, {torch.float32}).outcome

    assert outcome(0.0, 1, 1, 0) is Outcome.CLOSE
    assert outcome(1.0, 0, 1, 0) is Outcome.SENSITIVE
    assert outcome(0.0, 1, 0, 0) is Outcome.WRONG


@pytest.mark.parametrize("fault", [None, "a thousandth too large", "one element", "NaN"])
def test_a_result_too_large_to_keep_twice_is_still_checked(fault, plant):
    if fault:
        plant("matmul", FAULTY_PRODUCTS[fault])
    model = nn.Linear(3, 700, bias=False)
    report = train(model=model, batch=lambda: (torch.randn(1600, 3), torch.randint(700, (1600,))), calls=3)
    assert mismatches(report) == (["matmul kernel"] if fault else [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_digest_sees_every_element_but_not_the_layout(dtype):
    images = torch.randint(1, 9, (3, 5, 301, 307)).to(dtype)
    expected = digest_of(images)
    assert expected.numel() < images.numel() / 25
    torch.testing.assert_close(digest_of(images.contiguous(memory_format=torch.channels_last)), expected)
    for position in (0, 777, images.numel() - 1):
        changed = images.clone()
        changed.view(-1)[position] += 1
        assert compare([digest_of(changed)], [expected], lambda _: [expected], {torch.float32}).outcome is Outcome.WRONG


def test_a_check_that_must_drop_its_dry_run_still_reaches_every_operator(monkeypatch):
    whole = train().to_dict()["self_check"]
    monkeypatch.setattr("opweave.rewrites.selfcheck.dry_run._NEGLIGIBLE_BYTES", -(2**30))
    restarted = train().to_dict()["self_check"]
    assert {entry["name"] for entry in restarted["close"]} == {entry["name"] for entry in whole["close"]}
    assert not restarted["mismatches"]
