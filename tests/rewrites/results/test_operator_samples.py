"""PyTorch's own samples of every operator that a rewrite or kernel touches, through the executor.

Each sample runs with each kernel in turn, in both layouts, plain and with NaN, infinity and outliers. The self-check is
left out of these runs, so it cannot hide a fault; it must find nothing to reject in them either.
"""

import functools
import itertools
import math
import random
from collections import Counter

import pytest
import torch
from recorded import record, run_in_order
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from opweave.capture import operators
from opweave.capture.record.recurrent import RECURRENT_LAYERS
from opweave.rewrites import known_layouts
from opweave.rewrites.kernels import has_onednn, kernels_for
from opweave.rewrites.loops import elementwise, stages
from opweave.rewrites.selfcheck.checker import SelfCheck
from opweave.rewrites.variants import REWRITES, rewritten

ACTIVATION_NAMES = "relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu elu mish threshold softplus"
LAYER_NAMES = """conv2d conv_transpose2d avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d batch_norm linear
    dropout prelu scaled_dot_product_attention interpolate.nearest interpolate.nearest-exact interpolate.bilinear
    conv1d conv_transpose1d max_pool1d avg_pool1d group_norm layer_norm rms_norm embedding mse_loss nll_loss
    cross_entropy binary_cross_entropy_with_logits"""
ELEMENTWISE_NAMES = """add sub rsub mul div neg pow exp tanh sigmoid maximum minimum reciprocal rsqrt sqrt abs floor
    log log1p expm1 sin cos erf clamp_min clamp_max addcmul addcdiv"""
OTHER_NAMES = """clone cat constant_pad_nd to mean sum amax where clamp mm bmm addmm matmul softmax log_softmax lt le gt
    ge eq ne logical_and logical_or logical_not masked_fill index_select full_like zeros_like ones_like new_zeros
    new_ones fill zero_"""
EDGE_NAMES = "index_add scatter_add index_put"
ELEMENTWISE = [*ELEMENTWISE_NAMES.split(), *(f"nn.functional.{name}" for name in ACTIVATION_NAMES.split())]
LAYERS = [f"nn.functional.{name}" for name in LAYER_NAMES.split()]
OPERATORS = [*ELEMENTWISE, *OTHER_NAMES.split(), *EDGE_NAMES.split(), *LAYERS]
SPECIAL_VALUES = [None, math.nan, math.inf, -math.inf, 1e4]
RESEEDING = {f"nn.functional.{name}": getattr(F, name) for name in ("dropout", "scaled_dot_product_attention")}
MOST_SAMPLES = 30  # Max pooling has thousands.
ran = Counter()


@pytest.fixture(scope="module")
def op_db():
    # Importing them would otherwise freeze torch.backends' flags for the tests that follow.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng(devices=[]):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def through_a_convolution(tensor):
    """It changes no value, but starts channels_last."""
    is_image = torch.is_tensor(tensor) and tensor.dim() in (3, 4) and tensor.numel()
    if not (is_image and tensor.dtype in (torch.float32, torch.float64)):
        return tensor
    convolve, channels = F.conv2d if tensor.dim() == 4 else F.conv1d, tensor.shape[1]
    return convolve(tensor, tensor.new_ones(channels, *[1] * (tensor.dim() - 1)), groups=channels)


def execute(program, turn, inputs):
    kernels = [choices[turn % len(choices)] for choices in map(kernels_for, program.instructions)]
    ran.update(f"{kernel.namespace}::{kernel._opname}" for kernel in kernels)
    ran.update(part for item in program.instructions if item.label for part in item.label.split("+"))
    ran.update(
        f"relaid {item.type}"
        for item in program.instructions
        if any(ref.buffer in program.relaid for ref in item.operands())
    )
    return run_in_order(program, inputs, kernels)


def assert_agrees(actual, expected, context):
    for number, (own, wanted) in enumerate(zip(actual, expected, strict=True)):
        wanted = wanted.detach()
        scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        close = torch.isclose(own, wanted, rtol=1e-4, atol=2e-5 * max(scale, 1), equal_nan=True)
        assert close.all(), f"{context}, result {number}: {own[~close][:4]} for {wanted[~close][:4]}"


