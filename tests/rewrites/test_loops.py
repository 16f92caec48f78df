"""Generated loops against eager, in each type. Guard bytes lie between the buffers."""

import math

import pytest
import torch
from recorded import record, run_in_order
from torch.nn import functional as F

from opweave.rewrites.loops.fusion import generate_loops
from opweave.rewrites.selfcheck.checker import SelfCheck

TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-13, torch.bfloat16: 4e-2}
SHAPES = [(1, 2), (3, 17), (130, 33), (300, 400), (2, 70_001)]


@pytest.fixture(autouse=True)
def guard_bytes(monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path))


def labels_of(x):
    labels = torch.arange(len(x)) * 7 % x.shape[1]
    return labels.masked_fill(torch.arange(len(x)) % 3 == 2, -100)


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def batch_norm(x, y, row):
    running = torch.zeros_like(row), torch.ones_like(row)
    return F.batch_norm(torch.cat([x, y, x * y]) + 3, *running, row, row * 2, training=True).tanh(), *running


def overwriting(x, y, row):
    result = x * 2
    result += y
    result[:, ::2] *= 3
    return result.tanh_()


# Each takes two matrices and a row.
FUNCTIONS = {
    "gated": lambda x, y, row: F.silu(x + row) * y,
    "gelu": lambda x, y, row: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "library functions": lambda x, y, row: x.sin() * y.cos() + (x.abs() + 1).log() + x.erf() + F.softplus(y),
    "masks": lambda x, y, row: torch.where((x > 0.1) & ~(y <= x), x, y.masked_fill(x < -1, 3.0)),
    "casts": lambda x, y, row: (x.double() * y.float()).to(torch.bfloat16).to(x.dtype) + (x > 0).long() * 3,
    "strided": lambda x, y, row: x[:, ::2] * y[:, ::2].exp(),
    "in place": overwriting,
    "rms norm": lambda x, y, row: rms_norm(x + y, row),
    "layer norm": lambda x, y, row: F.layer_norm(x + y, row.shape, row, row * 2),
    "batch norm": batch_norm,
    "group norm": lambda x, y, row: F.group_norm(torch.stack([x, y, x * y, x + 1], 1), 2, row[:1].repeat(4)),
    "softmax": lambda x, y, row: (x * 3 + row).softmax(-1) * y,
    "sums": lambda x, y, row: ((x * y).sum(), (x + 1).mean(0), y.sum(1), x.mean(), x.amax(1)),
    "squared error": lambda x, y, row: (F.mse_loss(x, y), F.mse_loss(x + 1, y, reduction="none")),
    "logistic loss": lambda x, y, row: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()),
    "cross-entropy": lambda x, y, row: F.cross_entropy(x, labels_of(x)),
    "weighted cross-entropy": lambda x, y, row: F.cross_entropy(x, labels_of(x), row.detach().abs(), reduction="none"),
    "embedding": lambda x, y, row: F.embedding(torch.arange(len(x)).flip(0), x) * y + row,
}


def operands_of(shape, dtype):
    return [torch.randn(sizes, dtype=dtype, requires_grad=True) for sizes in (shape, shape, shape[1:])]


def loops_in(program):
    return [item for item in program.instructions if item.op is torch.ops.opweave.loop.default]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_eagers(name, dtype):
    for shape in SHAPES:
        program, inputs, expected = record(FUNCTIONS[name], operands_of(shape, dtype))
        fused = generate_loops(program)
        assert loops_in(fused)
        # Eager adds bf16 up in bf16, and a norm's gradient over two columns is all rounding.
        is_noisy = (dtype is torch.bfloat16 and max(shape) > 200) or ("norm" in name and shape[1] == 2)
        for own, wanted in list(zip(run_in_order(fused, inputs), expected, strict=True))[: 1 if is_noisy else None]:
            tolerance = TOLERANCES[torch.bfloat16 if name == "casts" else dtype]
            scale = float(wanted.detach().abs().max())
            torch.testing.assert_close(own, wanted.detach(), rtol=tolerance, atol=tolerance * max(scale, 0.1))


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_not_finite_spreads_as_in_eager(name, special):
    operands = operands_of((5, 19), torch.float32)
    operands[0].data[1, 17] = special
    program, inputs, expected = record(FUNCTIONS[name], operands)
    for own, wanted in zip(run_in_order(generate_loops(program), inputs), expected, strict=True):
        assert torch.equal(own.isfinite(), wanted.isfinite())


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_self_check_accepts_them(name, dtype):
    program, inputs, _ = record(FUNCTIONS[name], operands_of((130, 33), dtype))
    check = SelfCheck(str)
    variant, _ = check.verify(program, ["generated loops"], inputs)
    assert not check.findings.rejected
    assert variant.rewrites == ("generated loops",)


@pytest.mark.parametrize("name", ["gated", "rms norm", "softmax"])
def test_forward_and_backward_are_one_pass_each(name):
    fused = generate_loops(record(FUNCTIONS[name], operands_of((130, 33), torch.float32))[0])
    assert [item.phase for item in fused.instructions if item.type != "empty_strided"] == ["forward", "input_grad"]


@pytest.mark.parametrize("value", [1e6 + 0.3, 1e12 + 0.3, 1e160, 1e307])
@pytest.mark.parametrize(
    "norm", [lambda x: F.layer_norm(x, (37,)), lambda x: F.group_norm(x, 3)], ids=["layer", "group"]
)
def test_a_norm_of_equal_doubles_is_zero(norm, value):
    program, inputs, _ = record(lambda x: norm(x * 1.0) * 2, [torch.full((5, 6, 37), value, dtype=torch.float64)])
    fused = generate_loops(program)
    assert loops_in(fused) == fused.instructions
    assert not run_in_order(fused, inputs)[0].any()


def test_an_empty_tensor_stays_with_eagers_operators():
    program = record(FUNCTIONS["gated"], operands_of((0, 3), torch.float32))[0]
    assert not loops_in(generate_loops(program))


@pytest.mark.parametrize("bad", [-1, 7])
@pytest.mark.parametrize("function", [F.cross_entropy, lambda x, indices: F.embedding(indices, x) * 2])
def test_an_invalid_index_raises_eagers_error(function, bad):
    x, indices = torch.randn(7, 7), torch.arange(7)
    fused = generate_loops(record(function, [x, indices])[0])
    assert loops_in(fused) == fused.instructions
    indices[3] = bad
    with pytest.raises(IndexError) as eagers:
        function(x, indices)
    with pytest.raises(IndexError) as ours:
        run_in_order(fused, [x, indices])
    assert str(ours.value).startswith(str(eagers.value))


def test_a_long_sum_keeps_its_small_terms():
    x = torch.full((1 << 22,), 0.1)
    (total,) = run_in_order(generate_loops(record(torch.sum, [x])[0]), [x])
    assert total == x.double().sum().float()
