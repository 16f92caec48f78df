"""What a checkpoint must survive on several ranks."""

import contextlib

import pytest
import torch
from job import succeed
from safetensors.torch import save_file
from torch import nn

import opweave
from opweave import DataParallel, ModelParallel, Pipeline

BATCH = torch.linspace(-1, 1, 32, dtype=torch.float64).reshape(4, 8)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))).double()


def mean_square(model, x):
    return model(x).square().mean()


def adam_for(model):
    return torch.optim.Adam(model.parameters(), 0.1)


def trained_plainly(updates):
    optimizer = adam_for(model := network())
    for _ in range(updates):
        optimizer.zero_grad()
        mean_square(model, BATCH).backward()
        optimizer.step()
    return model


def assert_trained(model, updates):
    torch.testing.assert_close(list(model.parameters()), list(trained_plainly(updates).parameters()))


def with_own_state(model):
    """The model stores its last weight as a transposed copy, and the optimizer has state that is no parameter's."""

    def pack(_, state, *__):
        state["kernel"] = state.pop("3.0.weight").T.clone()

    def unpack(_, state, *__):
        state["3.0.weight"] = state.pop("kernel").T

    model.register_state_dict_post_hook(pack)
    model.register_load_state_dict_pre_hook(unpack)
    optimizer = adam_for(model)
    optimizer.notes = {1: torch.rand(2)}
    optimizer.register_state_dict_post_hook(lambda own, state: state | {"notes": own.notes})
    optimizer.register_load_state_dict_pre_hook(lambda own, state: setattr(own, "notes", state["notes"]))
    return model, optimizer


def resume_own_state(rank, strategy, folder):
    model, optimizer = with_own_state(network())
    with opweave.TrainStep(model, optimizer, mean_square, parallel=strategy) as step:
        step(BATCH)
        step.save_checkpoint(folder)
        notes, optimizer.notes = optimizer.notes, {1: torch.tensor(rank)}
        step(BATCH)
        with pytest.raises(opweave.OpweaveError, match="differ between the ranks"):
            step.save_checkpoint(folder)
        step.load_checkpoint(folder)
        torch.testing.assert_close(optimizer.notes, notes)
        step(BATCH)
    assert_trained(model, 2)


def survive_bad_loads(rank, strategy, folder):
    def refuse_on_rank_1(*_):
        if rank == 1:
            raise ValueError("not today")

    model = network()
    with opweave.TrainStep(model, adam_for(model), mean_square, parallel=strategy, accumulate=2) as step:
        step(BATCH), step(BATCH)
        for name in ("sound", "damaged"):
            step.save_checkpoint(folder / name)
        if rank == 1:
            file = next((folder / "damaged").rglob("__1_0.distcp"))
            file.write_bytes(file.read_bytes()[:-300] + bytes(300))
        for _ in range(3):
            step(BATCH)
        with pytest.raises(opweave.OpweaveError, match=r"__1_0\.distcp is damaged"):
            step.load_checkpoint(folder / "damaged")
        hook = model.register_load_state_dict_post_hook(refuse_on_rank_1)
        with hook, pytest.raises(opweave.OpweaveError, match="not today, on rank 1"):
            step.load_checkpoint(folder / "sound")
        step(BATCH)  # The accumulation goes on.
    assert_trained(model, 3)


def under_each_strategy(rank, function, folder):
    for number, strategy in enumerate([Pipeline(2), DataParallel(shard_optimizer=True)]):
        function(rank, strategy, folder / str(number))


@pytest.mark.parametrize("function", [resume_own_state, survive_bad_loads])
def test_ranks_that_hold_parts(function, tmp_path):
    succeed(2, under_each_strategy, function, tmp_path)


def resume_private_tensors(rank, folder):
    model = network()
    model.register_buffer("seen", torch.zeros(1))
    model._ddp_params_and_buffers_to_ignore = ["seen", "0.0.bias"]
    bias, optimizer = model[0][0].bias, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def fill(number):
        bias.data.fill_(number), model.seen.fill_(number)
        optimizer.state[bias]["momentum_buffer"] = torch.full_like(bias, number)

    with opweave.TrainStep(model, optimizer, mean_square, parallel=DataParallel()) as step:
        fill(rank + 1)
        step.save_checkpoint(folder)
        fill(0)
        step.load_checkpoint(folder)
        return torch.cat([bias, model.seen, optimizer.state[bias]["momentum_buffer"]]).unique().item()


def test_each_rank_gets_back_its_own_tensors_from_ddps_ignore_list(tmp_path):
    assert succeed(2, resume_private_tensors, tmp_path) == [1, 2]


def leave_before_saving(rank, folder):
    for strategy, error in ((Pipeline(2), None), (ModelParallel(), KeyboardInterrupt)):
        with torch.device("meta"):
            model = network()
        step = opweave.TrainStep(model, adam_for(model), mean_square, parallel=strategy, weights=folder)
        with contextlib.suppress(KeyboardInterrupt), step:
            step(BATCH), step(BATCH)
            if error:
                raise error
        step.save_checkpoint(folder / type(strategy).__name__)
        step.synchronize()
        assert_trained(model, 2)


def test_a_model_from_the_meta_device_is_saved_and_gathered_after_its_with_block(tmp_path):
    save_file(network().state_dict(), tmp_path / "model.safetensors")
    succeed(2, leave_before_saving, tmp_path)
    for name in ("Pipeline", "ModelParallel"):
        model = network(seed=1)
        with opweave.TrainStep(model, adam_for(model), mean_square) as step:
            step.load_checkpoint(tmp_path / name)
        assert_trained(model, 2)
        step.save_checkpoint(tmp_path / name)  # One process can do so too.


def leave_alone(rank, folder):
    with torch.device("meta"):
        model = network()
    step = opweave.TrainStep(model, adam_for(model), mean_square, parallel=Pipeline(2), weights=folder)
    with pytest.raises((opweave.OpweaveError, KeyError), match="no such batch"), step:
        if rank == 1:
            raise KeyError("no such batch")
        step.save_checkpoint(folder / "checkpoint")


def test_a_rank_that_leaves_alone_still_stops_the_others(tmp_path):
    save_file(network().state_dict(), tmp_path / "model.safetensors")
    succeed(2, leave_alone, tmp_path)