def check(function, tensors, context):
    torch.manual_seed(0)
    if not (recorded := record(function, tensors)):
        return 0
    program, inputs, expected = recorded
    after = torch.get_rng_state()
    variant = rewritten(program, REWRITES).program
    if not variant.instructions:
        return 0
    for turn in range(max(map(len, map(kernels_for, variant.instructions)))):
        torch.manual_seed(0)
        assert_agrees(execute(variant, turn, inputs), expected, f"{context}, kernel {turn}")
        assert torch.equal(torch.get_rng_state(), after)
    self_check = SelfCheck(str)
    self_check.verify(program, REWRITES, inputs)
    assert not self_check.findings.rejected, context
    return 1


def with_special(tensor, value, generator):
    """In the first place half of the time, since kernels treat a first row apart."""
    changed = tensor.detach().clone()
    if value is not None and tensor.numel() and tensor.is_floating_point():
        is_first = generator.random() < 0.5
        changed[tuple(0 if is_first else generator.randrange(size) for size in tensor.shape)] = value
    return changed.requires_grad_(tensor.requires_grad)


def as_image(tensor):
    """Few samples of element-wise operators have four dimensions. Broadcasting stays as it was."""
    if not 0 < tensor.dim() < 4:
        return tensor
    image = tensor.detach()[(None,) * (3 - tensor.dim())]
    return torch.stack([image, -image], 1).requires_grad_(tensor.requires_grad)


def check_sample(op, arguments, context):
    """`arguments` are positional and by keyword. Returns how many of its forms could be recorded."""
    flat, layout = tree_flatten(arguments)
    places = [at for at, item in enumerate(flat) if torch.is_tensor(item)]
    generator, checked = random.Random(context), 0

    def function(around, *tensors):
        given = dict(zip(places, map(around, tensors), strict=True))
        args, kwargs = tree_unflatten([given.get(at, item) for at, item in enumerate(flat)], layout)
        return list(map(around, tree_flatten(op(*args, **kwargs))[0]))

    layouts = {"as given": lambda tensor: tensor}
    if any(flat[at].dim() in (3, 4) for at in places):
        layouts["channels_last"] = through_a_convolution
    values = SPECIAL_VALUES
    if "gelu" in context and arguments[1].get("approximate", "none") == "none":
        # Eager has no one answer: on some processors oneDNN's GELU of infinity is NaN, and every other kernel's is not.
        values = [value for value in values if value != math.inf]
    if "conv_transpose1d" in context:  # Some of eager's kernels multiply the padding by a NaN, and others skip it.
        values = [None, 1e4]
    if "attention" in context:  # Once a softmax is saturated, eager's gradient is its rounding times the huge value.
        values = [30.0 if value == 1e4 else value for value in values]
    for value, (name, around) in itertools.product(values, layouts.items()):
        tensors = [with_special(flat[at], value if at == places[0] else None, generator) for at in places]
        checked += check(functools.partial(function, around), tensors, f"{context} with {value}, {name}")
    return checked


@pytest.mark.parametrize("name", OPERATORS)
def test_every_sample_with_every_kernel(name, op_db):
    checked = 0
    for info in [info for info in op_db if name in (info.name, info.full_name)]:
        op = RESEEDING.get(name, info.op)
        samples = list(enumerate(info.sample_inputs("cpu", torch.float32, requires_grad=True)))
        for number, sample in random.Random(name).sample(samples, min(len(samples), MOST_SAMPLES)):
            arguments, context = ((sample.input, *sample.args), sample.kwargs), f"{info.full_name} #{number}"
            checked += check_sample(op, arguments, context)
            if name in ELEMENTWISE:
                checked += check_sample(op, tree_map_only(torch.Tensor, as_image, arguments), f"{context} as an image")
    assert checked >= 5


def leaf(*sizes):
    return torch.randn(sizes, requires_grad=True)


