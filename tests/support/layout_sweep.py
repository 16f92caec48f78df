"""Runs random layers, and repeats in channels_last each of their operators that known_layouts.py admits.

It belongs in a process of its own, since a kernel may crash: `python layout_sweep.py FIRST_SEED COUNT`.
The layers go well beyond the list. Their operands are small whole numbers, so that sums are exact and ties abound.
"""

import faulthandler
import json
import random
import sys
from collections import Counter

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opweave.capture.schemas import schema_of
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.known_layouts import REDUCTIONS, family_of, works_in_channels_last

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2**-6, torch.bfloat16: 2**-3}
CHANNELS = [1, 2, 3, 7, 8, 12, 16, 17, 24, 32, 40, 64]
LENGTHS = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 29]


def whole_numbers(*sizes, dtype):
    return torch.randint(-2, 3, sizes).to(dtype).requires_grad_()


def in_channels_last(tensor, spare_channels):
    """With spare channels it is a slice, as a concatenation's gradient is."""
    if tensor.dim() != 4:
        return tensor.clone()
    batch, channels, *pixels = tensor.shape
    return tensor.new_zeros(batch, *pixels, channels + spare_channels).movedim(-1, 1)[:, :channels].copy_(tensor)


class InBothLayouts(TorchDispatchMode):
    def __init__(self, generator, dtype, tried):
        super().__init__()
        self.generator, self.tolerance, self.tried = generator, TOLERANCES[dtype], tried

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, schema_of(op)
        later = zip(schema.names[len(args) :], schema.defaults[len(args) :], strict=True)
        every = (*args, *(kwargs.get(name, default) for name, default in later))
        instruction = Instruction(op, tree_map_only(torch.Tensor, lambda tensor: Ref.like(tensor, 0), every))
        name, has_images = family_of(instruction), any(len(ref.sizes) == 4 for ref in instruction.operands())
        if not has_images or not (name in REDUCTIONS or works_in_channels_last(instruction)):
            return op(*args, **kwargs)
        spare_channels = 0 if name == "convolution" else self.generator.choice([0, 3])
        moved = list(tree_map_only(torch.Tensor, lambda tensor: in_channels_last(tensor, spare_channels), args))
        if name == "convolution":
            filters = schema.names.index("weight")
            moved[filters] = args[filters]
        expected = op(*args, **kwargs)
        for own, wanted in zip(tree_leaves(op(*moved, **kwargs)), tree_leaves(expected), strict=True):
            if wanted is not None and wanted.numel():
                scale = max(float(wanted.double().nan_to_num(0, 0, 0).abs().max()), 1)
                limit = self.tolerance * scale if wanted.is_floating_point() else 0
                torch.testing.assert_close(own, wanted, rtol=0, atol=limit, equal_nan=True)
        self.tried[name] += 1
        return expected


