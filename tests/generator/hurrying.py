"""Lets a step settle on its second call, so that a short program reaches the path of settled calls."""

import contextlib
import re
from unittest import mock

from opweave.core.costs import Costs
from opweave.planners.serial import plan_serial
from opweave.search.request import Verdict
from opweave.search.trial import Trial

_ONE_IN = 3


def hurried_for(source):
    """A context, which does nothing for most seeds. Shrinking keeps the seed."""
    seed = re.search(r"torch\.manual_seed\((\d+)\)", source)
    if seed is None or int(seed[1]) % _ONE_IN:
        return contextlib.nullcontext()
    return mock.patch.multiple("opweave.search.tuner", load_verdict=_made_up_verdict, save_verdict=lambda *_: None)


def _made_up_verdict(_, request):
    """The rewritten program with our own kernels, as if it had beaten eager in an earlier run."""
    variant = len(request.graphs) - 1
    ops = request.graphs[variant].ops
    costs, kernels = Costs(tuple({1: op.estimate_s} for op in ops)), tuple(op.kernels - 1 for op in ops)
    trial = Trial(plan_serial(request.problem(variant, costs)), variant, kernels, kernels)
    return Verdict((trial,), costs, step_s=1e-6, profiled_s=1e-6, is_refined=True, raced_s=(1e-6, 1.0))
