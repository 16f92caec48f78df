"""The schemas of the operators that opweave adds. The executor implements them."""

from functools import cache

import torch

_ADDMM = "(Tensor bias, Tensor left, Tensor right, Scalar beta, Scalar alpha) -> Tensor"
_WINDOW = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
_CONVOLUTION = f"(Tensor input, Tensor weight, Tensor? bias, {_WINDOW}) -> Tensor"
_CONVOLUTION_BACKWARD = (
    f"(Tensor gradient, Tensor input, Tensor weight, int[]? bias_sizes, {_WINDOW}, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor)"
)
_CONVOLUTIONS = ("convolution", "blas_convolution")
_GROUPS = "int batch, int channels, int pixels, int groups"
_HEADS = "Tensor query, Tensor key, Tensor value"
_SCORES = "float dropout, bool is_causal, Tensor? mask, float? scale"
_DROPOUT = "Tensor? mask, Tensor kept, float scale, float chance, bool is_safe"
_POOL = "Tensor input, int[] kernel, int[] stride, int[] padding, bool ceil_mode, bool counts_padding, int? divisor"
_RECURRENCE = "(Tensor gates, Tensor weights, Tensor? bias, Tensor hidden, Tensor? cell, bool is_reversed)"
_RECURRENCE_BACKWARD = (
    "(Tensor? of_outputs, Tensor? of_hidden, Tensor? of_cell, Tensor weights, Tensor saved, bool is_reversed)"
    " -> (Tensor, Tensor, Tensor)"
)
_ACTIVATION = "float low, float high, float slope"
_NEST = "int[] sizes, int[] strides, int[] integers, float[] floats, str error"
_SCHEMAS = (
    "update(Tensor(a!) parameter, Tensor gradient, Tensor(b!)? step, Tensor(c!)? first, Tensor(d!)? second,"
    " Tensor(e!)? third, Tensor settings, int rule) -> ()",
    "fill_bucket(Tensor(a!) bucket, Tensor[] parameters, int[] bounds, float scale) -> bool",
    "update_from_bucket(Tensor bucket, Tensor[] parameters, Tensor?[] state, int[] kinds, Tensor settings,"
    " bool keeps_gradients) -> ()",
    "matmul(Tensor left, Tensor right) -> Tensor",
    f"addmm{_ADDMM}",
    "addmm_(Tensor(a!) total, Tensor left, Tensor right, Scalar beta, Scalar alpha) -> Tensor(a!)",
    "pack(Tensor right) -> Tensor",
    "packed_floats(int rows, int columns) -> int",
    "packed_matmul(Tensor? bias, Tensor left, Tensor packed, int columns) -> Tensor",
    "onednn_matmul(Tensor left, Tensor right) -> Tensor",
    f"onednn_addmm{_ADDMM}",
    *(f"{name}{_CONVOLUTION}" for name in _CONVOLUTIONS),
    *(f"{name}_backward{_CONVOLUTION_BACKWARD}" for name in _CONVOLUTIONS),
    f"avg_pool2d({_POOL}) -> Tensor",
    f"avg_pool2d_backward(Tensor gradient, {_POOL}) -> Tensor",
    # Like PyTorch's own, it does not declare that it writes the running statistics, so their versions stay.
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,"
    f" Tensor? residual, float momentum, float eps, {_ACTIVATION}) -> (Tensor, Tensor, Tensor, Tensor)",
    "batch_norm_backward(Tensor gradient, Tensor input, Tensor mean, Tensor inverse_deviation, Tensor affine,"
    f" {_ACTIVATION}, bool wants_input) -> (Tensor, Tensor, Tensor)",
    f"group_norm(Tensor input, Tensor? weight, Tensor? bias, {_GROUPS}, float eps) -> (Tensor, Tensor, Tensor)",
    "group_norm_backward(Tensor gradient, Tensor input, Tensor mean, Tensor inverse_deviation, Tensor? weight,"
    f" {_GROUPS}, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    f"attention({_HEADS}, {_SCORES}) -> (Tensor, Tensor)",
    f"attention_backward(Tensor gradient, {_HEADS}, Tensor output, Tensor log_sums, {_SCORES})"
    " -> (Tensor, Tensor, Tensor)",
    f"dropout_attention({_HEADS}, {_DROPOUT}) -> Tensor",
    f"dropout_attention_backward(Tensor gradient, {_HEADS}, {_DROPOUT}) -> (Tensor, Tensor, Tensor)",
    *(f"{name}{_RECURRENCE} -> (Tensor, Tensor, Tensor, Tensor)" for name in ("lstm", "fused_lstm")),
    *(f"{name}{_RECURRENCE} -> (Tensor, Tensor, Tensor)" for name in ("gru", "fused_gru")),
    *(f"{name}_backward{_RECURRENCE_BACKWARD}" for name in ("lstm", "fused_lstm", "gru", "fused_gru")),
    "sum_over_edges(Tensor rows, Tensor? sources, Tensor? weights, Tensor targets, Tensor? start, int count,"
    " int gathering, int scattering) -> Tensor",
    "transposing_clone(Tensor source, MemoryFormat? layout) -> Tensor",
    "column_sum(Tensor source, int[]? dims, bool keeps_dims, ScalarType? dtype) -> Tensor",
    f"loop(Tensor[] read, Tensor(a!)[] written, str code, {_NEST}) -> Tensor[]",
    f"call_loop(Tensor[] read, Tensor(a!)[] written, int[] header, {_NEST}) -> ()",
    "bernoulli_(Tensor(a!) mask, float probability, Generator? generator) -> Tensor(a!)",
    "get_random_state() -> Tensor",
    "set_random_state(Tensor state) -> ()",
    "gate() -> ()",
    "raise_counter(Tensor counters, int slot, int value) -> ()",
    "await_counter(Tensor counters, int slot, int value, float seconds) -> bool",
    "require(Tensor condition, Tensor? shown, str error, str message) -> ()",
)


@cache
def declare() -> torch.library.Library:
    library = torch.library.Library("opweave", "FRAGMENT")
    for schema in _SCHEMAS:
        library.define(schema)
    return library
