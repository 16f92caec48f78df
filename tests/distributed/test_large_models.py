"""Models that no rank holds whole: the meta device, evaluation, checkpoints, replicas and memory."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from job import run_ranks, succeed
from networks import NETWORKS, Reference, Training, classify
from safetensors.torch import save_file
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from twins import FLOAT64

import opweave
from opweave import DataParallel, ModelParallel, Pipeline
from opweave.distributed.pipeline import dry_profile, shards


def stored_network(name, folder):
    torch.manual_seed(0)
    model = NETWORKS[name]().double()
    save_file({key: value.clone() for key, value in model.state_dict().items()}, folder / "model.safetensors")


def real_and_meta(name):
    torch.manual_seed(0)
    real = NETWORKS[name]().double()
    with torch.device("meta"):
        return real, NETWORKS[name]().double()


def step_of(training, strategy, **options):
    return opweave.TrainStep(training.model, training.optimizer, classify, parallel=strategy, strict=True, **options)


def evaluation_of(reference, *batch):
    parts = zip(*(item.tensor_split(reference.microbatches) for item in batch), strict=True)
    with torch.no_grad():
        return sum(classify(reference.model, *part) * len(part[0]) / len(batch[0]) for part in parts)


def train_from_the_meta_device(rank, name, strategy, folder):
    real, meta = real_and_meta(name)
    ours, reference = Training(meta), Reference(real, getattr(strategy, "microbatches", 1), clip_grad_norm=0.5)
    moves, move_tensors = [], shards.move_tensors
    shards.move_tensors = lambda *arguments: moves.append(arguments[1]) or move_tensors(*arguments)
    held = lambda: sum(not parameter.isnan().any() for parameter in meta.parameters())  # noqa: E731
    generator = torch.Generator().manual_seed(1)
    with step_of(ours, strategy, weights=folder, clip_grad_norm=0.5) as step:
        most_held = held()
        for call, length in enumerate((5, 5, 7, 4, 9, 5, 6)):
            for training in (False, True):
                meta.train(training), reference.model.train(training)
                batch = real.batch(6, generator, length)
                with torch.inference_mode(call == 0):
                    torch.testing.assert_close(step.evaluate(*batch), evaluation_of(reference, *batch), **FLOAT64)
            torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
            ours.scheduler.step()
            most_held = max(most_held, held())
            if call == 0:
                moves.clear()
        moved = {id(move.tensor) for batch in moves for move in batch}
        borrowed = meta.block.parameters() if name == "tied" else ()  # In eval mode, the block is one operator.
        assert moved <= set(map(id, borrowed)), "a new shape or an evaluation moved weights"
        step.synchronize()
        ours.assert_equals(reference)
        step(*batch)
    with pytest.raises(opweave.OpweaveError, match=r"only a part.*synchronize"):
        meta.state_dict()
    return max(most_held, held()) / len(list(meta.parameters()))


@pytest.mark.parametrize(
    ("size", "name", "strategy"),
    [(3, "tied", Pipeline(3)), (2, "cnn", Pipeline(2, "1f1b")), (2, "unused", ModelParallel())],
)
def test_a_model_from_the_meta_device_trains_and_evaluates_in_parts(size, name, strategy, tmp_path):
    if name == "tied" and torch.__version__ < "2.13":
        pytest.skip("torch 2.11 cannot trace a TransformerEncoderLayer in eval mode")
    stored_network(name, tmp_path)
    assert max(succeed(size, train_from_the_meta_device, name, strategy, tmp_path)) < 1


class Probabilistic(nn.Module):
    """Made-up values for `spread` would fail the distribution's validation."""

    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.ones(8, 7, dtype=torch.float64))
        self.layers = nn.Sequential(*(nn.Linear(7, 7) for _ in range(4))).double()

    def forward(self, x):
        with torch.enable_grad():
            return torch.distributions.Normal(x, self.spread[: len(x)]).log_prob(self.layers(x))


def train_with_validation(rank, folder):
    torch.manual_seed(0)
    reference = Reference(Probabilistic(), 2)
    with torch.device("meta"):
        ours = Training(Probabilistic())
    with step_of(ours, Pipeline(2), weights=folder) as step:
        for rows in (8, 6, 4):
            torch.testing.assert_close(step.evaluate(*(batch := deep_batch(rows))), evaluation_of(reference, *batch))
            torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
            ours.scheduler.step()


def test_the_stand_ins_for_absent_weights_raise_no_error_of_their_own(tmp_path):
    save_file(Probabilistic().state_dict(), tmp_path / "model.safetensors")
    succeed(2, train_with_validation, tmp_path)


def batch_of(call):
    return NETWORKS["tied"].batch(None, 6, torch.Generator().manual_seed(call))


