"""`evaluate`, `save_checkpoint` and `load_checkpoint`, in one process."""

import itertools

import pytest
import torch
from manual import ROOT
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from twins import PlainLoop, classify, small_batch, small_network

import opweave
from opweave.distributed.checkpoint.portions import Portion

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def two_optimizers(model):
    groups = [{"params": [model[0].weight], "lr": 0.02}, {"params": [model[0].bias]}]
    return [torch.optim.AdamW(groups, 0.01), torch.optim.SGD(model[3].parameters(), 0.1, momentum=0.9)]


def new_step(model=None, make_optimizers=two_optimizers, **options):
    model = model or small_network()
    optimizers = make_optimizers(model)
    return model, optimizers, opweave.TrainStep(model, optimizers, classify, strict=True, **options)


def losses(step, count=4):
    return [step(*small_batch()).item() for _ in range(count)]


def load_plainly(folder, model, optimizers):
    weights, state = get_state_dict(model, optimizers)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizers, model_state_dict=weights, optim_state_dict=state)


def test_an_evaluation_is_the_loss_without_gradients_in_the_models_mode():
    model, _, step = new_step()
    batch = small_batch()
    assert step.evaluate(*batch) != step.evaluate(*batch)  # Dropout is on.
    model.eval()
    assert step.evaluate(*batch) == classify(model, *batch)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("calls", [0, 4])
def test_a_resumed_run_has_the_same_batches_masks_and_losses(calls, tmp_path):
    _, optimizers, step = new_step(accumulate=2)
    losses(step, calls)
    optimizers[0].param_groups[0]["lr"] = 0.05
    step.save_checkpoint(tmp_path / "new folder")
    expected = losses(step, 8)
    *_, resumed = new_step(accumulate=2)
    losses(resumed, 5)  # What it has learnt and accumulated must go.
    resumed.load_checkpoint(str(tmp_path / "new folder"))
    assert losses(resumed, 8) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("calls", [0, 3])
def test_plain_pytorch_resumes_from_ours(calls, tmp_path):
    *_, step = new_step(small_network().eval())
    losses(step, calls)
    step.save_checkpoint(tmp_path)
    load_plainly(tmp_path, model := small_network().eval(), optimizers := two_optimizers(model))
    plain = PlainLoop(model, optimizers, classify)
    for _ in range(3):
        torch.testing.assert_close(step(*(batch := small_batch())), plain(*batch).detach())


def test_we_resume_from_plain_pytorchs(tmp_path):
    plain = PlainLoop(model := small_network().eval(), optimizers := two_optimizers(model), classify)
    losses(plain)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True)), checkpoint_id=tmp_path)
    *_, step = new_step(small_network().eval())
    step.load_checkpoint(tmp_path)
    for _ in range(3):
        torch.testing.assert_close(step(*(batch := small_batch())), plain(*batch).detach())


def test_a_scaler_and_a_parameter_outside_the_model_resume(tmp_path):
    def make():
        model, temperature = nn.Linear(2, 1), nn.Parameter(torch.rand(()))
        optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        loss_fn = lambda model, x: (model(x) * temperature).square().mean()  # noqa: E731
        return opweave.TrainStep(model, optimizer, loss_fn, grad_scaler=scaler), scaler

    (step, scaler), (resumed, resumed_scaler), x = make(), make(), torch.randn(3, 2)
    for _ in range(3):
        step(x)
    step.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for _ in range(3):
        torch.testing.assert_close(resumed(x), step(x))
    assert resumed_scaler.get_scale() == scaler.get_scale() == 2**19


def test_a_checkpoint_of_version_1_resumes():
    """It was saved after one step of SGD from zero, on x = (1, 2), with the generator seeded by 7."""
    model = nn.Linear(2, 1, bias=False)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 9.0), lambda model, x: model(x).sum())
    step.load_checkpoint(ROOT / "tests" / "api" / "checkpoint-v1")
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(7).get_state())
    step(torch.tensor([1.0, 2.0]))
    assert model.weight.tolist() == [[-0.5 * 2.5, -0.5 * 2 * 2.5]]  # A rate of 0.5, and a momentum of 0.5.


def test_a_save_within_an_accumulation_is_refused(tmp_path):
    *_, step = new_step(accumulate=3)
    losses(step, 2)
    with pytest.raises(opweave.OpweaveError, match="2 of 3 calls"):
        step.save_checkpoint(tmp_path)


@pytest.mark.parametrize("victim", ["torch.save", "os.replace"])
def test_a_failed_save_leaves_the_earlier_one_and_a_later_one_tidies_up(victim, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    *_, step = new_step()
    step.save_checkpoint(tmp_path)
    (tmp_path / "opweave-notes").mkdir()
    expected = losses(step)
    with monkeypatch.context() as patch:
        patch.setattr(victim, fail)
        with pytest.raises(opweave.OpweaveError, match="No space left"):
            step.save_checkpoint(tmp_path)
    step.load_checkpoint(tmp_path)
    assert losses(step) == pytest.approx(expected, rel=1e-9)
    step.save_checkpoint(tmp_path)
    assert len(list(tmp_path.glob("opweave-*"))) == 2


def saved_plainly(change):
    def make(folder):
        weights, state = get_state_dict(model := small_network(), two_optimizers(model))
        change(weights, state)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)

    return make


def damaged(pattern):
    def make(folder):
        new_step()[2].save_checkpoint(folder)
        next(folder.rglob(pattern)).write_bytes(b"\x80\x04")

    return make


FAULTS = {
    "no .metadata": lambda folder: None,
    "is damaged": damaged(".metadata"),
    "cut short": damaged("*.distcp"),
    "it lacks 3.bias": saved_plainly(lambda weights, _: weights.pop("3.bias")),
    r"3.bias has shape \(4,\) there": saved_plainly(lambda weights, _: weights.update({"3.bias": torch.ones(4)})),
    "it has 9.bias": saved_plainly(lambda weights, _: weights.update({"9.bias": torch.ones(4)})),
    "lacks the optimizer's exp_avg for 0.bias": saved_plainly(lambda _, state: state["state"]["0.bias"].pop("exp_avg")),
    "exp_avg for 0.bias has shape": saved_plainly(
        lambda _, state: state["state"]["0.bias"].update(exp_avg=torch.ones(1))
    ),
    "2 parameter groups": saved_plainly(lambda _, state: state["param_groups"].pop()),
    "no betas, so it was no AdamW": saved_plainly(lambda _, state: state["param_groups"][0].pop("betas")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_named_and_changes_nothing(message, tmp_path):
    FAULTS[message](tmp_path)
    model, _, step = new_step()
    before = model[0].weight.clone()
    with pytest.raises(opweave.OpweaveError, match=message):
        step.load_checkpoint(tmp_path)
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_boxes_cover_any_stretch_exactly(layout):
    whole = torch.empty(2, 3, 1, 4).contiguous(memory_format=layout)
    flat = whole.as_strided((24,), (1,)).copy_(torch.arange(1, 25))
    for start, stop in itertools.combinations(range(25), 2):
        covered = torch.zeros_like(whole)
        for corner, box in Portion(flat[start:stop], start, whole.shape, whole.stride()).boxes():
            covered[tuple(slice(first, first + size) for first, size in zip(corner, box.shape, strict=True))] += box
        assert torch.equal(covered, whole * (whole > start) * (whole <= stop))
