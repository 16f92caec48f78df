"""The audit catches a capture that departs from the user's function, and leaves no trace of its own."""

import contextlib
import gc
import threading
import warnings
from types import FunctionType, SimpleNamespace

import pytest
import torch
from three_ways import assert_same_run, outcome_of, stepper
from torch import nn
from twins import classify, small_batch, small_network

import opweave
from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful import gradients, session, steps
from opweave.capture.dynamo.touched_objects import Touched
from opweave.jit.audit.python_effects import PythonEffects
from opweave.jit.audit.sketches import Undone

front_ends = pytest.mark.parametrize("route", ["step", "compile"])


def ignore_new_settings(patch):
    patch.setattr(steps, "_new_settings", lambda *_: [])


def ignore_deleted_gradients(patch):
    patch.setattr(gradients, "_assign_gradient", lambda *_: gradients._NONE)


def drop_changes_to_objects(patch):
    def write_nothing_back(original, *args, **kwargs):
        pass

    dropping = (torch._dynamo.side_effects.SideEffects, "codegen_update_mutated", write_nothing_back)
    patch.setattr(session, "_FOR_A_FUNCTION", (*session._FOR_A_FUNCTION, dropping))


def without(skipped, add_node):
    return lambda tx, target, *args: None if target is skipped else add_node(tx, target, *args)


def drop_clipping(patch):
    patch.setattr(gradients, "add_node", without(effects.clip_values, gradients.add_node))


def program_with_everything(route):
    model, state = small_network(), {"calls": torch.zeros(())}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        (loss := classify(model, x, y)).backward()
        del model[0].bias.grad
        nn.utils.clip_grad_value_(model[3].parameters(), 0.01)
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        state["calls"] = state["calls"] + 1
        return loss.detach()

    step = step if route == "eager" else opweave.compile(step)
    for _ in range(6):
        yield step(*small_batch()), model, state["calls"]
    return step


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ignore_new_settings, "the new value of"),
        (ignore_deleted_gradients, "the gradient of .*0.bias"),
        (drop_changes_to_objects, "calls"),
        (drop_clipping, "the gradient of .*3"),
    ],
)
def test_a_fault_in_capture_is_caught_and_eagers_result_stays(fault, words, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(opweave.OpweaveWarning, match=f"audit .* differed in .*{words}"):
        facts = assert_same_run(program_with_everything, "compile")
    assert facts["scheduled_fraction"] == 0 and len(facts["audit"]["mismatches"]) == 1


def test_without_a_fault_the_same_step_passes():
    facts = assert_same_run(program_with_everything, "compile")
    assert facts["scheduled_fraction"] == 1 and facts["audit"] == {"passed": 1, "mismatches": [], "skipped": []}


@front_ends
def test_a_graph_that_lets_a_bad_batch_through_is_not_used(route):
    def program(way):
        def loss_fn(model, x, y):
            if not torch.compiler.is_compiling() and x.isnan().any():
                raise ValueError("a bad batch")
            return classify(model, x, y)

        model = small_network()
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        for is_bad in (route == "step", False, True, False, True, False):
            x, y = small_batch()
            yield outcome_of(step, x * (torch.nan if is_bad else 1), y), model
        return step

    with pytest.warns(opweave.OpweaveWarning, match="only your function raised ValueError"):
        assert_same_run(program, route)


@front_ends
def test_side_effects_and_draws_happen_once(route):
    def program(way):
        model, log, seen = nn.Sequential(nn.BatchNorm1d(6).double(), small_network()), [], set()
        model.calls = total = 0

        def loss_fn(model, x, y):
            nonlocal total
            loss = classify(model, x + torch.randn_like(x), y)
            model.calls += 1
            total = total + loss.detach()
            log.append(loss.detach())
            seen.add("a call")
            return loss

        step = stepper(way, model, torch.optim.Adam(model.parameters(), eps=1e-4), loss_fn)
        for _ in range(6):
            yield step(*small_batch()), model, model.calls, total, list(log), len(seen)
        return step

    audit = assert_same_run(program, route)["audit"]
    assert audit["passed"] and not audit["mismatches"]


def test_another_threads_draws_raise_no_alarm():
    model, stop = small_network(), threading.Event()
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters()), classify, strict=True)

    def draw():
        while not stop.wait(0.0001):
            torch.rand(1)

    with contextlib.ExitStack() as stack:
        (thread := threading.Thread(target=draw)).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        for _ in range(8):
            step(*small_batch())
    facts = step.report().to_dict()
    assert facts["scheduled_fraction"] == 1 and not facts["audit"]["mismatches"]


