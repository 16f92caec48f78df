import copy
import gc
import os
import signal

import pytest
import torch
from torch import nn
from twins import Lambda, Twins, adam, classify, settle, small_batch, small_network

import opweave
from opweave.capture.dynamo.break_reasons import summary_of
from opweave.capture.record.recorder import Recorder
from opweave.runtime.cpu.executor import release_recycled_memory

events = {}


@torch.library.custom_op("opweave_tests::tripwire", mutates_args=())
def tripwire(x: torch.Tensor, name: str) -> torch.Tensor:
    """Runs what a test has put in `events`, from inside the executor."""
    events.pop(name, lambda: None)()
    return x.clone()


tripwire.register_fake(lambda x, name: torch.empty_like(x))
tripwire.register_autograd(lambda ctx, gradient: (tripwire(gradient, "backward"), None))


def tripwired_step(**options):
    """first --> tripwire --> last: the gradient of `last` is ready before the tripwire's backward function runs."""
    model = Lambda(lambda m, x: m.last(tripwire(m.first(x), "forward")), first=nn.Linear(6, 4), last=nn.Linear(4, 3))
    step = opweave.TrainStep(model, adam(model), classify, strict=True, **options)
    step(*small_batch()), step(*small_batch())
    return model, step, copy.deepcopy(model)


def changed(model, before):
    return [not torch.equal(a, b) for a, b in zip(model.parameters(), before.parameters(), strict=True)]


pytestmark = pytest.mark.usefixtures("ordinary_ctrl_c")


@pytest.fixture
def updates_first(monkeypatch):
    """Run every update as early as it can go."""
    from opweave.planners.board import Board
    from opweave.search.trial import Trial

    def search(request):
        graph, whole = request.graphs[0], request.topology.whole
        problem = request.problem(0, None)
        board = Board(problem, [op.type == "tripwire" for op in graph.ops], [whole])
        while not board.done:
            board.start(board.take(), whole, 1)
            board.advance()
        while True:
            yield Trial(board.plan("updates first"), 0, (0,) * len(graph.ops))

    monkeypatch.setattr("opweave.search.tuner.search", search)


@pytest.mark.parametrize("threads", [2, 4])
def test_a_bad_index_raises_eagers_error_at_every_stage_of_settling(threads):
    model = Lambda(lambda m, x: m.head(m.table(x)), table=nn.Embedding(5, 4), head=nn.Linear(4, 3))
    twins, good, bad = Twins(model, threads=threads), torch.tensor([0, 1]), torch.tensor([0, 99])
    for _ in range(42):
        with pytest.raises(IndexError, match=r"(?s)index out of range.*module table \(test_failures.py:\d+\)"):
            twins.step(bad, good)
        with pytest.raises(IndexError, match=r"(?s)Target 99 is out of bounds.*twins.py:\d+"):
            twins.step(good, bad)
        twins(good, good)
    twins.assert_alike()
    assert twins.scheduled_fraction == 1


@pytest.mark.usefixtures("updates_first")
def test_an_error_in_a_side_output_changes_no_parameter():
    def loss_fn(model, x, y, index):
        logits = model(x)
        return nn.functional.cross_entropy(logits, y), tripwire(logits.detach(), "metric")[index]

    twins = Twins(small_network().eval(), loss_fn).train(3, lambda: (*small_batch(), torch.tensor([0])))
    with pytest.raises(IndexError, match="No parameter was updated"):
        twins.step(*small_batch(), torch.tensor([77]))
    assert all(map(torch.allclose, *(m.parameters() for m in twins.models)))


@pytest.mark.usefixtures("updates_first")
def test_an_error_in_a_backward_function_changes_no_parameter():
    model, step, before = tripwired_step(memory_limit="1GiB")
    events["backward"] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError) as caught:
        step(*small_batch())
    assert "No parameter was updated" in caught.value.__notes__[0]
    assert not any(changed(model, before))
    assert step(*small_batch()).isfinite()


def two_updates():
    """update `first` --> tripwire --> update `last`"""
    model = nn.ModuleList([nn.Linear(6, 3), nn.Linear(3, 3)]).double()
    first, last = map(adam, model)

    @opweave.compile(strict=True)
    def step(x, y):
        model.zero_grad()
        classify(model[0], x, y).backward()
        first.step()
        classify(model[1], tripwire(model[0](x).detach(), "between"), y).backward()
        last.step()

    for _ in range(3):
        step(*small_batch())
    return model, step, copy.deepcopy(model)


def test_a_late_error_says_that_the_step_was_partly_applied():
    model, step, before = two_updates()
    events["between"] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError) as caught:
        step(*small_batch())
    assert "partly applied" in caught.value.__notes__[0]
    assert changed(model, before) == [True, True, False, False]


@pytest.mark.usefixtures("updates_first")
@pytest.mark.parametrize(("moment", "applied"), [("forward", False), ("backward", False), ("between", True)])
def test_ctrl_c_applies_all_of_a_step_or_none(moment, applied):
    model, step, before = two_updates() if moment == "between" else tripwired_step(memory_limit="1GiB")
    events[moment] = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        step(*small_batch())
    assert changed(model, before) == [applied] * 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    step(*small_batch())
    assert all(changed(model, before))


