"""The executor's own kernels against PyTorch's."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

aten, ours = torch.ops.aten, torch.ops.opweave
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@given(st.integers(1, 3), pairs(1, 5), pairs(1, 9), pairs(1, 5), pairs(1, 3), pairs(0, 4), st.booleans())
def test_convolution_as_a_product(batch, channels, size, kernel, stride, padding, has_bias):
    assume(all(s + 2 * p >= k for s, p, k in zip(size, padding, kernel, strict=True)))
    image = torch.randn(batch, channels[0] + 1, *size).contiguous(memory_format=torch.channels_last)[:, 1:]
    weight = torch.randn(channels[1], channels[0], *kernel)
    bias = torch.randn(channels[1]) if has_bias else None
    options = (stride, padding, (1, 1), False, (0, 0), 1)
    expected = aten.convolution(image.double(), weight.double(), bias.double() if has_bias else None, *options)
    torch.testing.assert_close(
        ours.product_convolution(image, weight, bias, *options), expected.float(), atol=1e-4, rtol=1e-4
    )
    gradient, rest = torch.randn(expected.shape), ([channels[1]], *options, [True] * 3)
    expected = aten.convolution_backward(gradient.double(), image.double(), weight.double(), *rest)
    actual = ours.product_convolution_backward(gradient, image, weight, *rest)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    "view",
    [lambda m: m, lambda m: m.mT, lambda m: m[..., :1, :].expand_as(m), lambda m: m.repeat_interleave(2, -1)[..., ::2]],
)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_matrix_product_takes_any_strides(view, batch):
    left, right = view(torch.randn(*batch, 7, 7)), view(torch.randn(*batch, 7, 7))
    torch.testing.assert_close(ours.onednn_matmul(left, right), left @ right)
