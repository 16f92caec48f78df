"""Every kernel on what one ordinary batch does not show: outliers, masks, whole numbers and ties.

Each element is judged by itself, against the size of its own terms. A tensor's norm would hide a faint one's error.
"""

import math

import pytest
import torch
from recorded import in_a_loop
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from opweave.capture import operators
from opweave.rewrites.kernels import has_onednn

operators.declare()
aten, ours = torch.ops.aten, torch.ops.opweave
ROUNDING = 2**-24
NO_ACTIVATION, RELU = (math.nan, math.nan, 0), (0, math.nan, 0)


def outliers(*sizes):
    values = torch.randn(sizes)
    values.view(-1)[torch.randint(values.numel(), (2,))] = torch.tensor([1e15, -1e7])
    return values


def masked(*sizes):
    """Mostly zeros, with values of every size between them."""
    return torch.randn(sizes) * 10 ** torch.randint(-8, 8, sizes).float() * (torch.rand(sizes) < 0.05)


def whole_numbers(*sizes):
    return torch.randint(-3, 4, sizes).float()


def ties(*sizes):
    return torch.ones(sizes)


KINDS = [outliers, masked, whole_numbers, ties]
EXACT_KINDS = (whole_numbers, ties)


def doubled(values):
    return tree_map_only(torch.Tensor, torch.Tensor.double, values)


def assert_within(actual, expected, limit):
    excess = (actual.double() - expected).abs() - limit
    assert (excess <= 0).all(), f"{int((~(excess <= 0)).sum())} elements are off, by up to {excess.max()} too much"


