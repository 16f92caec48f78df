"""The schemas of the operators that opweave adds. The executor implements them."""

from functools import cache

import torch

_SCHEMAS = (
    "update(Tensor(a!) parameter, Tensor gradient, Tensor(b!)? step, Tensor(c!)? first, Tensor(d!)? second,"
    " Tensor(e!)? third, Tensor settings, int rule) -> ()",
    "onednn_matmul(Tensor left, Tensor right) -> Tensor",
    "onednn_addmm(Tensor bias, Tensor left, Tensor right, Scalar beta, Scalar alpha) -> Tensor",
    "product_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " bool transposed, int[] output_padding, int groups) -> Tensor",
    "product_convolution_backward(Tensor gradient, Tensor input, Tensor weight, int[]? bias_sizes, int[] stride,"
    " int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    "gate() -> ()",
    "get_random_state() -> Tensor",
    "set_random_state(Tensor state) -> ()",
)


@cache
def declare() -> torch.library.Library:
    library = torch.library.Library("opweave", "FRAGMENT")
    for schema in _SCHEMAS:
        library.define(schema)
    return library