def test_ctrl_c_waits_for_an_optimizers_own_step():
    model = small_network()
    optimizer, before = torch.optim.NAdam(model.parameters()), copy.deepcopy(model)
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        opweave.TrainStep(model, optimizer, classify)(*small_batch())
    assert all(changed(model, before))


def test_a_programs_own_signal_handler_gets_a_finished_step():
    model, step, before = tripwired_step()
    seen = []
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(changed(model, before)))
    try:
        events["forward"] = lambda: os.kill(os.getpid(), signal.SIGINT)
        step(*small_batch())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert seen == [[True] * 4]


def test_a_wrong_shape_raises_eagers_error_and_does_not_end_scheduling():
    twins = Twins(small_network())
    with pytest.raises(RuntimeError, match=r"(?s)shapes cannot be multiplied.*module 0"):
        twins.step(torch.zeros(5, 7, dtype=torch.float64), small_batch()[1])
    assert twins.train(3).scheduled_fraction == 1


def test_the_reason_for_a_failed_trace_has_torchs_own_error():
    with pytest.raises(Exception, match="fake tensor") as failure:
        torch.compile(torch.mm, backend="eager", fullgraph=True)(torch.ones(2, 3), torch.ones(2, 3))
    assert "must have same reduction dim" in summary_of(failure.value)


def reads_a_value(model, x, y):
    loss = classify(model, x, y)
    return loss * 2 if loss.item() > 1 else loss


def test_a_step_that_cannot_be_captured_warns_once_with_the_users_line():
    line = reads_a_value.__code__.co_firstlineno + 2
    with pytest.warns(opweave.OpweaveWarning, match=f"test_failures.py:{line}") as warned:
        twins = Twins(small_network(), reads_a_value, strict=False).train(8)
    assert sum(item.category is opweave.OpweaveWarning for item in warned) == 1
    assert f"test_failures.py:{line}" in " ".join(twins.report().to_dict()["ran_eagerly"])


def test_strict_raises_instead_and_changes_nothing():
    twins = Twins(small_network(), reads_a_value)
    for _ in range(2):
        with pytest.raises(opweave.OpweaveError, match=r"test_failures\.py:\d+"):
            twins.step(*small_batch())
    twins.assert_alike()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"schedule": "fastest"}, "schedule must be one of 'auto'"),
        ({"threads": 0}, "threads must be a positive"),
        ({"accumulate": 1.5}, "accumulate must be a positive"),
        ({"clip_grad_norm": -1}, "clip_grad_norm must be a positive"),
        ({"memory_limit": "8 bananas"}, "memory_limit must be"),
        ({"grad_scaler": True}, "grad_scaler must be"),
        ({"loss_fn": None}, "loss_fn must be callable"),
        ({"optimizer": []}, "optimizer must be"),
        ({"model": len}, "model must be a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(options, complaint):
    model = small_network()
    with pytest.raises(opweave.OpweaveError, match=complaint):
        opweave.TrainStep(**({"model": model, "optimizer": adam(model), "loss_fn": classify} | options))


@pytest.mark.parametrize(
    ("loss_fn", "complaint"),
    [
        (lambda model, x, y: model(x), r"shape \(5, 3\)"),
        (lambda model, x, y: {"logits": model(x)}, 'under "loss"'),
        (lambda model, x, y: model(x).sum().detach(), "nothing that requires a gradient"),
    ],
)
def test_a_bad_loss_is_named(loss_fn, complaint):
    with pytest.raises(opweave.OpweaveError, match=complaint):
        Twins(small_network(), loss_fn).step(*small_batch())


def test_a_memory_limit_below_eagers_need():
    with pytest.warns(opweave.OpweaveWarning, match="memory_limit is 100 B"):
        Twins(small_network(), memory_limit=100, strict=False).train(3)
    with pytest.raises(opweave.OpweaveError, match="Raise memory_limit"):
        settle(Twins(small_network(), memory_limit=100).step)


@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize(
    "part",
    ["runtime.cpu.variants.graph_of", "runtime.cpu.executor.as_tensor", "capture.record.recorder.Recorder._writes"],
)
def test_a_fault_of_our_own_falls_back_with_a_warning(part, route, monkeypatch):
    monkeypatch.setattr(f"opweave.{part}", None)
    monkeypatch.setattr("opweave.api.backend._unavailable.warned", set())
    with pytest.warns(opweave.OpweaveWarning, match="could not be"):
        assert Twins(small_network(), route=route, strict=False).train(4).scheduled_fraction == 0


def test_a_program_that_is_collected_during_a_recording_stays_out_of_it():
    steps = [Twins(small_network()).train(3)]
    with Recorder() as recorder:
        steps.clear()
        gc.collect()
        release_recycled_memory()
    assert recorder.program.instructions == []
