"""What a script does to its model and optimizer between calls has the effect that it has under DDP, or is refused."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from job import succeed
from scripts import Plain, Script, adam, at, compare, layers, mean_square, train
from torch import nn
from torch.optim.swa_utils import AveragedModel
from twins import FLOAT64

import opweave
from opweave import DataParallel, OpweaveError, ParameterServer, Pipeline

SHARDED, DEFERRED = DataParallel(shard_optimizer=True), DataParallel(defer_updates=True)


def restart(script):
    script.optimizer.state.clear()


def forget_the_head(script):
    del script.optimizer.state[script.model[2].weight]
    script.optimizer.state[script.model[2].bias].clear()


def halve_the_moments(script):
    for state in script.optimizer.state.values():
        state["exp_avg"].mul_(0.5)


def add_a_hook(script):
    def clip(*_):
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.01)

    script.optimizer.register_step_pre_hook(clip)


def with_a_hook(model):
    add_a_hook(script := Script(model, torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)))
    return script.optimizer


class Clipping(torch.optim.SGD):
    """It looks across parameters only when the gradients are large."""

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        super().step()


class Signs(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad = parameter.grad / parameter.grad.norm()
        super().step()


def scheduled(kind):
    def make(model):
        optimizer = kind(model.parameters(), 0.1, momentum=0.5)
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # It wraps step().
        return optimizer

    return make


def optimizers_under(rank, strategy, words):
    dist.init_process_group("gloo")
    assert not compare(strategy, at(after_1=restart, after_2=halve_the_moments, after_3=forget_the_head))
    assert not compare(strategy, optimizer=scheduled(Signs), calls=2)
    assert words in compare(strategy, optimizer=scheduled(Clipping), calls=2)
    assert "step hooks" in compare(strategy, optimizer=with_a_hook, calls=2)
    assert "step hooks" in compare(strategy, at(after_1=add_a_hook), clip_grad_norm=5.0)
    with pytest.raises(OpweaveError, match="Clipping looks across parameters"):
        opweave.TrainStep(model := layers(), scheduled(Clipping)(model), mean_square, parallel=strategy, strict=True)(
            torch.ones(2, 4)
        )


@pytest.mark.parametrize(
    ("strategy", "words"),
    [(SHARDED, "every rank keeps all of its state"), (Pipeline(2), "every rank trains the whole model")],
    ids=["sharded", "pipeline"],
)
def test_an_optimizer_that_is_spread_follows_hooks_restarts_and_its_own_arithmetic(strategy, words):
    succeed(2, optimizers_under, strategy, words)


def grow(script):
    script.model.append(layer := nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()).double())
    layer[1].running_mean.normal_()
    script.optimizer.add_param_group({"params": layer.parameters()})


def replace_the_head(script):
    for parameter in script.model[2].parameters():
        del script.optimizer.state[parameter]
    script.model[2] = nn.Linear(6, 4).double()
    script.optimizer.param_groups[0]["params"] = [*script.model[0].parameters(), *script.model[2].parameters()]


def add_a_frozen_layer(script):
    script.model.insert(3, nn.Linear(4, 4).double().requires_grad_(False))


def widen_in_place(script):
    script.step.synchronize()
    for parameter in script.model[2].parameters():
        del script.optimizer.state[parameter]
        parameter.data, parameter.grad = torch.cat([parameter.data, torch.randn_like(parameter)]), None


def transpose_memory(script):
    script.model[0].weight.data = script.model[0].weight.data.t().contiguous().t()


def without_the_head(model):
    return adam(model[0])


def read_other_gradient(script):
    return script.model[2].weight.grad.clone()


def changing_layers(rank):
    dist.init_process_group("gloo")
    surgery = at(after_0=replace_the_head, after_1=grow, after_2=add_a_frozen_layer)
    for strategy in (DEFERRED, SHARDED, Pipeline(1)):
        assert not compare(strategy, surgery, calls=4)
    compare(DataParallel(), at(after_1=widen_in_place), calls=3)
    compare(SHARDED, at(after_1=transpose_memory, after_2=read_other_gradient), optimizer=without_the_head, calls=3)
    with pytest.raises(OpweaveError, match="Every rank must make the same changes"):
        compare(DataParallel(), at(after_0=grow) if rank else at())


def test_layers_that_are_added_or_replaced_start_from_rank_0s():
    succeed(2, changing_layers)


def freezing_during_accumulation(rank):
    dist.init_process_group("gloo")
    for strategy in (DataParallel(), SHARDED, DEFERRED, Pipeline(1, replicas=2)):
        torch.manual_seed(0)
        reference = copy.deepcopy(model := layers().double())
        optimizer, generator = adam(reference), torch.Generator().manual_seed(rank)
        with opweave.TrainStep(model, adam(model), mean_square, parallel=strategy, accumulate=3, timeout_s=60) as step:
            for call in range(12):
                for each in (model, reference):
                    each[2].bias.requires_grad_(call not in (5, 6, 8, 9, 10, 11))
                step(x := torch.randn(4, 4, dtype=torch.float64, generator=generator))
                (mean_square(reference, x) / 6).backward()
                if call % 3 == 2:
                    for gradient in [item.grad for item in reference.parameters() if item.grad is not None]:
                        dist.all_reduce(gradient)
                    optimizer.step()
                    optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), **FLOAT64)


def test_a_weight_that_is_frozen_during_an_accumulation_is_still_averaged():
    succeed(2, freezing_during_accumulation)


def normalised():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def validate(script):
    script.model.eval()
    loss = script.step.evaluate(torch.ones(2, 4, dtype=torch.float64))
    script.model.train()
    return loss


def shift_on_rank_0(script):
    script.step.synchronize()
    if dist.get_rank() == 0:
        script.model[1].running_mean = script.model[1].running_mean + 1


def validate_after_a_reset(script):
    script.model[1].reset_running_stats()
    return validate(script)


def with_own_tensors():
    model = normalised()
    model[2] = nn.Linear(4, 4 + dist.get_rank())
    model._ddp_params_and_buffers_to_ignore = ["2.weight", "2.bias", "1.running_mean"]
    return model


def buffers_and_own_tensors(rank):
    dist.init_process_group("gloo")
    script = at(after_0=validate, after_1=shift_on_rank_0, after_2=validate, after_3=validate_after_a_reset)
    for strategy in (DataParallel(), DEFERRED):
        compare(strategy, script, normalised)
    compare(SHARDED, at(after_1=validate), with_own_tensors, calls=3, clip_grad_norm=100.0)
    compare(DEFERRED, at(after_1=validate), with_own_tensors, calls=3)
    with pytest.raises(OpweaveError, match="running_mean is in the model's _ddp_params_and_buffers_to_ignore"):
        compare(Pipeline(2), model=with_own_tensors)

    script, losses = Script(model := normalised().double(), adam(model)), []
    with opweave.TrainStep(model, script.optimizer, mean_square, parallel=DataParallel(), timeout_s=60) as script.step:
        script.step(torch.randn(4, 4, dtype=torch.float64) + rank)
        for turn in (1, 0):  # Each evaluates while the other waits.
            if turn == rank:
                losses.append(validate(script).item())
            dist.barrier()
    return losses


def test_evaluation_has_rank_0s_buffers_and_a_ranks_own_tensors_stay_its_own():
    first, second = succeed(2, buffers_and_own_tensors)
    assert first == second


def weighted(model, x, weights, names, extra):
    scales = torch.tensor(weights) * torch.tensor([len(name) for name in names]) * torch.as_tensor(extra["array"])
    return (model(x).square().mean(1) * scales).mean() * sum(extra["constant"])


def drawing(model, x):
    return mean_square(model, x * random.random() * np.random.rand())


def in_a_pipeline(rank):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for loss_fn, microbatches in ((weighted, 2), (drawing, 1)):
        torch.manual_seed(0)
        model, results = layers().double(), []
        for own in (copy.deepcopy(model), model):
            ours = partial(opweave.TrainStep, parallel=Pipeline(microbatches))
            step = (ours if own is model else partial(Plain, group=None))(own, adam(own), loss_fn)
            random.seed(rank * (own is model))
            np.random.seed(rank * (own is model))
            for size in (6, 4):  # The constant is as long as the second batch.
                extra = {"array": np.arange(size) / 2, "constant": [1, 2, 3, 4]}
                rest = [[2.0 + row for row in range(size)], ("a", "bb", "ccc", "d", "ee", "f")[:size], extra]
                results.append(step(torch.arange(size * 4.0).double().view(-1, 4), *rest * (loss_fn is weighted)))
            step.close()
            results.append(own.state_dict())
        torch.testing.assert_close(results[:3], results[3:], **FLOAT64)

    average, x = AveragedModel(model), torch.ones(4, 4, dtype=torch.float64)
    step = opweave.TrainStep(model, adam(model), mean_square, parallel=Pipeline(2, "1f1b"))
    for _ in range(6):
        step(x)
    assert any(parameter.isnan().all() for parameter in model.parameters())
    by_hand = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for use in (
        lambda: average.update_parameters(model),
        lambda: [0.9 * kept + 0.1 * item.data for kept, item in zip(by_hand, model.parameters(), strict=True)],
        lambda: copy.deepcopy(list(model.parameters())),
    ):
        with pytest.raises(OpweaveError, match=r"synchronize\(\) on every rank"):
            use()
    step.synchronize()
    average.update_parameters(model)
    torch.testing.assert_close(average.module.state_dict(), model.state_dict())
    with pytest.raises(OpweaveError, match="given different batches"):
        step(x + rank)
    with pytest.raises(OpweaveError, match="cannot tell whether the argument 1, a tuple"):
        opweave.TrainStep(model, adam(model), mean_square, parallel=Pipeline(2))(x, (1, 2, 3, 4))


def test_a_pipeline_splits_lists_keeps_its_ranks_alike_and_lets_no_absent_weight_be_copied():
    succeed(2, in_a_pipeline)


def read_a_weight(script):
    return script.model[0].weight.detach().clone()


def with_servers(rank):
    dist.init_process_group("gloo")
    workers = dist.new_group([2, 3])
    script = at(after_0=read_a_weight, after_1=restart, after_2=forget_the_head, after_4=restart)
    assert not compare(ParameterServer(2, False), script, group=workers, clip_grad_norm=0.1)
    for optimizer in (scheduled(Clipping), with_a_hook):
        said = compare(ParameterServer(2, False), optimizer=optimizer, group=workers, calls=2)
        assert "the first server holds them all" in said


def test_servers_clip_the_mean_restart_and_keep_together_what_an_optimizer_must_see():
    succeed(4, with_servers)


def clamp_through_data(script):
    script.model[0].weight.data.clamp_(-0.1, 0.1)


def clamping(model, x):
    model[2].weight.data.clamp_(-0.1, 0.1)
    return mean_square(model, x)


def reducing(model, x):
    dist.all_reduce(x)
    return mean_square(model, x)


def misusing_a_server(rank):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for between, loss_fn, words in (
        (at(after_5=clamp_through_data), mean_square, "0.weight was changed on a worker"),
        (at(), clamping, "2.weight was changed on a worker"),
        (at(after_0=halve_the_moments), mean_square, "state for 0.weight was changed on a worker"),
        (at(after_0=add_a_hook), mean_square, "step hooks"),
        (at(after_0=add_a_frozen_layer), mean_square, "added or replaced"),
        (at(), reducing, "collective on the default process group"),
    ):
        ours = partial(opweave.TrainStep, loss_fn=loss_fn, parallel=ParameterServer(), timeout_s=60)
        with pytest.raises(OpweaveError, match=words):
            train(ours, between, layers, adam, 0, 7)


def test_what_the_servers_would_undo_or_never_join_is_refused():
    succeed(2, misusing_a_server)