def convolutions(name, channels, taps, stride=1, dilation=1, groups=1, transposed=False):
    """Both passes, as a sum of products: (ours, PyTorch's, the sizes of the operands)."""
    inputs, outputs = channels
    padding = [dilation * (size // 2) for size in taps]
    options = ([stride] * 2, padding, [dilation] * 2, transposed, [0, 0], groups)
    pixels = [13, 11] if stride == 1 else [25, 21] if transposed else [7, 6]

    def passes(forward, backward):
        return lambda x, weight, bias, gradient: (
            forward(x, weight, bias, *options),
            *backward(gradient, x, weight, [outputs], *options, [True] * 3),
        )

    filters = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    return (
        passes(getattr(ours, name), getattr(ours, f"{name}_backward")),
        passes(aten.convolution, aten.convolution_backward),
        [(2, inputs, 13, 11), (*filters, *taps), (outputs,), (2, outputs, *pixels)],
    )


SOURCES, TARGETS = torch.arange(300) * 7 % 40, torch.arange(300) ** 2 % 40
PRODUCT = [(37,), (29, 300), (300, 37)]
SUMS_OF_PRODUCTS = {
    "3 x 3": convolutions("convolution", (24, 19), (3, 3)),
    "5 x 5": convolutions("convolution", (9, 16), (5, 5)),
    "dilated 1 x 3": convolutions("convolution", (17, 16), (1, 3), dilation=2),
    "strided": convolutions("convolution", (6, 20), (3, 3), stride=2, groups=2),
    "transposed": convolutions("convolution", (10, 9), (3, 3), stride=2, transposed=True),
    "depthwise": convolutions("convolution", (19, 19), (3, 3), groups=19),
    "narrow groups": convolutions("convolution", (20, 20), (3, 3), groups=5),
    "1 x 1": convolutions("convolution", (200, 170), (1, 1)),
    "blas": convolutions("blas_convolution", (24, 19), (1, 1)),
    "matmul": (ours.matmul, torch.bmm, [(2, 29, 300), (2, 300, 37)]),
    "few terms": (ours.matmul, torch.mm, [(29, 7), (7, 150)]),
    "few rows": (ours.matmul, torch.mm, [(5, 300), (300, 150)]),
    "turned": (lambda left, right: ours.matmul(left, right.T), F.linear, [(5, 300), (150, 300)]),
    "addmm": (lambda *operands: ours.addmm(*operands, 1, 1), torch.addmm, PRODUCT),
    "packed": (lambda bias, left, right: ours.packed_matmul(bias, left, ours.pack(right), 37), torch.addmm, PRODUCT),
    "onednn": (lambda *operands: ours.onednn_addmm(*operands, 1, 1), torch.addmm, PRODUCT),
    "column sum": (lambda x: ours.column_sum(x, [0], False, None), lambda x: x.sum(0), [(700, 19)]),
    "transposing copy": (lambda x: ours.transposing_clone(x.mT, torch.contiguous_format), lambda x: x.mT, [(2, 9, 19)]),
    "edges": (
        lambda rows, weights, start: ours.sum_over_edges(rows, SOURCES, weights, TARGETS, start, 40, 0, 0),
        lambda rows, weights, start: start.index_add(0, TARGETS, rows[SOURCES] * weights),
        [(40, 19), (300, 1), (40, 19)],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SUMS_OF_PRODUCTS)
def test_a_sum_errs_only_by_the_rounding_of_its_own_terms(name, kind):
    if name == "onednn" and not has_onednn():
        pytest.skip("this build of PyTorch has no brgemm")
    kernel, reference, shapes = SUMS_OF_PRODUCTS[name]
    operands = [kind(*sizes) for sizes in shapes]
    sizes_of_terms = reference(*(operand.double().abs() for operand in operands))
    results = map(tree_leaves, (kernel(*operands), reference(*doubled(operands)), sizes_of_terms))
    for actual, expected, size in zip(*results, strict=True):
        assert_within(actual, expected, 0 if kind in EXACT_KINDS else 64 * ROUNDING * size)


@pytest.mark.parametrize("kind", [lambda *sizes: torch.randn(sizes), outliers, masked, whole_numbers])
@pytest.mark.parametrize("name", [name for name in SUMS_OF_PRODUCTS if name != "onednn"])
def test_a_sum_errs_at_most_four_times_as_much_as_eagers(name, kind):
    """The root mean square of the elements' errors, each over the size of its terms. One rounding is always allowed."""
    kernel, reference, shapes = SUMS_OF_PRODUCTS[name]
    operands = [kind(*sizes) for sizes in shapes]
    sizes_of_terms = reference(*(operand.double().abs() for operand in operands))
    results = kernel(*operands), reference(*operands), reference(*doubled(operands)), sizes_of_terms
    for *rounded, exact, size in zip(*map(tree_leaves, results), strict=True):
        own, eagers = (((each - exact) / size).nan_to_num(0).square().mean().sqrt() for each in rounded)
        assert own <= max(4 * eagers, ROUNDING)


IN_ANY_PRECISION = ["3 x 3", "5 x 5", "dilated 1 x 3", "strided", "transposed", "depthwise", "1 x 1", "matmul", "addmm"]
IN_ANY_PRECISION += ["narrow groups", "few terms", "few rows", "turned"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", IN_ANY_PRECISION)
def test_a_sum_in_float64_has_all_of_its_digits(name, kind):
    kernel, reference, shapes = SUMS_OF_PRODUCTS[name]
    factor = 1 if kind in EXACT_KINDS else math.pi  # It fills the digits that float32 lacks.
    operands = [kind(*sizes).double() * factor for sizes in shapes]
    results = map(tree_leaves, (kernel(*operands), reference(*operands), reference(*map(torch.abs, operands))))
    for actual, expected, size in zip(*results, strict=True):
        assert_within(actual, expected, 0 if kind in EXACT_KINDS else 64 * 2**-53 * size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", IN_ANY_PRECISION)
def test_a_sum_in_bfloat16_is_rounded_to_it_only_once(name, kind):
    kernel, reference, shapes = SUMS_OF_PRODUCTS[name]
    operands = [kind(*sizes).bfloat16() for sizes in shapes]
    sizes_of_terms = reference(*(operand.double().abs() for operand in operands))
    results = map(tree_leaves, (kernel(*operands), reference(*doubled(operands)), sizes_of_terms))
    for actual, expected, size in zip(*results, strict=True):
        assert actual.dtype is torch.bfloat16
        assert_within(actual, expected, 2**-8 * expected.abs() + 64 * ROUNDING * size)


@pytest.mark.parametrize(("groups", "taps"), [(1, 1), (1, 3), (1, 5), (40, 3)])
def test_equal_patches_give_equal_bits(groups, taps):
    """Otherwise max pooling would pick another pixel of a flat background than eager does."""
    x, weight = torch.randn(1, 40, 1, 1).repeat(3, 1, 17, 15), torch.randn(40, 40 // groups, taps, taps)
    output = ours.convolution(x, weight, torch.randn(40), [1, 1], [0, 0], [1, 1], False, [0, 0], groups)
    assert (output == output[:1, :, :1, :1]).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("taps", "stride", "padding"), [(2, 2, 0), (3, 1, 1), (3, 3, 0), (7, 2, 3)])
def test_average_pooling(taps, stride, padding, kind):
    x, options = kind(2, 19, 15, 14), ([taps] * 2, [stride] * 2, [padding] * 2, False, True, None)
    gradient = kind(*aten.avg_pool2d(x, *options).shape)

    def passes(library, x, gradient):
        return library.avg_pool2d(x, *options), library.avg_pool2d_backward(gradient, x, *options)

    sizes_of_terms = passes(aten, x.double().abs(), gradient.double().abs())
    actual, expected = passes(ours, x, gradient), passes(aten, x.double(), gradient.double())
    for own, wanted, size in zip(actual, expected, sizes_of_terms, strict=True):
        assert_within(own, wanted, 64 * ROUNDING * size)
    if kind in EXACT_KINDS:
        assert torch.equal(actual[0], aten.avg_pool2d(x, *options))


def offset(*sizes):
    return torch.randn(sizes) + 1e4


def flat(*sizes):
    return torch.full(sizes, 1234567.9)


def first_is_an_outlier(*sizes):
    values = torch.randn(sizes)
    values[0, :, 0, 0] = 1e12
    return values


def batch_norm_passes(x, weight, bias, gradient):
    output, *saved = ours.batch_norm(x, weight, bias, None, None, None, 0.1, 1e-5, *NO_ACTIVATION)
    return output, *saved[:2], *ours.batch_norm_backward(gradient, x, *saved, *NO_ACTIVATION, True)


def group_norm_passes(x, weight, bias, gradient):
    """With one image and a group for each channel, it is a batch norm."""
    counts = (1, x.shape[1], x[0, 0].numel(), x.shape[1])
    output, *saved = ours.group_norm(x, weight, bias, *counts, 1e-5)
    return output, *saved, *ours.group_norm_backward(gradient, x, *saved, weight, *counts, [True] * 3)


@pytest.mark.parametrize("kind", [*KINDS, offset, flat, first_is_an_outlier])
@pytest.mark.parametrize("passes", [batch_norm_passes, group_norm_passes])
def test_normalisation_errs_as_if_its_input_were_rounded(passes, kind):
    x, gradient, (weight, bias) = kind(1, 11, 30, 29), torch.randn(1, 11, 30, 29), torch.randn(2, 11)
    output, mean, inverse_deviation, *gradients = passes(x, weight, bias, gradient)
    variance, true_mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    assert_within(mean.flatten(), true_mean, 2 * ROUNDING * (true_mean.abs() + 8 * variance.sqrt()))
    torch.testing.assert_close(inverse_deviation.flatten(), (variance + 1e-5).rsqrt().float(), rtol=2e-5, atol=0)

    leaves = [operand.double().requires_grad_() for operand in (x, weight, bias)]
    expected = F.batch_norm(leaves[0], None, None, *leaves[1:], training=True)
    factor = inverse_deviation.double().view(-1, 1, 1)
    scale = factor * weight.abs().view(-1, 1, 1)
    size = 1 + (x.abs() + true_mean.abs().view(-1, 1, 1)) * factor  # Of a normalised value's terms.
    assert_within(output, expected, 64 * ROUNDING * (size * scale / factor + bias.abs().view(-1, 1, 1)))
    of_weight = (gradient.abs() * size).sum((0, 2, 3))
    of_input = scale * (gradient.abs() + size * (of_weight / x[0, 0].numel()).view(-1, 1, 1))
    sizes_of_terms = (of_input, of_weight, gradient.abs().sum((0, 2, 3)))
    wanted = torch.autograd.grad(expected, leaves, gradient.double())
    for actual, exact, terms in zip(gradients, wanted, sizes_of_terms, strict=True):
        assert_within(actual, exact, 64 * ROUNDING * terms)


@pytest.mark.parametrize("passes", [batch_norm_passes, group_norm_passes])
@pytest.mark.parametrize("fill", [1e18, 1e19, 1e20])
def test_a_variance_overflows_where_eagers_does(passes, fill):
    x, (weight, bias) = torch.randn(1, 3, 30, 29), torch.randn(2, 3)
    x[0, 1, ::7, 5] = fill
    expected = aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    output, _, inverse_deviation, *_ = passes(x, weight, bias, x)
    torch.testing.assert_close(inverse_deviation.flatten(), expected[2], rtol=1e-5, atol=0)
    torch.testing.assert_close(output, expected[0])


@pytest.mark.parametrize(
    ("activation", "limits"),
    [(F.relu, RELU), (F.relu6, (0, 6, 0)), (lambda x: F.leaky_relu(x, 0.25), (0, math.nan, 0.25))],
)
def test_an_activation_exactly_at_its_limit_after_batch_norm(activation, limits):
    """A weight of zero, as a residual branch may start with, leaves only the bias."""
    x, gradient = torch.randn(50, 4), whole_numbers(50, 4)
    weight, bias = torch.zeros(4), torch.tensor([0.0, 6, -1, 3], requires_grad=True)
    expected = activation(F.batch_norm(x, None, None, weight, bias, training=True))
    output, *saved = ours.batch_norm(x, weight, bias.detach(), None, None, None, 0.1, 1e-5, *limits)
    assert torch.equal(output, expected)
    of_bias = ours.batch_norm_backward(gradient, x, *saved, *limits, True)[2]
    assert torch.equal(of_bias, torch.autograd.grad(expected, bias, gradient)[0])


FILLS = [-1e4, -1e9, torch.finfo().min, -math.inf]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(("name", "last"), [("softmax", False), ("safe_softmax", None), ("log_softmax", False)])
def test_softmax(name, last, fill, kind):
    x, gradient = kind(12, 45), kind(12, 45)
    x[:6, 20:], x[0] = fill, fill
    forward = getattr(aten, f"_{name}")
    expected, actual = forward(x.double(), -1, last), in_a_loop(forward, x, arguments=(-1, last))
    floor = 1e-6 if name == "log_softmax" else 1e-37
    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=floor, equal_nan=True)
    if kind is ties:
        assert (actual[6:] == actual[6, 0]).all()
    if name == "safe_softmax":
        return
    output, gradient = actual[1:], gradient[1:]
    backward = getattr(aten, f"_{name}_backward_data")
    wanted = backward(gradient.double(), output.double(), 1, torch.float64)
    sizes = gradient.double().abs()
    if name == "softmax":
        terms = output * (sizes + (sizes * output).sum(1, keepdim=True))
    else:
        terms = sizes + output.double().exp() * sizes.sum(1, keepdim=True)
    limit = 64 * ROUNDING * terms + 1e-44 * (1 + sizes.sum(1, keepdim=True))
    assert_within(in_a_loop(backward, gradient, output, arguments=(1, torch.float32)), wanted, limit)


def eager_attention(*arguments):
    *others, mask, scale = arguments
    return aten._scaled_dot_product_flash_attention_for_cpu(*others, attn_mask=mask, scale=scale)


def eager_attention_backward(*arguments):
    *others, mask, scale = arguments
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*others, attn_mask=mask, scale=scale)


def attention_passes(forward, backward, heads, gradient, mask):
    options = (0.0, False, mask, None)
    output, log_sums = forward(*heads, *options)
    return output, *backward(gradient, *heads, output, log_sums, *options)


# Profiling picks each pass's kernel by itself.
ATTENTIONS = [
    (ours.attention, ours.attention_backward),
    (ours.attention, eager_attention_backward),
    (eager_attention, ours.attention_backward),
]


@pytest.mark.parametrize("kind", [whole_numbers, ties])
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("kernels", ATTENTIONS)
def test_attention_under_masks(kernels, fill, kind):
    *heads, gradient = (kind(2, 2, 21, 16) for _ in range(4))
    mask = torch.zeros(2, 1, 21, 21)
    mask[0, :, :, 15:], mask[1, :, 3] = fill, fill  # Padding, and a query that sees nothing.
    expected = attention_passes(eager_attention, eager_attention_backward, heads, gradient, mask)
    actual = attention_passes(*kernels, heads, gradient, mask)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    if fill == -math.inf:
        assert not actual[0][1, :, 3].any()
    assert not actual[2][0, :, 15:].any() and not actual[3][0, :, 15:].any()


@pytest.mark.parametrize("size", [30, 1e4, 1e8, 1e15])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("kernels", ATTENTIONS)
def test_attention_with_an_outlier(kernels, place, size):
    *heads, gradient = (torch.randn(1, 2, 21, 24) for _ in range(4))
    heads[place][0, 0, 5] *= size
    expected = attention_passes(eager_attention, eager_attention_backward, heads, gradient, None)
    for actual, wanted in zip(attention_passes(*kernels, heads, gradient, None), expected, strict=True):
        for head in range(2):
            limit = 1e-4 * float(wanted[0, head].nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(actual[0, head], wanted[0, head], rtol=0, atol=limit, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrences(kind, name):
    """A huge input saturates its gates, whose gradients must then be zeros: the weights' gradient multiplies them."""
    layer, sequence, seed = getattr(torch.nn, name.upper())(5, 19).double(), kind(6, 7, 5), torch.randn(6, 7, 19)
    input_weights, weights, input_bias, bias = (weight.detach().float() for weight in layer.parameters())
    gates, state = F.linear(sequence, input_weights, input_bias), torch.zeros(7, 19)
    outputs, *_, saved = getattr(ours, f"fused_{name}")(gates, weights, bias, state, state, False)
    of_gates, *_ = getattr(ours, f"fused_{name}_backward")(seed, None, None, weights, saved, False)
    expected = layer(sequence.double())[0]
    wanted = torch.autograd.grad(expected, layer.bias_ih_l0, seed.double())
    actual = [outputs, of_gates.sum((0, 1))]
    torch.testing.assert_close(actual, [expected, *wanted], rtol=1e-4, atol=2e-5, check_dtype=False)
    assert not of_gates[sequence.abs().amax(2) > 1e10].any()
