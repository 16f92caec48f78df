"""The executor's own kernels against PyTorch's, which run in float64."""

import math

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from recorded import in_a_loop
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from opweave.rewrites.kernels import has_onednn

aten, ours = torch.ops.aten, torch.ops.opweave
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731
VIEWS = [
    lambda m: m,
    lambda m: m.mT.contiguous().mT,
    lambda m: m[..., :1, :].expand_as(m),
    lambda m: m.repeat_interleave(2, -1)[..., ::2],
]


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def close(actual, expected, tolerance=2e-5):
    """Relative to the largest value, since sums cancel."""
    for one, other in zip(*([actual], [expected]) if torch.is_tensor(actual) else (actual, expected), strict=True):
        scale = max(float(other.nan_to_num(0, 0, 0).abs().max()), 1)
        torch.testing.assert_close(one, other, atol=tolerance * scale, rtol=0, check_dtype=False, equal_nan=True)


def doubled(*arguments):
    return [item.double() if torch.is_tensor(item) else item for item in arguments]


def image(batch, channels, *size):
    """A slice of channels, as a concatenation's gradient is."""
    return torch.randn(batch, *size, channels + 1).movedim(-1, 1)[:, 1:]


def check_convolution(batch, channels, size, kernel, stride, padding, dilation, groups, transposed, last):
    inputs, outputs = (count * groups for count in channels)
    weight = torch.randn(*((inputs, channels[1]) if transposed else (outputs, channels[0])), *kernel)
    weight = weight.contiguous(memory_format=torch.channels_last) if last else weight
    x, bias = image(batch, inputs, *size), torch.randn(outputs) if last else None
    options = (stride, padding, dilation, transposed, (stride[0] - 1, 0) if transposed else (0, 0), groups)
    expected = aten.convolution(*doubled(x.contiguous(), weight.contiguous(), bias), *options)
    close(ours.convolution(x, weight, bias, *options), expected)
    gradient, rest = image(*expected.shape), ([outputs], *options, [True] * 3)
    expected = aten.convolution_backward(*doubled(gradient.contiguous(), x.contiguous(), weight.contiguous()), *rest)
    close(ours.convolution_backward(gradient, x, weight, *rest), expected)
    if {*kernel, *stride, groups} == {1} and not any(padding) and not transposed:
        close(ours.blas_convolution(x, weight, bias, *options), ours.convolution(x, weight, bias, *options))
        close(ours.blas_convolution_backward(gradient, x, weight, *rest), expected)


@given(
    st.integers(1, 3),
    st.one_of(pairs(1, 3), pairs(1, 70), st.just((1, 1))),
    *(pairs(1, 9), pairs(1, 5), pairs(1, 3), pairs(0, 4), pairs(1, 2)),
    *(st.sampled_from([1, 1, 2, 19]), st.booleans(), st.booleans()),
)
def test_any_convolution(batch, channels, size, kernel, stride, padding, dilation, groups, transposed, last):
    for length, taps, step, margin, gap in zip(size, kernel, stride, padding, dilation, strict=True):
        overhang = gap * (taps - 1) - 2 * margin
        assume((length - 1) * step + overhang >= 0 if transposed else length > overhang)
    assume(groups < 19 or max(channels) < 4)
    check_convolution(batch, channels, size, kernel, stride, padding, dilation, groups, transposed, last)


@given(
    st.integers(1, 3),
    *(pairs(1, 140), pairs(9, 20), st.sampled_from([(3, 3), (5, 5), (1, 3)]), pairs(0, 4), pairs(1, 2)),
    *(st.integers(1, 2), st.booleans(), st.booleans()),
)
def test_wide_convolutions(batch, channels, size, kernel, padding, dilation, groups, transposed, last):
    check_convolution(batch, channels, size, kernel, (1, 1), padding, dilation, groups, transposed, last)