def resume_train_and_save(rank, strategies, folder, first_call):
    losses = []
    for strategy in strategies:
        with step_of(Training(real_and_meta("tied")[1]), strategy, weights=folder) as step:
            step.load_checkpoint(folder / "checkpoint")
            losses += [step(*batch_of(first_call + len(losses) + call)).item() for call in range(3)]
            step.save_checkpoint(folder / "checkpoint")
    return losses


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_passes_through_every_strategy_and_ends_in_plain_pytorch(tmp_path):
    stored_network("tied", tmp_path)
    plain, resumed = (Training(real_and_meta("tied")[0]) for _ in range(2))
    step_of(plain, None).save_checkpoint(tmp_path / "checkpoint")
    sharded = DataParallel(shard_optimizer=True, defer_updates=True)
    losses = succeed(4, resume_train_and_save, [Pipeline(2), sharded, Pipeline(3, replicas=2)], tmp_path, 0)[-1]
    losses += succeed(
        2, resume_train_and_save, [DataParallel(defer_updates=True), ModelParallel(), sharded], tmp_path, 9
    )[0]
    for call, loss in enumerate(losses):
        plain.optimizer.zero_grad()
        (expected := classify(plain.model, *batch_of(call))).backward()
        plain.optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-7), call
    weights, state = get_state_dict(resumed.model, resumed.optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / "checkpoint")
    set_state_dict(resumed.model, resumed.optimizer, model_state_dict=weights, optim_state_dict=state)
    resumed.assert_equals(plain)


def deep_network(width=7):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.2)) for _ in range(12)]
    return nn.Sequential(*blocks).double()


def deep_batch(rows=8, width=7):
    return torch.randn(rows, width, dtype=torch.float64), torch.randint(7, (rows,))


def resume_with_dropout(rank, folder):
    runs = []
    for resumes in (False, True):
        with step_of(Training(deep_network()), Pipeline(4)) as step:
            if resumes:
                step.load_checkpoint(folder)
            else:
                step(*deep_batch())
                step.evaluate(*deep_batch())
                step.save_checkpoint(folder)
            runs.append([step(*deep_batch()).item() for _ in range(3)])
    assert runs[1] == pytest.approx(runs[0], rel=1e-9)


def test_a_resumed_pipeline_draws_the_same_masks(tmp_path):
    succeed(2, resume_with_dropout, tmp_path)


def die_while_saving(rank, folder):
    with step_of(Training(real_and_meta("tied")[0]), Pipeline(2)) as step:
        step.save_checkpoint(folder)
        step(*batch_of(0))
        if rank == 1:
            torch.save = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        step.save_checkpoint(folder)


def test_a_rank_killed_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    assert "rank 1 died" in run_ranks(2, die_while_saving, tmp_path)[0].error
    step_of(resumed := Training(NETWORKS["tied"]().double()), None).load_checkpoint(tmp_path)
    resumed.assert_equals(Training(real_and_meta("tied")[0]))