def normalised(x, weight, bias, *running):
    return F.batch_norm(x, *running, weight, bias, training=True), *running


ACTIVATIONS = {
    "relu": F.relu,
    "relu6": lambda x: F.relu6(x, inplace=True),
    "hardtanh": F.hardtanh,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(64, 2), (4, 16, 4, 4)])
def test_an_activation_over_whole_vectors_alone_and_after_batch_norm(name, sizes):
    activation, channels = ACTIVATIONS[name], sizes[1]
    check_sample(lambda x: activation(x * 2), ((leaf(*sizes),), {}), name)
    operands = leaf(*sizes), leaf(channels), leaf(channels), torch.zeros(channels), torch.ones(channels)
    check_sample(lambda *operands: activation(normalised(*operands)[0]), (operands, {}), f"batch_norm and {name}")


@pytest.mark.parametrize("first", [2e18, 1e4, math.inf])
@pytest.mark.parametrize("others", [torch.zeros, torch.randn])
def test_batch_norm_does_not_depend_on_its_first_row(first, others):
    x = others(512, 1)
    x[0] = first
    operands = [x, torch.ones(1), torch.zeros(1), torch.zeros(1), torch.ones(1)]
    exact = normalised(*(tensor.double() for tensor in operands))
    program, inputs, eagers = record(normalised, operands)
    ours = execute(rewritten(program, REWRITES).program, 0, inputs)
    torch.testing.assert_close(ours[1:], eagers[1:], rtol=2e-5, atol=0, equal_nan=True)
    if first < math.inf:
        own_error, eagers_error = ((found[0] - exact[0]).abs().max() for found in (ours, eagers))
        assert own_error <= 2 * eagers_error + 1e-6


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("scale", [(1.2, 1.0), (1.0, 1.004), 2, 2.1, (3, 1), 0.5, 7])
def test_upsampling_picks_eagers_pixels(mode, scale):
    check_sample(F.interpolate, ((leaf(1, 4, 4, 126),), {"scale_factor": scale, "mode": mode}), f"{mode} by {scale}")


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("padding", [1, 3])
def test_a_nan_in_the_gradient_reaches_the_weights_that_eagers_does(groups, padding):
    x, weight, corner = torch.randn(1, 4, 5, 5), leaf(4, 4 // groups, 3, 3), torch.ones(1, 4, *[3 + 2 * padding] * 2)
    corner[0, 1, 0, 0] = math.nan
    assert check(
        lambda x, weight, corner: F.conv2d(x, weight, None, 1, padding, 1, groups) * corner, [x, weight, corner], ""
    )


def overwritten(x, y):
    result = x * 2
    result[:, 1:3] = y[:, :2]
    return result


ON_IMAGES = {
    "powers": lambda x, y: x**2 + y**3 + x**1,
    "cat": lambda x, y: [torch.cat([x, y], dim) for dim in range(4)],
    "cat with an empty part": lambda x, y: torch.cat([x, y[:, :0], y], 1),
    "cat of two types": lambda x, y: torch.cat([x, y.double()], 1).float(),
    "a write to some channels": overwritten,
    "masks": lambda x, y: torch.where((x > 0) & ~(y > 0) | (x < -1), x, 2.0),
    "constants": lambda x, y: x * torch.full(x.shape, 3.0) + torch.zeros(5, 1, 1, 1, 1) + torch.ones(()),
    "a cast": lambda x, y: (x.double() + y).float(),
    "padding": lambda x, y: F.pad(x, (1, 0, 2, -1, 1, 1), value=3),
    "a 1 x 1 convolution": lambda x, y: F.conv2d(x, y.flatten()[: 2 * x.shape[1]].view(2, -1, 1, 1)),
    "pooling with ties": lambda x, y: (F.max_pool2d(x.relu(), 3, 2, 1), F.adaptive_max_pool2d(y.relu(), (2, 1))),
    "adaptive pooling": lambda x, y: F.adaptive_avg_pool2d(x, (2, 3)),
    "batch norm from its statistics": lambda x, y: F.batch_norm(
        x, y[0, :, 0, 0].detach(), y[0, :, 0, 0].detach().exp()
    ),
}


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.parametrize("sizes", [(2, 5, 4, 6), (1, 19, 1, 7), (3, 4, 2, 1)])
def test_what_the_samples_lack(name, sizes):
    assert check_sample(ON_IMAGES[name], ((leaf(*sizes), leaf(*sizes)), {}), name)


ON_SEQUENCES = {
    "cat": lambda x, y: [torch.cat([x, y], dim) for dim in (0, 1, 2, -1)],
    "a write to some channels": overwritten,
    "broadcasting": lambda x, y: x * y[0, :, :1] + y[0, 0] - y.sum(),
    "with an image": lambda x, y: x * y[:, None],
    "padding": lambda x, y: (F.pad(x, (2, 0)), F.pad(y, (0, -1, 1, 2), value=3)),
    "pooling as one image": lambda x, y: (F.max_pool2d(x, 2), F.avg_pool2d(y, 2)),
    "batch norm and relu": lambda x, y: (F.batch_norm(x, None, None, training=True) + y).relu(),
}


@pytest.mark.parametrize("name", ON_SEQUENCES)
@pytest.mark.parametrize("sizes", [(2, 5, 6), (1, 19, 7), (4, 4, 4)])
def test_sequences(name, sizes):
    assert check_sample(ON_SEQUENCES[name], ((leaf(*sizes), leaf(*sizes)), {}), name)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (1, 3)])