@given(
    *(st.sampled_from([1, 2, 4, 8, 16]), st.integers(2, 9), pairs(7, 12), pairs(1, 4), pairs(1, 2), pairs(0, 2)),
    *(st.booleans(), st.booleans()),
)
def test_narrow_groups(width, groups, size, kernel, stride, padding, transposed, last):
    check_convolution(2, (width, width), size, kernel, stride, padding, (1, 2), groups, transposed, last)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("batch", "channels", "size", "kernel", "padding", "groups"),
    [
        (4, (250, 270), 3, 3, 1, 1),
        (2, (1100, 140), 4, 1, 0, 1),
        (2, (1, 3), 1, 1, 0, 1),
        (3, (3, 20), 70, 7, 3, 1),
        (3, (5, 20), 40, 4, 0, 1),
        (5, (1, 1), 20, 5, 2, 72),
    ],
)
def test_convolutions_of_several_blocks(batch, channels, size, kernel, padding, groups, last):
    for stride in (1, 2):
        squares = ((value, value) for value in (size, kernel, stride, padding, 1))
        check_convolution(batch, channels, *squares, groups, False, last)


@given(st.integers(1, 40), pairs(3, 9), pairs(2, 3), pairs(1, 3), pairs(0, 1))
def test_average_pooling(channels, size, kernel, stride, padding):
    x, options = image(2, channels, *size), (kernel, stride, padding, False, True, None)
    expected = aten.avg_pool2d(x.double(), *options)
    close(ours.avg_pool2d(x, *options), expected)
    gradient = torch.randn(expected.shape)
    close(ours.avg_pool2d_backward(gradient, x, *options), aten.avg_pool2d_backward(*doubled(gradient, x), *options))


@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 150), st.sampled_from(VIEWS), st.sampled_from(VIEWS))
@example(70, 2100, 300, VIEWS[0], VIEWS[1])
@example(500, 1030, 90, VIEWS[1], VIEWS[0])
@example(1024, 300, 200, VIEWS[1], VIEWS[0])  # Its terms are 4 KiB apart.
@example(203, 7, 2301, VIEWS[0], VIEWS[1])  # Few terms.
@example(11, 700, 333, VIEWS[1], VIEWS[0])  # Few rows.
@example(21, 300, 301, VIEWS[0], VIEWS[1])  # Few rows and a transposed weight.
@example(33, 3001, 45, VIEWS[1], VIEWS[0])  # A small result.
def test_matrix_products_take_any_strides(rows, depth, columns, left_view, right_view):
    left, right = left_view(torch.randn(3, rows, depth)), right_view(torch.randn(3, depth, columns))
    expected, bias = left.double() @ right.double(), torch.randn(columns)
    close(ours.matmul(left, right), expected)
    close(ours.addmm(bias, left[0], right[0], 1, 1), expected[0] + bias)
    close(ours.addmm_(expected[1].to(left.dtype, copy=True), left[0], right[0], 1, 1), expected[0] + expected[1])
    if left.dtype is torch.float64:
        return
    close(ours.packed_matmul(bias, left[1], ours.pack(right[1]), columns), expected[1] + bias)
    if has_onednn():
        close(ours.onednn_matmul(left[2], right[2]), expected[2])
        close(ours.onednn_addmm(bias, left[0], right[0], 1, 1), expected[0] + bias)


@pytest.mark.parametrize(
    "test",
    [
        *(test_any_convolution, test_wide_convolutions, test_narrow_groups),
        *(test_average_pooling, test_matrix_products_take_any_strides),
    ],
)
def test_the_same_in_float64(test, in_float64):
    test()


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_bfloat16_is_as_close_to_float64_as_pytorchs(is_causal):
    *heads, gradient = (torch.randn(2, 70, 3, 24).bfloat16().transpose(1, 2) for _ in range(4))
    mask = None if is_causal else torch.randn(2, 1, 70, 70).bfloat16()

    def passes(forward, backward, gradient, query, key, value, mask):
        output, log_sums = forward(query, key, value, 0.0, is_causal, attn_mask=mask)
        return output, *backward(gradient, query, key, value, output, log_sums, 0.0, is_causal, attn_mask=mask)

    def with_mask_in_place(kernel):
        return lambda *arguments, attn_mask: kernel(*arguments, attn_mask, None)

    theirs = aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_flash_attention_for_cpu_backward
    own = map(with_mask_in_place, (ours.attention, ours.attention_backward))
    operands = gradient, *heads, mask
    results = passes(*own, *operands), passes(*theirs, *operands), passes(*theirs, *doubled(*operands))
    for actual, eagers, exact in zip(*results, strict=True):
        assert actual.dtype is torch.bfloat16 and (actual - exact).norm() <= 1.1 * (eagers - exact).norm()