def random_axis(generator):
    """Pixels, taps, stride, padding and dilation."""
    taps, dilation = generator.choice([1, 1, 2, 3, 3, 3, 4, 5, 7]), generator.choice([1, 1, 1, 1, 1, 2, 3, 6])
    reach = dilation * (taps - 1)
    padding = generator.choice([0, reach // 2, reach // 2, reach, generator.randint(0, 4)])
    stride = generator.choice([1, 1, 1, 2, 2, 3, taps])
    return max(generator.choice(LENGTHS), reach - 2 * padding + 1), taps, stride, padding, dilation


def long_axis(generator):
    """As for sound, or for patches of an image."""
    if generator.random() < 0.5:
        dilation, taps = 2 ** generator.randint(1, 9), generator.randint(2, 3)
        return generator.randint(1, 2 * dilation), taps, 1, dilation * (taps - 1), dilation
    taps = generator.randint(8, 34)
    return taps + generator.randint(0, 40), taps, generator.randint(1, taps), generator.choice([0, taps // 2]), 1


def convolution(generator, dtype):
    across = long_axis(generator) if generator.random() < 0.1 else random_axis(generator)
    choices = [(1, 1, 1, 0, 1), random_axis(generator)]
    if across[0] < 50:
        choices.append(across)
    pixels, taps, stride, padding, dilation = zip(generator.choice(choices), across, strict=True)
    is_large = taps[1] > 7 or pixels[1] > 50
    groups = generator.choice([1, 2] if is_large else [1, 1, 1, 1, 2, 3, 8, 19, 32])
    is_narrow = is_large or groups > 3
    batch = generator.choice([1, 2] if is_large else [1, 2, 5, 16])
    inputs, outputs = generator.choices([1, 1, 1, 2, 4] if is_narrow else CHANNELS, k=2)
    x = whole_numbers(batch, inputs * groups, *pixels, dtype=dtype)
    x.requires_grad_(generator.random() < 0.8)
    bias = whole_numbers(outputs * groups, dtype=dtype) if generator.random() < 0.5 else None
    if taps[1] > 17 or generator.random() < 0.8:
        weight = whole_numbers(outputs * groups, inputs, *taps, dtype=dtype)
        return f"{x.shape} {weight.shape} {stride} {padding} {dilation}", lambda: F.conv2d(
            x, weight, bias, stride, padding, dilation, groups
        )
    weight = whole_numbers(inputs * groups, outputs, *taps, dtype=dtype)
    axes = zip(pixels, taps, stride, padding, strict=True)
    padding = [min(own, ((length - 1) * step + size - 1) // 2) for length, size, step, own in axes]
    extra = [generator.randrange(step) for step in stride]
    return (
        f"transposed {x.shape} {weight.shape} {stride} {padding} {extra} {dilation}",
        lambda: F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation),
    )


def other_layers(generator, dtype):
    sizes = (generator.choice([2, 5]), generator.choice(CHANNELS), *generator.choices(LENGTHS, k=2))
    x, weight, bias = (whole_numbers(*own, dtype=dtype) for own in (sizes, sizes[1:2], sizes[1:2]))
    taps = [generator.randint(1, min(size + 1, 5)) for size in sizes[2:]]
    stride = [generator.randint(1, 3) for _ in taps]
    padding = [generator.randint(own > size, own // 2) for own, size in zip(taps, sizes[2:], strict=True)]
    ceil_mode, counts_padding, aligns_corners, is_training = (generator.random() < 0.5 for _ in range(4))
    pooled, scale = generator.choices(LENGTHS[:-3], k=2), generator.choices([1, 2, 2, 3, 1.5], k=2)
    reduced = generator.sample(range(4), generator.randint(1, 4))
    running = torch.zeros(sizes[1], dtype=dtype), torch.ones(sizes[1], dtype=dtype)
    return f"{sizes} {taps} {stride} {padding} {pooled} {scale} {reduced}", lambda: [
        F.max_pool2d(x, taps, stride, padding, 1, ceil_mode),
        F.avg_pool2d(x, taps, stride, padding, ceil_mode, counts_padding),
        F.adaptive_avg_pool2d(x, pooled),
        F.adaptive_max_pool2d(x, pooled),
        F.interpolate(x, scale_factor=scale),
        F.interpolate(x, scale_factor=scale, mode="bilinear", align_corners=aligns_corners),
        F.batch_norm(x, *running, weight, bias, is_training),
        *(reduce(x, reduced) for reduce in (torch.mean, torch.sum, torch.amax)),
        F.pad(x, padding * 2, value=3),
        *(torch.cat([x, x], dim) for dim in range(4)),
    ]


UNARY = """neg reciprocal sqrt rsqrt exp expm1 log log1p sin cos erf tanh sigmoid abs sgn sign round floor ceil isnan
    nan_to_num logical_not clone"""
BINARY = "add sub rsub mul div pow maximum minimum eq ne lt le gt ge logical_and logical_or clamp clamp_min clamp_max"
ACTIVATIONS = "relu leaky_relu hardtanh hardswish hardsigmoid silu gelu elu mish softplus"


def elementwise(generator, dtype):
    sizes = (generator.choice([1, 3]), generator.choice(CHANNELS[:8]), *generator.choices(LENGTHS[:8], k=2))
    x = whole_numbers(*sizes, dtype=dtype)
    y = whole_numbers(*(generator.choice([1, size, size]) for size in sizes), dtype=dtype)
    return f"{x.shape} {y.shape}", lambda: [
        *(getattr(torch, name)(x) for name in UNARY.split()),
        *(getattr(torch, name)(x, y) for name in BINARY.split()),
        *(getattr(F, name)(x) for name in ACTIVATIONS.split()),
        *(function(x, y, y) for function in (torch.addcmul, torch.addcdiv, torch.lerp)),
        F.threshold(x, 1, 5),
        1 - x,
        torch.where((x > 0) & (y > 0) | ~(x < y), x, y).masked_fill(y == 0, 7),
        x.double().clone().copy_(y),
        x.float(),
    ]


def sweep(seeds):
    """Returns how often each operator was tried. Standard error names each layer before it runs."""
    tried = Counter()
    for seed in seeds:
        generator = random.Random(seed)
        torch.manual_seed(seed)
        torch.set_num_threads(generator.randint(1, 3))
        (make,) = generator.choices([convolution, other_layers, elementwise], [85, 13, 2])
        (dtype,) = generator.choices(list(TOLERANCES), [1, 7, 1, 1])
        shapes, layer = make(generator, dtype)
        print(f"seed {seed}: {make.__name__} {dtype} {shapes}", file=sys.stderr, flush=True)
        with InBothLayouts(generator, dtype, tried):
            for output in tree_leaves(layer()):
                if output.requires_grad:
                    output.backward(whole_numbers(*output.shape, dtype=output.dtype).detach())
    return tried


if __name__ == "__main__":
    faulthandler.enable()
    first, count = map(int, sys.argv[1:])
    print(json.dumps(sweep(range(first, first + count))))
