"""An operator that takes a changing number as a tensor gives the values and gradients that it does for the number."""

import math

import pytest
import torch
from torch.nn import functional as F

import opweave

ELEMENTS = [-2.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.0, 3.0, 1e30, math.inf, -math.inf, math.nan]
NUMBERS = [0.25, 0.75, 0.5, 2.0, 1.0, 0.0, -0.5, -1.0, 3.0, -2.0, 1e-30, 1e7]
FORMS = {
    "arithmetic": lambda x, v: (x + v, v - x, x * v, x / v, v / x, x.sub(x, alpha=v), x.div(v, rounding_mode="floor")),
    "scales": lambda x, v: (torch.addcmul(x, x, x, value=v), torch.addcdiv(x, x, x + 1, value=v)),
    "comparisons": lambda x, v: (x < v, v <= x, x == v, x.ne(v)),
    "a power": lambda x, v: ((x.clamp(min=-9) + 0) ** v,),  # For 0.5 eager takes roots, which differ at -inf and -0.
    "a base": lambda x, v: (v**x,),
    "limits": lambda x, v: (x.clamp(min=v), x.clamp(max=v), x.clamp(v, 1.0), x.clamp_min(v), x.clamp_max(v)),
    "choices": lambda x, v: (torch.where(x > 0, x, v), x.masked_fill(x > 0, v), x.clone().fill_(v), x.lerp(x * 2, v)),
    "fills": lambda x, v: (torch.full_like(x, v), x.new_full((2,), v), torch.tensor(v), F.relu(x) * torch.full((), v)),
}


def with_gradients(form, x, number):
    x, results = x.clone().requires_grad_(), []
    for position in range(len(form(x.detach(), number))):
        x.grad, result = None, form(x, number)[position]
        if result.requires_grad:
            result.sum().backward()
        results.append((result.detach(), x.grad))
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients_at_ties_and_extremes(name, dtype):
    x, form = torch.tensor(ELEMENTS, dtype=dtype), FORMS[name]
    compiled = opweave.compile(lambda number: with_gradients(form, x, number), strict=True)
    for number in NUMBERS:
        expected = with_gradients(form, x, number)
        torch.testing.assert_close(compiled(number), expected, equal_nan=True, msg=lambda text: f"{number}: {text}")  # noqa: B023
    assert compiled.report().to_dict()["hit_rate"] > 0.6


def test_a_tensor_of_a_number_beyond_float32_is_infinite():
    compiled = opweave.compile(lambda number: torch.tensor(number) * 2, strict=True)
    results = [compiled(number).item() for number in (3.0, 0.25, 1.25, 1e300, 1e300, 1e300, 2.0)]
    assert results == [6, 0.5, 2.5, math.inf, math.inf, math.inf, 4]