ACTIVATIONS = [
    (lambda x: x, (math.nan, math.nan, 0)),
    (F.relu, (0, math.nan, 0)),
    (lambda x: F.hardtanh(x, -0.5, 1), (-0.5, 1, 0)),
    (lambda x: F.leaky_relu(x, 0.2), (0, math.nan, 0.2)),
]


@pytest.mark.parametrize(("activation", "limits"), ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(5, 3), (7, 1, 2, 3), (3, 37, 1, 1), (4, 24, 17, 19)])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_with_its_activation(activation, limits, sizes, affine):
    x, residual, gradient = image(*sizes) * 2 + 3, image(*sizes), image(*sizes)
    weight, bias, *running = torch.randn(4, sizes[1])
    scales = (weight, bias) if affine else (None, None)
    leaves = [item.requires_grad_() for item in doubled(x, *((weight, bias) if affine else (weight * 0 + 1, bias * 0)))]
    expected_running = doubled(*running)
    normal = F.batch_norm(leaves[0], *expected_running, *leaves[1:], True, 0.3, 1e-5)
    output, *saved = ours.batch_norm(x, *scales, *running, None, 0.3, 1e-5, *limits)
    close([output, *running], [activation(normal).detach(), *expected_running])
    with_residual = ours.batch_norm(x, *scales, None, None, residual, 0.3, 1e-5, *limits)[0]
    close(with_residual, activation(normal + residual).detach())
    expected = torch.autograd.grad(activation(normal), leaves, gradient.double())
    close(ours.batch_norm_backward(gradient, x, *saved, *limits, True), expected)


def test_a_large_mean_does_not_cancel_the_variance():
    x = torch.randn(5000, 3) * torch.tensor([1, 1e-2, 0]) + torch.tensor([1e4, -1e3, 1e6])
    _, mean, inverse_deviation, _ = ours.batch_norm(x, *[None] * 5, 0.1, 1e-5, math.nan, math.nan, 0)
    torch.testing.assert_close(mean, x.double().mean(0).float())
    torch.testing.assert_close(inverse_deviation, (x.double().var(0, False) + 1e-5).rsqrt().float(), rtol=1e-5, atol=0)


@given(st.integers(1, 4), pairs(1, 12), pairs(2, 30), st.booleans())
def test_group_norm(batch, channels_by_group, size, affine):
    groups, channels = channels_by_group[0], math.prod(channels_by_group)
    x, gradient = image(batch, channels, *size) * 2 + 3, image(batch, channels, *size)
    weight, bias = torch.randn(2, channels) if affine else (torch.ones(channels), torch.zeros(channels))
    scales, counts = (weight, bias) if affine else (None, None), (batch, channels, math.prod(size), groups)
    leaves = [item.requires_grad_() for item in doubled(x.contiguous(), weight, bias)]
    expected = aten.native_group_norm(*leaves, *counts, 1e-5)
    actual = ours.group_norm(x, *scales, *counts, 1e-5)
    close(actual, [item.detach() for item in expected])
    wanted = torch.autograd.grad(expected[0], leaves, gradient.double().contiguous())
    close(ours.group_norm_backward(gradient, x, *actual[1:], scales[0], *counts, [True] * 3), wanted)


def test_a_large_mean_does_not_cancel_a_groups_variance():
    x = image(1, 4, 50, 50) + 1e4
    inverse_deviation = ours.group_norm(x, None, None, 1, 4, 2500, 1, 1e-5)[2]
    close(inverse_deviation.flatten(), (x.double().var(correction=0) + 1e-5).rsqrt()[None])


