"""What each strategy promises besides its results."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from job import succeed
from networks import Convolutional, PartlyUsed, Reference, Tied, Training, classify
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import FLOAT64, Lambda

import opweave
from opweave import DataParallel, ModelParallel, Pipeline


def start(model, strategy, loss_fn=classify, strict=True, threads=None, **options):
    dist.is_initialized() or dist.init_process_group("gloo")
    ours = Training(model.double())
    microbatches = None if isinstance(strategy, DataParallel) else getattr(strategy, "microbatches", 1)
    reference = Reference(ours.model, microbatches, loss_fn=loss_fn, **options)
    step = opweave.TrainStep(
        model, ours.optimizer, loss_fn, parallel=strategy, strict=strict, threads=threads, **options
    )

    def both(*batch):
        torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
        step.updated and ours.scheduler.step()

    return ours, reference, step, both


def deferring(rank):
    ours, reference, step, both = start(Convolutional(), DataParallel(defer_updates=True), threads=2)
    generator, weight = torch.Generator().manual_seed(rank), ours.model.head.weight
    memory = weight.detach()  # Reading this is no use of the model.
    while not step.settled:
        both(*ours.model.batch(4, generator))
    uses = (
        lambda: ours.model.head(torch.zeros(4, dtype=torch.float64)),
        ours.model.blocks.state_dict,
        ours.optimizer.state_dict,
        lambda: copy.deepcopy(ours.model),
        lambda: weight * 2,
        lambda: weight.grad,
        lambda: copy.deepcopy(weight),
        lambda: ours.optimizer.state[weight],
        lambda: torch.compile(lambda: weight * 2, backend="eager")(),
        lambda: torch.compile(ours.model.head, backend="eager")(torch.zeros(4, dtype=torch.float64)),
    )
    for use in uses:
        both(*ours.model.batch(4, generator))
        assert not torch.allclose(memory, reference.model.head.weight, **FLOAT64), "nothing was deferred"
        if rank == 0:
            use()
            torch.testing.assert_close(memory, reference.model.head.weight)
            torch.testing.assert_close(weight.grad, reference.model.head.weight.grad)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
    for call in range(12):  # New shapes, at different times on each rank; then fewer weights.
        if call == 8:
            for model in (ours.model, reference.model):
                model.stem.requires_grad_(False)
            reference.wrapped = type(reference.wrapped)(reference.model, broadcast_buffers=True, init_sync=False)
        both(*ours.model.batch(4, generator, length=5 + (call * (rank + 1)) % 3))
    step.close()
    ours.assert_equals(reference)
    assert "forward" not in vars(ours.model.head)


def test_deferred_updates_are_finished_by_any_use_on_one_rank_alone():
    succeed(2, deferring)


def changing_buffers(rank):
    model = Lambda(lambda self, x: self.layer(x) * self.scale, layer=nn.Linear(7, 7))
    model.register_buffer("scale", torch.ones((), dtype=torch.float64))
    ours, reference, step, both = start(model, DataParallel(defer_updates=True))
    generator = torch.Generator().manual_seed(rank)
    for call in range(24):
        if call == 21:
            step.synchronize()
        if call in (2, 19) or (call == 21 and rank == 0):
            for twin in (ours.model, reference.model):
                twin.scale.data.fill_(call / 10 + rank)
        both(*PartlyUsed.batch(model, 4, generator))
    model.scale += rank
    with pytest.raises(opweave.OpweaveError, match="only one changed a buffer"):
        step(*PartlyUsed.batch(model, 4, generator))


def test_buffers_that_were_sent_ahead_never_hide_a_later_change():
    succeed(2, changing_buffers)


def uncapturable(model, inputs, targets):
    hidden = model(inputs)
    return F.cross_entropy(hidden * (2.0 if hidden.sum().item() > 0 else 0.5), targets)


def falling_back(rank):
    warnings.simplefilter("ignore", opweave.OpweaveWarning)
    for strategy in (DataParallel(defer_updates=True), Pipeline(2)):
        ours, reference, step, both = start(Tied(), strategy, uncapturable, strict=False)
        generator = torch.Generator().manual_seed(rank * isinstance(strategy, DataParallel))
        for _ in range(8):
            both(*ours.model.batch(4, generator))
        assert step.report().to_dict()["ran_eagerly"]
        step.close()
        ours.assert_equals(reference)


def test_a_step_that_cannot_be_captured_still_trains_correctly():
    succeed(2, falling_back)


def flushing(rank):
    for strategy in (DataParallel(defer_updates=True), Pipeline(2)):
        ours, reference, step, _ = start(Tied(), strategy)
        step.close()
        step = opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=strategy, accumulate=3)
        batch = ours.model.batch(4, torch.Generator().manual_seed(rank * isinstance(strategy, DataParallel)))
        for _ in range(3):
            step(*batch)
            step.synchronize()
            step(*batch)
            step.flush()
            ours.scheduler.step()
            reference(*batch)
        step.close()
        ours.assert_equals(reference)


def test_flush_and_synchronize_work_midway_through_accumulating():
    succeed(2, flushing)


def sharding(rank):
    ours, reference, step, both = start(PartlyUsed(), Pipeline(4, "1f1b"))
    generator = torch.Generator().manual_seed(0)
    for size in (8, 8, 8, 5, 2, 1, 8):  # Uneven; fewer samples than micro-batches; fewer micro-batches than stages.
        both(*ours.model.batch(size, generator))
    weights = [layer.weight for layer in ours.model.layers]
    held = [weight.untyped_storage().nbytes() == weight.nbytes for weight in weights]
    assert (
        [weight.grad is not None for weight in weights]
        == [weight in ours.optimizer.state for weight in weights]
        == held
    )
    for use in (ours.model.state_dict, ours.optimizer.state_dict, lambda: ours.model(torch.zeros(7))):
        with pytest.raises(opweave.OpweaveError, match=r"call synchronize\(\) on every rank"):
            use()
    assert "stage 1" in str(step.report())
    assert all(f"rank {number}&quot;" in step.report()._repr_html_() for number in range(2))
    step.synchronize()
    ours.assert_equals(reference)
    step.close()
    return held


def test_a_pipeline_rank_holds_its_own_layers_only():
    held = succeed(3, sharding)
    assert [sum(column) for column in zip(*held, strict=True)] == [1] * 5
    assert all(map(any, held))


def shifted(self, hidden):
    for layer, shift in zip(self.layers, self.shifts, strict=True):
        hidden = layer(hidden) + shift
    return hidden


def reusing_gradients(rank):
    """With one row, a shift's gradient is the very tensor that its layer's postponed weight gradient reads."""
    layers, shifts = [nn.Linear(7, 7) for _ in range(4)], [torch.randn(1, 7) for _ in range(4)]
    model = Lambda(shifted, layers=nn.ModuleList(layers), shifts=nn.ParameterList(shifts))
    ours, reference, step, both = start(model, Pipeline(4, "fast-forward"))
    for _ in range(3):
        both(*PartlyUsed.batch(model, 4, None))
    step.close()
    ours.assert_equals(reference)
    layers[3].weight.data = layers[0].weight.data
    step = opweave.TrainStep(model, ours.optimizer, classify, parallel=Pipeline(2), strict=True)
    with pytest.raises(opweave.OpweaveError, match="shares its memory"):
        step(*PartlyUsed.batch(model, 4, None))


def test_a_pipeline_is_not_fooled_by_tensors_that_share_memory():
    succeed(2, reusing_gradients)


def by_tokens(count, tokens, targets):
    for part, own_targets in zip(tokens.chunk(count), targets.chunk(count), strict=True):
        yield (part,), {"targets": own_targets}, (own_targets >= 0).sum()


def padded_loss(model, tokens, targets):
    logits = model(tokens)
    return {"logits": logits, "loss": F.cross_entropy(logits, targets, ignore_index=-1), "rows": len(tokens)}


def weighting(rank):
    ours = Training(Tied().double())
    whole = Reference(ours.model, 1, loss_fn=lambda *batch: padded_loss(*batch)["loss"])
    with opweave.TrainStep(ours.model, ours.optimizer, padded_loss, parallel=Pipeline(3, split_fn=by_tokens)) as step:
        for length in (3, 4, 5, 6, 9, 7, 8):
            tokens, targets = torch.randint(7, (6, length)), torch.tensor([1, -1, 2, 3, -1, -1])
            logits, result = whole.model(tokens).detach(), step(tokens, targets)
            ours.scheduler.step()
            expected = {"logits": [logits[:2], logits[2:4]], "loss": whole(tokens, targets), "rows": [2, 2]}
            torch.testing.assert_close(result, expected, **FLOAT64)
    ours.assert_equals(whole)


def test_weighting_by_tokens_gives_the_whole_batchs_loss_and_other_outputs_come_as_lists():
    succeed(2, weighting)


def masked(model, inputs):
    """Each weight's gradient is the mask that the backward pass used; the output shows the forward pass's."""
    total, masks = 0, []
    for layer in model.layers:
        masks.append(checkpoint(lambda x, layer=layer: F.dropout(layer(x), 0.5), inputs, use_reentrant=False))
        total = total + masks[-1].sum()
    return total, torch.stack(masks)


def dropping(rank, strategy):
    model = Lambda(masked, layers=nn.ModuleList(nn.Linear(1, 200, bias=False) for _ in range(4)))
    optimizer, masks = torch.optim.SGD(model.parameters(), 1.0), []
    with opweave.TrainStep(model, optimizer, lambda model, x: model(x), parallel=strategy, strict=True) as step:
        for _ in range(3):
            step.synchronize()
            before, state = torch.stack([layer.weight[:, 0].detach() for layer in model.layers]), torch.get_rng_state()
            outputs = step(torch.ones(1, 1, dtype=torch.float64))[1]
            mask = (outputs[0] if isinstance(strategy, Pipeline) else outputs)[:, 0] != 0
            step.synchronize()
            torch.testing.assert_close(
                before - torch.stack([layer.weight[:, 0] for layer in model.layers]), 2.0 * mask.double()
            )
            assert torch.equal(torch.get_rng_state(), state)
            masks += mask.tolist()
    assert len(set(map(tuple, masks))) == 12
    assert 0.45 < torch.tensor(masks).double().mean() < 0.55


@pytest.mark.parametrize("strategy", [Pipeline(1, "gpipe"), ModelParallel("hash")], ids=["pipeline", "model"])
def test_dropout_masks_are_fresh_and_the_same_forward_and_backward(strategy):
    succeed(2, dropping, strategy)


def dropping_like_ddp(rank):
    model = nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.3), nn.Linear(7, 7), nn.Dropout(0.3), nn.Linear(7, 7))
    ours, reference, step, _ = start(model, DataParallel(defer_updates=True))
    torch.manual_seed(rank)
    for _ in range(25):
        batch, state = (torch.randn(4, 7, dtype=torch.float64), torch.randint(7, (4,))), torch.get_rng_state()
        reference(*batch)
        torch.set_rng_state(state)
        step(*batch)
        ours.scheduler.step()
    step.close()
    ours.assert_equals(reference)


def test_data_parallel_draws_ddps_masks():
    succeed(2, dropping_like_ddp)


def with_a_critic(rank):
    critic, copies = nn.Linear(7, 7).double(), [nn.Linear(7, 7).double()]
    copies[0].load_state_dict(critic.state_dict())

    def judged(model, inputs, targets):
        return F.cross_entropy((critic if isinstance(model, PartlyUsed) else copies[0])(model(inputs)), targets)

    ours, reference, step, both = start(PartlyUsed(), DataParallel(defer_updates=True), judged)
    generator = torch.Generator().manual_seed(rank)
    while not step.settled:
        both(*ours.model.batch(4, generator))
    assert step.report().to_dict()["parallel"]["simulated_step_s"]
    step.close()
    ours.assert_equals(reference)
    torch.testing.assert_close(critic.weight.grad, copies[0].weight.grad, **FLOAT64)


def test_another_models_gradients_stay_each_ranks_own():
    succeed(2, with_a_critic)


def alone(rank):
    for strategy in (DataParallel(defer_updates=True), Pipeline(2), ModelParallel("heft")):
        ours, reference, step, both = start(Convolutional(), strategy)
        while not step.settled:
            both(*ours.model.batch(4, None))
        step.close()
        ours.assert_equals(reference)


def test_one_rank_is_a_valid_job():
    succeed(1, alone)
