"""One rank goes wrong; every other must stop with an error that names it. `run_ranks` bounds the time."""

import os
import signal
import time
import warnings

import pytest
import torch
from job import run_ranks
from networks import PartlyUsed, Training, classify

import opweave
from opweave import DataParallel, ModelParallel, Pipeline
from opweave.runtime.comm.faults import Faults

STRATEGIES = {
    "data": DataParallel(),
    "deferred": DataParallel(defer_updates=True),
    "sharded": DataParallel(shard_optimizer=True),
    "over gloo": DataParallel(),
    "pipeline": Pipeline(2, "1f1b"),
    "model": ModelParallel("hash"),
}


def train_until_fault(rank, strategy, fault, culprit, timeout_s=600):
    os.environ["OPWEAVE_SHARED_MEMORY"] = "0" if strategy == "over gloo" else "1"
    ours, generator = Training(PartlyUsed().double()), torch.Generator().manual_seed(0)
    step = opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=STRATEGIES[strategy], timeout_s=timeout_s)
    for call in range(12):
        inputs, targets = ours.model.batch(4, generator)
        if rank == culprit and call == 6:
            if fault in ("SIGKILL", "SIGSTOP"):
                os.kill(os.getpid(), getattr(signal, fault))
            elif fault == "sleep":
                time.sleep(600)
            elif fault == "bad batch":
                warnings.simplefilter("ignore")
                inputs = "not a tensor"
            elif fault == "own error":
                with step:
                    raise KeyError("the loader broke")
            else:
                return getattr(step, fault, lambda: None)()
        step(inputs, targets)
    step.close()


def errors_of_others(culprit, *args, size=3, waits=False):
    endings = run_ranks(size, train_until_fault, *args, limit_s=45, skip=() if waits else (culprit,))
    errors = [ending.error for rank, ending in enumerate(endings) if rank != culprit]
    assert all(error and error.startswith("OpweaveError") for error in errors), endings
    return errors


@pytest.mark.parametrize(
    ("strategy", "culprit"),
    [("data", 0), ("deferred", 2), ("sharded", 1), ("over gloo", 1), ("pipeline", 1), ("model", 2)],
)
def test_a_killed_rank_is_named(strategy, culprit):
    for error in errors_of_others(culprit, strategy, "SIGKILL", culprit):
        assert f"because rank {culprit} died" in error


@pytest.mark.parametrize(
    ("strategy", "fault", "culprit", "words"),
    [("deferred", "bad batch", 1, "TypeError: linear"), ("pipeline", "own error", 0, "KeyError: 'the loader broke'")],
)
def test_a_rank_that_raises_is_named_with_its_error(strategy, fault, culprit, words):
    for error in errors_of_others(culprit, strategy, fault, culprit):
        assert f"because rank {culprit} raised {words}" in error


def hear_the_verdict_late(rank):
    if rank == 2:
        inquire = Faults._inquire
        Faults._inquire = lambda *arguments: time.sleep(1.5) or inquire(*arguments)
    train_until_fault(rank, "data", "own error", 1)


def test_rank_0_keeps_the_store_until_the_last_rank_has_the_verdict():
    assert "because rank 1 raised KeyError" in run_ranks(3, hear_the_verdict_late, limit_s=45)[2].error


@pytest.mark.parametrize(
    ("strategy", "fault", "culprit"), [("data", "sleep", 2), ("pipeline", "SIGSTOP", 1), ("deferred", "SIGSTOP", 0)]
)
def test_a_stalled_rank_is_named(strategy, fault, culprit):
    for error in errors_of_others(culprit, strategy, fault, culprit, 6):
        assert f"because rank {culprit}" in error
        assert "stalled" in error


@pytest.mark.parametrize(
    ("strategy", "fault"), [("data", "close"), ("deferred", "synchronize"), ("deferred", "exit"), ("pipeline", "close")]
)
def test_running_out_of_data_is_an_error(strategy, fault):
    for error in errors_of_others(1, strategy, fault, 1, waits=True):
        assert "rank 1" in error
        assert "out of data" in error


def picky(model, inputs, targets):
    if model.broken:
        raise ValueError("this rank's own bug")
    return classify(model, inputs, targets) * model.scale


def diverging(rank, name, value):
    ours = Training(PartlyUsed().double())
    ours.model.broken, ours.model.scale = False, 1.0
    step = opweave.TrainStep(ours.model, ours.optimizer, picky, parallel=Pipeline(2), strict=True)
    for call in range(6):
        if rank == 1 and call == 3 * (name == "broken"):
            setattr(ours.model, name, value)
        step(*ours.model.batch(4, None))


def test_an_error_in_loss_fn_keeps_its_type_on_a_pipeline_rank():
    first, second = (ending.error for ending in run_ranks(2, diverging, "broken", True))
    assert second == "ValueError: this rank's own bug"
    assert "because rank 1 raised ValueError: this rank's own bug" in first


def test_a_constant_that_differs_between_pipeline_ranks_is_noticed():
    assert all("took different paths" in ending.error for ending in run_ranks(2, diverging, "scale", 2.0))


def refusals(rank):
    def refusal(strategy=STRATEGIES["data"], change=lambda ours: None, batch=lambda inputs: inputs, **options):
        torch.manual_seed(0)
        ours = Training(PartlyUsed().double())
        change(ours)
        inputs, targets = ours.model.batch(4, torch.Generator().manual_seed(0))
        with (
            pytest.raises(opweave.OpweaveError) as caught,
            opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=strategy, **options) as step,
        ):
            step(batch(inputs), targets)
        assert not ours.optimizer.state
        return str(caught.value)

    def shorten(ours):
        del ours.model.layers[1:]

    return {
        "spare.weight: rank 0 has torch.float32 (3, 3)": refusal(
            change=lambda ours: setattr(ours.model, "spare", torch.nn.Linear(3 + rank, 3))
        ),
        "lr of optimizer 0": refusal(change=lambda ours: ours.optimizer.param_groups[0].update(lr=rank + 1.0)),
        "accumulate: rank 0 has 1, but rank 1 has 2": refusal(accumulate=1 + rank),
        "microbatches": refusal(Pipeline(2 + rank)),
        "parallel: rank 0 has 'Pipeline'": refusal(DataParallel() if rank else Pipeline(2)),
        "different batches": refusal(Pipeline(2), batch=lambda inputs: inputs + rank),
        "disagree on it: [3, 4]": refusal(Pipeline(2), batch=lambda inputs: inputs[:3]),
        "1 layer": refusal(Pipeline(2), change=shorten),
        "the limit": refusal(Pipeline(2), memory_limit=100),
        "memory_limit": refusal(ModelParallel("heft"), memory_limit=100),
        "sparse=False": refusal(
            change=lambda ours: setattr(ours.model, "spare", torch.nn.Embedding(3, 3, sparse=True))
        ),
    }


def test_what_cannot_work_is_refused_on_every_rank_before_any_update():
    for ending in run_ranks(2, refusals):
        assert not ending.error, ending.trace
        assert {words: message for words, message in ending.value.items() if words not in message} == {}


def test_without_a_process_group_the_message_names_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    ours = Training(PartlyUsed())
    with pytest.raises(opweave.OpweaveError, match="torchrun"):
        opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=DataParallel())
    with pytest.raises(opweave.OpweaveError, match=r"parallel must be opweave\.DataParallel"):
        opweave.TrainStep(ours.model, ours.optimizer, classify, parallel="data")