def test_convolutions_of_more_than_a_vector_of_channels(convolve, kernel):
    arguments = (leaf(2, 9, 7, 10), leaf(9, 9, *kernel), leaf(9)), {"padding": (kernel[0] // 2, 1)}
    assert check_sample(convolve, arguments, f"{kernel}")


def by_element(indices, like):
    return indices.view(-1, *[1] * (like.dim() - 1)).expand(-1, *like.shape[1:])


GATHERS = [
    lambda x, at: x.index_select(0, at),
    lambda x, at: x.gather(0, by_element(at, x)),
    lambda x, at: x[at],
]
SCATTERS = [
    lambda x, at, messages: torch.zeros_like(x).index_add_(0, at, messages),
    lambda x, at, messages: messages.new_zeros(x.shape).scatter_add_(0, by_element(at, x), messages),
    lambda x, at, messages: torch.zeros(x.shape).index_put_((at,), messages, accumulate=True),
    lambda x, at, messages: x.index_add(0, at, messages),
    lambda x, at, messages: torch.zeros(x.shape).add_(1).index_add_(0, at, messages),
    lambda x, at, messages: x.index_add(0, at, messages, alpha=2),
    lambda x, at, messages: (x.index_add(0, at, messages), messages),
]


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("scatter", SCATTERS)
@pytest.mark.parametrize(("row", "weight"), [((5,), (1,)), ((5,), (5,)), ((2, 9), (2, 1)), ((2, 9), (1, 1))])
def test_message_passing(gather, scatter, row, weight):
    def propagate(x, weights, edges):
        return scatter(x, edges[1], gather(x, edges[0]) * weights)

    assert check_sample(propagate, ((leaf(7, *row), leaf(30, *weight), torch.randint(7, (2, 30))), {}), "edges")


def test_rows_that_change_after_they_were_gathered():
    def propagate(x, edges):
        rows = x * 2
        messages = rows[edges[0]]
        rows.add_(1)
        return rows.index_add(0, edges[1], messages)

    assert check_sample(propagate, ((leaf(7, 5), torch.randint(7, (2, 30))), {}), "changed rows")


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("scatter", SCATTERS[:3])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("index", [-1, 7])
def test_an_index_out_of_range_does_what_it_does_in_eager(gather, scatter, end, index):
    def propagate(x, edges):
        return scatter(x, edges[1], gather(x, edges[0]))

    x, edges = torch.randn(7, 5), torch.randint(7, (2, 30))
    program = rewritten(record(propagate, [x, edges])[0], REWRITES).program
    assert len(program.instructions) == 1
    edges[end, 3] = index
    try:
        expected = propagate(x, edges)
    except (IndexError, RuntimeError):
        with pytest.raises(Exception, match=r"out of (range|bounds)"):
            execute(program, 0, [x, edges])
    else:
        assert_agrees(execute(program, 0, [x, edges]), [expected], "wrapped")


@pytest.mark.parametrize(("steps", "batch", "width"), [(1, 1, 1), (5, 3, 7), (4, 9, 19)])
@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "num_layers": 2}, {"batch_first": True}, {"bias": False}]
)
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 3)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(steps, batch, width, options, used, kind):
    layer = kind(4, width, **options)
    states = (layer.num_layers * (1 + layer.bidirectional), steps if layer.batch_first else batch, width)
    settings = layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first
    recur = RECURRENT_LAYERS[torch.lstm if kind is nn.LSTM else torch.gru]

    def layers(x, hidden, cell, *weights):
        outputs, *last = recur(x, (hidden, cell) if kind is nn.LSTM else hidden, weights, *settings)
        return (outputs, last[0], last[-1] * 2)[used]

    operands = leaf(steps, batch, 4), leaf(*states), leaf(*states), *layer.parameters()
    assert check_sample(layers, (operands, {}), "recurrence")


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_dropout(is_causal):
    heads = [leaf(2, 3, 19, 5) for _ in range(3)]
    assert check_sample(
        F.scaled_dot_product_attention, (heads, {"dropout_p": 0.3, "is_causal": is_causal}), "attention"
    )