def test_the_report_says_when_eager_cannot_run():
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.Tanh())))
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(4096, 16)

    @opweave.compile(memory_limit=8 * x.nbytes, strict=True)
    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step()
    facts = step.report().to_dict()
    assert facts["scheduled_fraction"] == 1, "the limit holds from the first call"
    assert facts["audit"]["skipped"] == ["eager would pass memory_limit"] and "not audited" in repr(step.report())


class Counting(nn.Module):
    """It can be given a graph break, with a tensor on Python's stack."""

    def __init__(self, breaks):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.breaks, self.calls, self.fault = breaks, torch.zeros(()), None

    def forward(self, x, *, scale=2.0):
        self.calls = self.calls + 1
        hidden = self.norm(self.first(x + torch.randn_like(x)))
        if torch.compiler.is_compiling():
            self.calls = self.calls + (self.fault == "calls")
            hidden = hidden * (1.5 if self.fault == "a tensor" else 1)
            if self.fault == "running_mean":
                self.norm.running_mean.add_(1)
        return self.last(self.between(hidden.tanh() * scale) if self.breaks else hidden)

    @torch.compiler.disable
    def between(self, hidden):
        self.calls = self.calls + 10
        return hidden


def module_program(breaks, fault):
    def program(way):
        model = Counting(breaks).double()
        model.fault, optimizer = fault, torch.optim.SGD(model.parameters(), 0.1)
        compile = {"eager": lambda _: model, "compile": opweave.compile}.get(way)
        called = compile(model) if compile else torch.compile(model, backend="opweave")
        for _ in range(8):
            optimizer.zero_grad()
            (loss := classify(called, *small_batch())).backward()
            optimizer.step()
            yield loss, model, model.calls
        return SimpleNamespace(report=lambda: opweave.report(called))

    return program


@pytest.mark.parametrize("route", ["compile", "backend"])
@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "in pieces"])
@pytest.mark.parametrize("fault", [None, "calls", "running_mean", "a tensor"])
def test_a_module_is_audited_whole_or_in_pieces(route, breaks, fault):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", opweave.OpweaveWarning)
        facts = assert_same_run(module_program(breaks, fault), route)
    audit = facts["audit"]
    if fault:
        words = "the result" if fault == "a tensor" and not breaks else fault
        assert len(audit["mismatches"]) == 1 and words in audit["mismatches"][0]
        assert facts["scheduled_fraction"] == 0 and any("audit" in reason for reason in facts["ran_eagerly"])
    else:
        assert audit == {"passed": 1 + breaks, "mismatches": [], "skipped": []} and facts["scheduled_fraction"] > 0.5
    assert gc.isenabled()


@pytest.mark.parametrize("between", ["a hook", "sparse gradients"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_step_with_python_before_its_update_is_audited(between, is_faulty):
    def loss_fn(model, tokens):
        return model(tokens).square().mean() * (2 if is_faulty and torch.compiler.is_compiling() else 1)

    def program(way):
        model, hooked = nn.Sequential(nn.Embedding(9, 4, sparse=between != "a hook"), nn.Linear(4, 2)), []
        if between == "a hook":
            model[1].weight.register_hook(lambda gradient: hooked.append(1) or gradient / 2)
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        for _ in range(5):
            yield step(torch.randint(9, (5,))), model, len(hooked)
        return step

    with pytest.warns(opweave.OpweaveWarning, match="audit") if is_faulty else contextlib.nullcontext():
        audit = assert_same_run(program, "step")["audit"]
    assert (audit["passed"], len(audit["mismatches"]), audit["skipped"]) == (not is_faulty, is_faulty, [])


def test_the_note_that_a_warning_leaves_among_globals_is_no_difference():
    scope = {"__name__": "script", "warnings": warnings}
    noted = PythonEffects([Touched(scope, "globals", is_changed=False, source=None)], names=())
    noted.take_back(Undone())
    with warnings.catch_warnings(action="ignore"):
        FunctionType(compile("warnings.warn('overflow')", "script", "exec"), scope)()
    assert "__warningregistry__" in scope and noted.difference(0.0, is_complete=True) is None
    scope["other"] = 1
    assert noted.difference(0.0, is_complete=True)