def train_replicas(rank, name, options):
    dist.init_process_group("gloo")
    columns = [dist.new_group([place, place + 2]) for place in range(2)]
    ours = Training(real_and_meta(name)[0])
    reference = Reference(ours.model, 3, group=columns[rank % 2], **options)
    with step_of(ours, Pipeline(3, replicas=2), **options) as step:
        assert (step.replica, step.replicas) == (rank // 2, 2)
        generator = torch.Generator().manual_seed(step.replica)
        for call in range(12):
            ours.model.uses_extra = reference.model.uses_extra = step.replica == 1 and 2 < call < 8
            batch = ours.model.batch(5 + step.replica, generator, 5 + step.replica * (call // 6))
            torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
            torch.testing.assert_close(step.grad_norm, reference.grad_norm, **FLOAT64)
            if step.updated:
                ours.scheduler.step()
    for buffer in reference.model.buffers():  # DDP would send them at its next call.
        dist.broadcast(buffer, rank % 2, columns[rank % 2])
    ours.assert_equals(reference)


@pytest.mark.parametrize(("name", "accumulate"), [("tied", 1), ("unused", 2), ("cnn", 1)])
def test_two_replicas_of_two_stages_equal_ddp(name, accumulate):
    succeed(4, train_replicas, name, {"clip_grad_norm": 0.5, "accumulate": accumulate})


def reduces_among_weight_gradients(rank):
    with step_of(Training(deep_network(640)), Pipeline(2, replicas=2)) as step:
        performed, perform = [], step._ranks.interpreter.perform
        step._ranks.interpreter.perform = lambda actions, work: performed.append(actions) or perform(actions, work)
        step(*deep_batch(4, 640))
    return [action.name for action in performed[0]]


def test_a_stages_all_reduces_begin_before_its_weight_gradients_end():
    for names in succeed(2, reduces_among_weight_gradients):
        assert "turn" in names[names.index("all-reduce") :]


def plan_memory(rank):
    def run(microbatches, schedule="1f1b", **options):
        with step_of(Training(deep_network(16)), Pipeline(microbatches, schedule), **options) as step:
            for _ in range(3):
                step(*deep_batch(256 * microbatches, 16))
            return max(step._ranks._splitter.latest_plan.peaks_bytes)

    peak_bytes = run(4)
    assert run(16) < 1.05 * peak_bytes, "buffers in flight grow with the micro-batches"
    assert run(4, "auto", memory_limit=int(0.7 * peak_bytes)) <= 0.7 * peak_bytes
    with pytest.raises(opweave.OpweaveError, match=r"needs \d.* on device \d, but the limit is"):
        run(4, memory_limit=1000)


def test_a_pipelines_memory_is_bounded_by_its_schedule_and_its_limit():
    succeed(2, plan_memory)


def recompute_across_ranks(rank, strategy, limit_bytes):
    runs = []
    for memory_limit in (None, limit_bytes):
        with step_of(Training(deep_network(16).eval()), strategy, memory_limit=memory_limit) as step:
            runs.append([step(*deep_batch(1024, 16)).item() for _ in range(30)])
            operators = step.report().to_dict()["ops"]
        runs[-1].append(operators)
    assert runs[1][:-1] == pytest.approx(runs[0][:-1], rel=1e-8)
    assert runs[1][-1] > runs[0][-1]


@pytest.mark.parametrize(
    ("strategy", "limit"), [(DataParallel(defer_updates=True), "2600KiB"), (Pipeline(4, "1f1b"), "1MiB")]
)
def test_recomputing_ranks_have_the_same_losses(strategy, limit):
    succeed(2, recompute_across_ranks, strategy, limit)


def cut_for_a_slow_rank(rank):
    dry_profile.measure_speeds = lambda *_: (1.0, 0.5)
    with step_of(Training(deep_network(256)), Pipeline(8, "1f1b")) as step:
        step(*deep_batch(1024, 256))
        return list(map(len, step.report().to_dict()["parallel"]["stages"]))


def test_a_rank_at_half_speed_gets_a_third_of_the_layers():
    assert succeed(2, cut_for_a_slow_rank)[0] in ([8, 4], [9, 3])


def refusals(rank, folder):
    def refusal(strategy, weights=folder, loss_fn=classify, use=lambda step: step(*batch_of(0))):
        meta = real_and_meta("tied")[1]
        with pytest.raises(opweave.OpweaveError) as caught:
            use(
                opweave.TrainStep(meta, torch.optim.SGD(meta.parameters()), loss_fn, parallel=strategy, weights=weights)
            )
        return str(caught.value)

    def load_and_go_on(step):
        try:
            step.load_checkpoint(folder / "other")
        finally:
            assert step(*batch_of(0)) > 0

    def out_of_step(step):
        step.evaluate(*batch_of(0)) if rank else step.save_checkpoint(folder / "new")

    return {
        "but embed.weight needs (7, 8)": refusal(Pipeline(2), folder / "other" if rank else folder),
        "a multiple of 3 ranks, not 2": refusal(Pipeline(2, replicas=3)),
        "it lacks embed.weight": refusal(Pipeline(2), use=load_and_go_on),
        "came from the meta device": refusal(
            Pipeline(2), loss_fn=lambda *given: x if (x := classify(*given)) > 0 else -x
        ),
        "called save_checkpoint()": refusal(Pipeline(2), use=out_of_step),
        "has no evaluate()": refusal(opweave.ParameterServer(), use=lambda step: step.evaluate()),
    }


def test_bad_input_is_named_on_every_rank(tmp_path):
    stored_network("tied", tmp_path)
    step_of(Training(NETWORKS["cnn"]()), None).save_checkpoint(tmp_path / "other")
    stored_network("cnn", tmp_path / "other")
    for messages in succeed(2, refusals, tmp_path):
        for expected, message in messages.items():
            assert expected in message


def train_with_a_slow_end(rank, limits_bytes):
    """Most layers are so quick that the first rank gets as many as its memory holds."""
    slow = torch.randn(300, 300)

    def loss_fn(model, x):
        out = model(x)
        return out.square().mean() + (out.sum() * slow).matrix_power(8).isnan().sum() * 0

    for limit_bytes in limits_bytes:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
        options = {"parallel": Pipeline(microbatches=4), "memory_limit": limit_bytes, "strict": True}
        with opweave.TrainStep(model, torch.optim.Adam(model.parameters()), loss_fn, **options) as step:
            step(torch.randn(8, 256))


def test_cuts_leave_room_for_the_gradients_that_are_being_added():
    """A plan beyond the limit would warn, which is an error here."""
    succeed(2, train_with_a_slow_end, [9_600_000, 10_700_000])