def test_a_product_that_is_worth_generating_code_for():
    assert check_sample(F.linear, ((leaf(130, 129), leaf(131, 129), leaf(131)), {}), "large")


def test_a_large_bias_gradient():
    assert check_sample(F.linear, ((leaf(700, 3), leaf(50, 3), leaf(50)), {}), "bias")


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 300, 19), (30, 5, 70)])
def test_a_product_that_is_added_in_place(sizes):
    rows, depth, columns = sizes
    operands = leaf(depth, rows), leaf(depth, columns), leaf(rows, columns)
    assert check_sample(lambda left, right, start: (start * 2).addmm_(left.T, right), (operands, {}), "addmm_")


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "conv1d", "conv2d", "conv_transpose2d", "avg_pool2d"])
def test_the_samples_in_float64(name, op_db):
    (info,) = [info for info in op_db if info.full_name in (name, f"nn.functional.{name}")]
    samples = itertools.islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), MOST_SAMPLES)
    assert sum(check_sample(info.op, ((item.input, *item.args), item.kwargs), name) for item in samples)


def test_a_weight_that_many_steps_use():
    def cell(state, weight, bias):
        for _ in range(5):
            state = F.linear(state, weight, bias).tanh()
        return state

    check_sample(cell, ((leaf(2, 24), torch.randn(24, 24).div(5).requires_grad_(), leaf(24)), {}), "cell")


def test_the_samples_reach_every_kernel_and_rewritten_operator(request):
    """It must come last."""
    if request.config.option.keyword or "::" in " ".join(request.config.args):
        pytest.skip("it needs all the tests above")
    others = ("update", "gate", "require", "packed_floats", "get_random_state", "set_random_state")
    others += ("raise_counter", "await_counter", "fill_bucket", "call_loop")  # The tests across ranks use them.
    kernels = {schema.partition("(")[0] for schema in operators._SCHEMAS if not schema.startswith(others)}
    kernels = {name for name in kernels if has_onednn() or not name.startswith("onednn")}
    wanted = (
        {f"opweave::{name}" for name in kernels} | elementwise.NAMES | {op._opname for op in stages.OF_FLOAT_TENSORS}
    )
    wanted |= {f"relaid {name}" for name in (*known_layouts.LAYERS, *known_layouts.COPIES, *known_layouts.ACTIVATIONS)}
    assert wanted - {name.rstrip("_") for name in ran} - set(ran) == set()