@given(
    *(pairs(1, 3), st.integers(1, 3), pairs(1, 150), st.integers(1, 70), st.sampled_from(VIEWS)),
    st.sampled_from(["none", "causal", "padding", "scores"]),
)
def test_attention(counts, group, lengths, depth, view, masking):
    (batch, heads), (queries, keys) = counts, lengths
    query, gradient = (view(torch.randn(batch, queries, heads * group, depth).transpose(1, 2)) for _ in range(2))
    key, value = (view(torch.randn(batch, heads, keys, depth)) for _ in range(2))
    mask = None
    if masking == "padding":
        mask = torch.zeros(batch, 1, 1, keys).masked_fill(torch.rand(batch, 1, 1, keys) < 0.6, -math.inf)
    if masking == "scores":
        mask = torch.randn(queries, keys) + torch.full((queries, keys), -math.inf).triu(0)  # The first sees nothing.
    leaves = [item.requires_grad_() for item in doubled(query, key, value)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*leaves, *doubled(mask), 0, masking == "causal", enable_gqa=True)
    options = (0.0, masking == "causal", mask, None)
    output, log_sums = ours.attention(query, key, value, *options)
    close(output, expected.detach())
    wanted = torch.autograd.grad(expected, leaves, gradient.double())
    close(ours.attention_backward(gradient, query, key, value, output, log_sums, *options), wanted, 1e-4)


@given(
    *(pairs(1, 3), pairs(1, 150), pairs(1, 70), st.sampled_from(VIEWS), st.booleans()),
    st.sampled_from(["none", "padding", "causal", "hidden", "huge", "blind", "saturated"]),
)
def test_attention_with_dropout(counts, lengths, depths, view, is_safe, masking):
    (queries, keys), scale = lengths, 300.0 if masking == "saturated" else 0.2
    query, key = (view(torch.randn(*counts, length, depths[0])) for length in lengths)
    gradient, value = (view(torch.randn(*counts, length, depths[1])) for length in lengths)
    later, kept = torch.ones(queries, keys, dtype=torch.bool).triu(1), torch.rand(*counts, *lengths) < 0.75
    mask = {
        "padding": torch.zeros(counts[0], 1, 1, keys).masked_fill(torch.arange(keys) < keys // 2, -math.inf),
        "causal": torch.randn(lengths).masked_fill(later, -math.inf),
        "hidden": later,
        "huge": torch.zeros(queries, 1).masked_fill(torch.rand(queries, 1) < 0.5, torch.finfo().min),
        "blind": torch.full(lengths, -math.inf).triu(0),
    }.get(masking)
    exact = [item.float() if masking == "saturated" else item for item in doubled(query, key, value)]
    leaves = [item.detach().requires_grad_() for item in exact]
    scores = (leaves[0] @ leaves[1].mT) * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf) if masking == "hidden" else scores + mask
    expected = ((aten._safe_softmax if is_safe else torch.softmax)(scores, -1) * kept / 0.75) @ leaves[2]
    operands = (query, key, value, mask, kept, scale, 0.75, is_safe)
    tolerance = 1e-2 if masking == "saturated" else 1e-4
    close(ours.dropout_attention(*operands), expected.detach(), tolerance)
    if masking != "saturated":  # There a gradient is all rounding.
        close(
            ours.dropout_attention_backward(gradient, *operands), torch.autograd.grad(expected, leaves, gradient), 1e-4
        )


@given(st.integers(1, 3000), pairs(1, 50), pairs(1, 20), st.booleans(), st.booleans(), st.booleans())
def test_sums_over_edges(count, nodes, columns_by_head, gathers, scales, starts):
    heads, columns = columns_by_head[0], math.prod(columns_by_head)
    sources, targets = torch.stack([torch.randint(size, (count,)) for size in nodes], 1).t()
    rows, start = torch.randn(nodes[0] if gathers else count, columns), torch.randn(columns, nodes[1]).t() * starts
    weights = torch.randn(heads, count).t() if scales else torch.ones(count, heads)
    messages = (rows[sources] if gathers else rows).view(count, heads, -1).double() * weights[..., None]
    optional = [item if is_given else None for item, is_given in ((sources, gathers), (weights, scales))]
    actual = ours.sum_over_edges(rows, *optional, targets, start if starts else None, nodes[1], 0, 0)
    close(actual, start.double().index_add(0, targets, messages.flatten(1)))


@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 70))
def test_transposing_copies_and_column_sums(batch, rows, columns):
    x = torch.randn(batch, rows, columns + 1)
    copy = ours.transposing_clone(x[..., 1:].mT, torch.contiguous_format)
    assert copy.is_contiguous()
    assert torch.equal(copy, x[..., 1:].mT)
    close(ours.column_sum(x.mT, [0, -1], True, None), x.double().mT.sum([0, -1], True))


