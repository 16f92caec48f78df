"""`opweave.enable()` finds the work in code that does not mention it, and changes nothing else."""

import copy
import pickle
import pkgutil
import resource
import signal
import sys
import threading
import traceback
import warnings
from unittest import mock

import pytest
import torch
from generator.eager_bets import enabled_without_waiting
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from twins import FLOAT64

import opweave
from opweave.api.auto.job import Job
from opweave.api.auto.summary import report_of, summary_lines
from opweave.jit.function_step import FunctionStep


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3)).double()


def batch():
    return torch.randn(5, 6).double(), torch.randint(3, (5,))


def train(model, calls=9, optimizer=None, forward=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    schedule, losses = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), []
    for call in range(calls):
        x, y = batch()
        optimizer.zero_grad()
        losses.append(F.cross_entropy((forward or model)(x), y))
        losses[-1].backward()
        losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3 if call % 2 else 100))
        version = next(model.parameters())._version
        optimizer.step()
        losses.append(next(model.parameters())._version > version)
        schedule.step()
    return losses, model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()


def assert_same(program):
    """Returns the report's rows, by name."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with enabled_without_waiting(), warnings.catch_warnings(action="error", category=opweave.OpweaveWarning):
        found = program()
    torch.testing.assert_close(found, expected, **FLOAT64)
    return {row["name"].partition(":")[0]: row for row in opweave.report().to_dict()["graphs"]}


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, 0.01, amsgrad=True),
        lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1, fused=True),
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True),
        lambda weights: torch.optim.SGD(weights, 0.1),
        lambda weights: torch.optim.RMSprop(weights, 0.01, centered=True, momentum=0.5),
        lambda weights: torch.optim.Adagrad(weights, 0.01),
    ],
)
def test_the_model_and_its_update_are_taken_over(make):
    def program():
        model, seen = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3)).double(), []
        optimizer = make(model.parameters())
        optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.detach().clone()))
        return train(model, optimizer=optimizer), seen

    rows = assert_same(program)
    assert rows["Sequential"]["scheduled_fraction"] == 1 and rows["the optimizer"]["calls"] >= 3


def test_a_frozen_teacher_and_a_submodule_that_the_loop_calls():
    class Teacher(nn.Sequential):
        pass

    def program():
        teacher, holder = Teacher(*network()).eval(), nn.ModuleDict({"student": network()})

        def forward(x):
            with torch.no_grad():
                taught = teacher(x)
            return holder.student(x) + taught

        return train(holder, 12, torch.optim.SGD(holder.parameters(), 0.1), forward)

    rows = assert_same(program)
    assert rows["Teacher without gradients"]["scheduled_fraction"] == rows["Sequential"]["scheduled_fraction"] == 1


def test_the_modules_inside_one_that_cannot_be_captured_are_tried():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x):
            return self.inner(x if x.sum() > 0 else -x)

    def program():
        return train(model := Branching(), 14, torch.optim.SGD(model.parameters(), 0.1))

    rows = assert_same(program)
    assert rows["Branching"]["scheduled_fraction"] == 0 and rows["Sequential"]["scheduled_fraction"] == 1


def test_models_keep_their_attributes_copies_and_pickles():
    model = network()
    train(model, 1)
    names = [set(vars(module)) for module in model.modules()]
    with enabled_without_waiting():
        train(model)
        assert [set(vars(module)) for module in model.modules()] == names
        assert model._compiled_call_impl is None and b"opweave" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        model.zero_grad()
        twin(batch()[0]).sum().backward()
        assert model[0].weight.grad is None and twin[0].weight.grad is not None


def test_a_rejected_batch_has_eagers_message_frames_and_state():
    class Looking(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.table = nn.BatchNorm1d(6).double(), nn.Embedding(3, 6).double()

        def forward(self, x, y):
            return F.dropout(self.norm(x)) + self.table(y)

    errors = []

    def program():
        model = Looking()
        for call in range(9):
            x, y = batch()
            try:
                model(x, y + 5 * (call == 7)).sum().backward()
            except IndexError as error:
                frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
                errors.append((str(error), error.__context__, frames[0], frames[2:]))
        return model.state_dict(), torch.get_rng_state()

    assert assert_same(program)["Looking"]["scheduled_fraction"] == 1
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "place",
    [
        "jit.function_step.FunctionStep._ladder_for",
        "jit.region.Region._prepare",
        "jit.region.Region._timed",
        "api.auto.bet.Bet.place",
        "api.auto.update_kernels.UpdateKernels.update",
    ],
)
def test_a_fault_inside_opweave_does_not_end_the_job(place, monkeypatch):
    def fail(*_):
        raise KeyError("planted")

    def program():
        return train(model := network(), 9, torch.optim.SGD(model.parameters(), 0.1, 0.9))

    monkeypatch.setattr(f"opweave.{place}", fail)
    assert_same(program)
    assert any("a fault inside opweave" in reason for reason in opweave.report().to_dict()["ran_eagerly"])


def test_a_module_whose_first_calls_all_raise_gives_its_own_errors():
    model = network()
    with enabled_without_waiting():
        for _ in range(40):
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                model(torch.ones(5, 7).double())
        train(model)
    assert not any("a fault inside opweave" in reason for reason in opweave.report().to_dict()["ran_eagerly"])


def test_other_front_ends_and_other_threads_are_left_alone():
    with enabled_without_waiting():
        step = opweave.TrainStep(
            model := network(),
            torch.optim.Adam(model.parameters()),
            lambda m, x, y: F.cross_entropy(m(x), y),
            strict=True,
        )
        compiled = torch.compile(network(), backend="eager", fullgraph=True)
        for _ in range(8):
            step(*batch()), compiled(batch()[0])
        thread = threading.Thread(target=train, args=(network(),))
        thread.start(), thread.join()
    assert step.report().to_dict()["scheduled_fraction"] == 1 and not opweave.report().to_dict()["graphs"]


def test_a_debugger_sees_every_call():
    model, entered = network(), []
    with enabled_without_waiting():
        train(model)
        sys.settrace(lambda frame, *_: entered.append(frame.f_code))
        try:
            model(batch()[0])
        finally:
            sys.settrace(None)
    assert entered.count(nn.Linear.forward.__code__) == 2


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_run_and_their_time_is_counted(start):
    def program():
        model, data = network(), TensorDataset(torch.randn(40, 6).double())
        for (x,) in DataLoader(data, 4, shuffle=True, num_workers=1, multiprocessing_context=start):
            model(x).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert assert_same(program)["Sequential"]["scheduled_fraction"] == 1
    assert opweave.report().to_dict()["loading_s"] > 0


def test_eager_code_reuses_its_memory_until_disable():
    def step():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ones = torch.ones(16 << 20)  # malloc maps a block of this size anew each time.
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, ones.data_ptr()

    optimizer = torch.optim.SGD(network().parameters())
    with enabled_without_waiting():
        for _ in range(5):
            optimizer.zero_grad()
        kept = torch.arange(1 << 20)
        faults, address = min(step() for _ in range(4))
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            torch.empty(1 << 50)
    assert faults < 16 and step()[1] != address and torch.equal(kept, torch.arange(1 << 20))


def test_the_report_names_the_users_line_for_a_module_that_stays_eager():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model = Branching(6, 3).double()
    with enabled_without_waiting():
        for _ in range(6):
            line, _ = sys._getframe().f_lineno, model(batch()[0])
    with mock.patch("opweave.api.auto.summary._NOTABLE_SHARE", 0):
        reason = opweave.report().to_dict()["ran_eagerly"][0]
    assert reason.startswith(f"Branching at test_enable.py:{line}: ") and f"at test_enable.py:{line - 5}" in reason


@pytest.mark.parametrize(
    "place", ["jit.region.Region._prepare", "api.auto.bet.Bet.place", "api.auto.update_kernels.UpdateKernels.update"]
)
def test_a_handlers_error_reaches_the_script_and_is_no_fault_of_ours(place, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    def signalled(*args):
        monkeypatch.undo()
        result = original(*args)
        signal.raise_signal(signal.SIGUSR1)
        return result

    model, original = network(), pkgutil.resolve_name(f"opweave.{place}")
    optimizer, steps = torch.optim.Adam(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: steps.append(None))
    monkeypatch.setattr(f"opweave.{place}", signalled)
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with enabled_without_waiting(), pytest.raises(TimeoutError):
            train(model, optimizer=optimizer)
    finally:
        assert signal.signal(signal.SIGUSR1, before) is time_out
    assert optimizer.state[model[0].weight]["step"] == len(steps)
    assert not any("fault" in reason for reason in opweave.report().to_dict()["ran_eagerly"])


def updates_inside_autocast():
    with torch.autocast("cpu"):
        model = nn.Sequential(nn.Linear(6, 3))
        return train(model, 9, torch.optim.SGD(model.parameters(), 0.5), lambda x: model(x.float()))[0]


def swaps_a_weight():
    train(model := network(), optimizer=torch.optim.SGD(model.parameters(), 0.1))
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(8, 6).double()))
    return train(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))


def reads_gradients_after_nesterov_on_lists():
    model = network()
    train(model, optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True))
    return [weight.grad for weight in model.parameters()]


def has_odd_modules_and_arguments():
    class Odd(nn.Linear):
        __hash__ = named_parameters = None

        def forward(self, x, _):
            return super().forward(x)

    model, endless = Odd(6, 3).double(), []
    endless.append(endless)
    with torch.no_grad():
        return [model(batch()[0], endless) for _ in range(6)]


@pytest.mark.parametrize(
    "program",
    [updates_inside_autocast, swaps_a_weight, reads_gradients_after_nesterov_on_lists, has_odd_modules_and_arguments],
)
def test_unusual_programs_run_as_in_eager(program):
    assert_same(program)


def test_after_disable_nothing_is_taken(monkeypatch):
    with enabled_without_waiting():
        train(model := network())
    calls = opweave.report().to_dict()["calls"]
    monkeypatch.setattr(FunctionStep, "__call__", None)
    train(model)
    assert calls and opweave.report().to_dict()["calls"] == calls


@pytest.mark.parametrize(
    ("as_eager_s", "native_s", "begins"), [(60.0, 10.0, "Saved 50.0 s"), (10.0, 60.0, "Lost 50.0 s"), (12, 10, "No")]
)
def test_the_summary_claims_only_what_exceeds_its_doubts(as_eager_s, native_s, begins):
    job = Job()
    job.updates.as_eager_s, job.updates.native_s = as_eager_s, native_s
    assert summary_lines(job)[0].startswith(begins)
    low_s, high_s = report_of(job).saved_s_interval
    assert low_s < as_eager_s - native_s < high_s
