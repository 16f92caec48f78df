"""Python's objects that a step shares with hooks on weights, or with another thread."""

import threading
import time

import pytest
import torch
from stories import may_fall_back
from three_ways import all_routes, assert_same_run, stepper
from twins import classify, small_batch, small_network

import opweave


class State:
    def __init__(self, **values):
        vars(self).update(values)


@may_fall_back
@all_routes
@pytest.mark.parametrize("hooked_at", [0, 5])
@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "in pieces"])
def test_a_hook_on_a_weight_sees_what_this_call_has_stored(route, hooked_at, breaks):
    def program(way):
        model, state, total = small_network(), State(calls=torch.zeros(())), torch.zeros(())

        def loss_fn(model, x, y):
            if breaks:
                torch._dynamo.graph_break()
            state.calls = state.calls + 1
            return classify(model, x, y)

        def add_up(_):
            total.add_(state.calls)

        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        for call in range(10):
            if call == hooked_at:
                model[0].weight.register_hook(lambda gradient: gradient / state.calls)
                model[0].bias.register_post_accumulate_grad_hook(add_up)
            yield step(*small_batch()), model, total
        return step

    facts = assert_same_run(program, route)
    assert facts["scheduled_fraction"] > 0.4, facts["ran_eagerly"]


@may_fall_back
@pytest.mark.parametrize("hooked_at", [0, 5])
@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "in pieces"])
def test_a_function_sees_what_a_hook_has_stored(hooked_at, breaks):
    def program(way):
        model, seen = small_network(), {"norm": torch.zeros((), dtype=torch.float64)}

        def step(x, y):
            if breaks:
                torch._dynamo.graph_break()
            classify(model, x, y).backward()
            return seen["norm"] * 2

        step = step if way == "eager" else opweave.compile(step)
        for call in range(10):
            if call == hooked_at:
                model[0].weight.register_hook(lambda gradient: seen.update(norm=gradient.norm()))
            yield step(*small_batch())
        return step

    assert_same_run(program, "compile")


@may_fall_back
@all_routes
def test_what_another_thread_appends_meanwhile_is_kept(route):
    model, log, run, stop = small_network(), [], State(scale=2.0, fetched=0), threading.Event()

    def monitor():
        while not stop.is_set():
            if not torch.compiler.is_compiling():  # A list that changes during a trace is left to eager.
                log.append("monitor")
                run.fetched += 1
            time.sleep(0.0002)

    def loss_fn(model, x, y):
        loss = classify(model, x, y) * run.scale
        log.append(loss.detach())
        return loss

    step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
    (thread := threading.Thread(target=monitor)).start()
    try:
        for _ in range(8):
            step(*small_batch(2000))
    finally:
        stop.set()
        thread.join()
    assert (log.count("monitor"), len(log)) == (run.fetched, run.fetched + 8) and run.fetched
    assert not step.report().to_dict()["audit"]["mismatches"]


@may_fall_back
def test_a_buffer_that_is_filled_after_a_graph_break_raises_no_alarm():
    @opweave.compile
    def function(x):
        result, doubled = torch.empty(500, 40), x * 2
        torch._dynamo.graph_break()
        return result.copy_(doubled).sin()

    for _ in range(6):
        torch.testing.assert_close(function(x := torch.randn(500, 40)), (x * 2).sin())
    assert function.report().to_dict()["audit"] == {"passed": 2, "mismatches": [], "skipped": []}