@pytest.mark.parametrize("columns", [1, 5, 16, 45, 3000])
def test_softmax(columns):
    x = torch.randn(9, columns) * torch.tensor([1, 1, 1, 1, 1, 1, 30, 1e4, 1e-3])[:, None]
    x[0], x[1, ::2], x[2, -1], x[3, 0], x[4, 1:] = -math.inf, -math.inf, math.nan, math.inf, torch.finfo().min
    gradient = torch.randn(columns, 9).t()
    for name, last in (("softmax", False), ("safe_softmax", None), ("log_softmax", False)):
        forward = getattr(aten, f"_{name}")
        expected = forward(x.double(), -1, last)
        actual = in_a_loop(forward, x, arguments=(-1, last))
        torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=2e-6, equal_nan=True)
        if last is False:
            backward = getattr(aten, f"_{name}_backward_data")
            wanted = backward(gradient.double(), expected, 1, torch.float64)
            close(in_a_loop(backward, gradient.contiguous(), actual, arguments=(1, torch.float32)), wanted)


@pytest.mark.parametrize("probability", [0, 1e-3, 0.9, 1])
def test_masks_are_the_twisters_draws(probability):
    """A uniform float64 takes the same two words as one of PyTorch's Bernoulli draws."""
    theirs, own = (torch.Generator().manual_seed(5) for _ in range(2))
    for count in (1, 311, 312, 5000):
        expected = torch.rand(count, dtype=torch.float64, generator=theirs) < probability
        assert torch.equal(ours.bernoulli_(torch.empty(count), probability, own), expected.float())
        assert torch.equal(torch.rand(1, generator=theirs), torch.rand(1, generator=own))  # It takes one word.
        assert torch.equal(theirs.get_state(), own.get_state())


def test_a_tie_in_a_draws_first_word_is_decided_by_its_second():
    fractions = torch.rand(700, dtype=torch.float64, generator=torch.Generator().manual_seed(5))
    for probability in (float(fractions[400]), float(fractions[400]) + 2**-53):
        mask = ours.bernoulli_(torch.empty(700, dtype=torch.float64), probability, torch.Generator().manual_seed(5))
        assert torch.equal(mask, (fractions < probability).double())


@pytest.mark.parametrize(("steps", "batch", "width"), [(1, 1, 1), (7, 9, 19), (30, 16, 32), (3, 5, 300)])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("name", ["lstm", "gru", "fused_lstm", "fused_gru"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
def test_a_recurrence(steps, batch, width, is_reversed, name, dtype, tolerance):
    has_cell = name.endswith("lstm")
    layer = (torch.nn.LSTMCell if has_cell else torch.nn.GRUCell)(5, width).double()
    sequence = torch.randn(steps, batch, 5, dtype=torch.float64) * torch.logspace(-3, 3, batch)[:, None]
    first = [torch.randn(batch, width, dtype=torch.float64, requires_grad=True) for _ in range(1 + has_cell)]
    states, outputs = first, {}
    for step in range(steps)[:: -1 if is_reversed else 1]:
        states = layer(sequence[step], states) if has_cell else [layer(sequence[step], *states)]
        outputs[step] = states[0]
    expected = [torch.stack([outputs[step] for step in range(steps)]), *states]
    seeds = [torch.randn(result.shape, dtype=dtype) for result in expected]
    gradients = torch.autograd.grad(expected, [layer.bias_ih, layer.bias_hh, *first], seeds)

    gates = F.linear(sequence, layer.weight_ih, layer.bias_ih)
    operands = [tensor.detach().to(dtype) for tensor in (gates, layer.weight_hh, layer.bias_hh, *first)]
    *actual, saved = getattr(ours, name)(*[*operands, None][:5], is_reversed)
    of_gates, *others = getattr(ours, f"{name}_backward")(*[*seeds, None][:3], operands[1], saved, is_reversed)
    of_sums, *of_states = [of_gates, *others] if has_cell else others
    wanted = [tensor.detach() for tensor in (*expected, *gradients)]
    close([*actual, of_gates.sum((0, 1)), of_sums.sum((0, 1)), *of_states], wanted, tolerance)
