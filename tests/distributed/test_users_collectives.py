"""The user's own collectives run as they are written, through every way in."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from job import succeed
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import FLOAT64

import opweave
from opweave import DataParallel, ModelParallel, Pipeline


def gathered(own):
    parts = [torch.zeros_like(own) for _ in range(2)]
    dist.all_gather(parts, own)
    parts[dist.get_rank()] = own
    return torch.cat(parts)


def reduced_in_place(own):
    for tensor in map(partial(dist.all_reduce, op=dist.ReduceOp.SUM), [own]):
        assert tensor is None
    return own


def reduced_meanwhile(own):
    work = dist.all_reduce(total := own.detach().clone(), async_op=True)
    doubled = own * 2
    work.wait()
    return doubled + total


def swapped(own):
    other, arrived = 1 - dist.get_rank(), torch.zeros_like(own)
    if other:
        dist.send(own.detach(), other)
        dist.recv(arrived, other)
    else:
        dist.recv(arrived, other)
        dist.send(own.detach(), other)
    transfers = [dist.P2POp(dist.isend, arrived * 2, other), dist.P2POp(dist.irecv, arrived, other)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return own + arrived


def by_objects_and_the_group(own):
    dist.all_gather_object(ranks := [None, None], dist.get_rank() + 1)
    dist.broadcast(first := own.detach().clone(), 0)
    dist.barrier()
    dist.group.WORLD.allreduce([total := first + own.detach()]).wait()
    return own * sum(ranks) + total


def by_functional_collectives(own):
    total = functional.all_reduce(own.detach(), "sum", dist.group.WORLD)
    operators = torch.ops._c10d_functional
    largest = operators.wait_tensor(operators.all_reduce(own.detach(), "max", dist.group.WORLD.group_name))
    return own * functional.wait_tensor(total) + largest


class SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        return own * 1

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.clone())
        return total


def for_a_metric_only(own):
    """Its backward function never runs in eager."""
    total = differentiable.all_reduce(own * 2)
    with_no_gradient = total.detach().mean()
    return own + with_no_gradient


@torch.library.custom_op("opweave_tests::summed", mutates_args=())
def summed(own: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := own.clone())
    return total


summed.register_fake(torch.empty_like)
summed.register_autograd(lambda ctx, gradient: summed(gradient))

COLLECTIVES = {
    "all_gather": gathered,
    "all_reduce": reduced_in_place,
    "async_op": reduced_meanwhile,
    "send and recv": swapped,
    "objects": by_objects_and_the_group,
    "functional": by_functional_collectives,
    "differentiable": lambda own: torch.cat(differentiable.all_gather(differentiable.all_reduce(own))),
    "backward only": SumGradients.apply,
    "metric": for_a_metric_only,
    "checkpoint": lambda own: checkpoint(lambda x: gathered(x.sin()).cos(), own, use_reentrant=False),
    "custom operator": summed,
}


def loss_with(collective, model, x):
    return F.cross_entropy(model[1](collective(model[0](x))).tanh()[:4], torch.arange(4) % 3)


def plain_step(model, optimizer, loss_fn, x):
    optimizer.zero_grad()
    (loss := loss_fn(model, x)).backward()
    optimizer.step()
    return loss.detach()


def with_averaging(model, optimizer, loss_fn):
    def average(*_):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.div_(2))

    optimizer.register_step_pre_hook(average)
    return plainly(model, optimizer, loss_fn)


def plainly(model, optimizer, loss_fn):
    return partial(plain_step, model, optimizer, loss_fn)


def compiled(model, optimizer, loss_fn):
    return opweave.compile(lambda x: plain_step(model, optimizer, loss_fn, x))


def under_the_backend(model, optimizer, loss_fn, **options):
    return plainly(model, optimizer, torch.compile(lambda *args: loss_fn(*args), backend="opweave", **options))


WAYS = {  # Each with what it must equal.
    "TrainStep": (opweave.TrainStep, plainly),
    "compile": (compiled, plainly),
    "backend": (under_the_backend, plainly),
    "DataParallel": (partial(opweave.TrainStep, parallel=DataParallel(), timeout_s=60), with_averaging),
}


def compare(ours, reference, collective, seed, calls=4):
    """Returns how many collectives each started on the default group, and our step."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, results, counts = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)).double(), [], []
    for make in (reference, ours):
        own, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        step = make(own, torch.optim.SGD(own.parameters(), 0.1), partial(loss_with, collective))
        before = dist.group.WORLD._get_sequence_number_for_group()
        losses = [step(torch.randn(4, 3, dtype=torch.float64, generator=generator)) for _ in range(calls)]
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
        if isinstance(step, opweave.TrainStep):
            step.close()
        results.append([losses, own.state_dict()])
    torch.testing.assert_close(*results, **FLOAT64)
    return counts, step


def start():
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")


def through_every_way(rank):
    start()
    for number, (name, collective) in enumerate(COLLECTIVES.items()):
        for way in WAYS if collective is gathered else [list(WAYS)[number % len(WAYS)]]:
            try:
                (expected, found), _ = compare(*WAYS[way], collective, rank)
                assert found == expected or way == "DataParallel"  # Whose reference also averages there.
            except Exception as error:
                error.add_note(f"{name}, through {way}")
                raise


def test_collectives_give_eagers_results_and_run_as_often():
    succeed(2, through_every_way)


def where_no_break_is_allowed(rank):
    start()
    with pytest.raises(opweave.OpweaveError, match=r"the collective all_gather\(\), at .*collectives.py"):
        compare(partial(opweave.TrainStep, strict=True), plainly, gathered, rank)
    whole = partial(under_the_backend, fullgraph=True)
    with pytest.warns(opweave.OpweaveWarning, match=r"the collective all_gather\(\)"):
        compare(whole, plainly, gathered, rank)

    for strategy, collective in ((Pipeline(1), gathered), (ModelParallel(), reduced_in_place), (Pipeline(1), summed)):
        split = partial(opweave.TrainStep, parallel=strategy, timeout_s=60)
        _, step = compare(split, plainly, lambda own, collective=collective: own + collective(own * 2).mean(), 0)
        assert "collective" in str(step.report().ran_eagerly)


def test_a_step_that_must_be_one_graph_names_the_collective():
    succeed(2, where_no_break_is_allowed)
