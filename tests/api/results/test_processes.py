"""Forks, threads, crashes and state that must not pile up."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import run
from torch import nn
from twins import Twins, classify, small_batch, small_network

import opweave
from opweave.runtime.cpu.runner import CpuRunner


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [("ConvTranspose2d(6, 5, 1, stride=2, output_padding=1)", "3, 6, 11, 13"), ("Conv2d(3, 48, 1, 2)", "3, 3, 14, 10")],
    ids=["transposed", "plain"],
)
def test_a_strided_product_of_few_channels_leaves_the_heap_whole(layer, sizes):
    program = f"""
        twins = Twins(nn.{layer}, lambda m, x: m(x).square().mean(), tolerance={{"rtol": 1e-3, "atol": 1e-4}})
        print(twins.train(60, lambda: [torch.randn({sizes})]).scheduled_fraction)
    """
    assert run(program)[0] == "1.0\n"


@pytest.mark.parametrize("options", ["", "threads=2", "route='backend'"])
@pytest.mark.parametrize("parents_threads", [1, 2])
def test_a_settled_step_trains_in_a_forked_child(options, parents_threads):
    program = f"""
        import functools, os, signal, warnings
        from opweave.runtime.context import Settings
        from opweave.api import backend
        backend.Settings = functools.partial(Settings, strict=True)  # Or eager might win the race.
        warnings.simplefilter("error", opweave.OpweaveWarning)
        torch.set_num_threads({parents_threads})
        batch = lambda: (torch.randn(256, 256, dtype=torch.float64), torch.randint(3, (256,)))
        twins = Twins(nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3)).double(), {options})
        twins.train(42, batch)
        if os.fork() == 0:
            signal.alarm(60)
            str(twins.report())  # The latest scheduled call is still the parent's.
            torch.set_num_threads(1)
            print(twins.train(30, batch).scheduled_fraction, flush=True)  # Eager may be in the middle of a turn.
            os._exit(0)
        print(os.wait()[1])
        twins.train(2, batch)
    """
    output, errors = run(program)
    assert output.split() == ["1.0", "0"], errors


def test_a_later_thread_count_is_followed():
    before = torch.get_num_threads()
    twins = Twins(small_network()).train(3)
    try:
        torch.set_num_threads(1)
        assert twins.train(3).report().to_dict()["threads"] == 1
    finally:
        torch.set_num_threads(before)


def test_calls_from_two_threads_take_turns():
    """With one batch and no draws, the order of the turns does not matter."""
    twins, batch = Twins(small_network().eval()), small_batch()
    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda _: twins.step(*batch), range(80)))
    expected = [twins.reference(*batch).detach() for _ in range(80)]
    torch.testing.assert_close(sorted(losses), sorted(expected))
    twins.assert_alike()
    assert twins.step.settled


def test_a_compiled_model_serves_two_threads():
    model = small_network().eval()
    compiled = torch.compile(model, backend="opweave")

    def gradients(called, batch):
        return torch.autograd.grad(classify(called, *batch), list(model.parameters()))

    batches = [small_batch() for _ in range(120)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda batch: gradients(compiled, batch), batches))
    torch.testing.assert_close(found, [gradients(model, batch) for batch in batches])


@pytest.mark.parametrize("end", ["flush", "a whole accumulation"])
def test_eager_calls_under_one_autocast_see_the_new_weights(end):
    model, x = nn.Linear(4, 1), torch.ones(2, 4)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 1.0), lambda m, x: m(x).mean(), accumulate=4)
    with torch.autocast("cpu"):
        for _ in range(3):
            step(x)
        model(x)
        step.flush() if end == "flush" else step(x)
        inside = model(x)
    with torch.autocast("cpu"):
        assert torch.equal(inside, model(x))


def test_programs_are_dropped_with_their_shape(monkeypatch):
    monkeypatch.setattr("opweave.jit.shapes.MOST_SHAPES", 5)
    monkeypatch.setattr("opweave.jit.shapes._FREE_RECORDINGS", 1000)
    gc.collect()
    programs = lambda: sum(type(item) is CpuRunner for item in gc.get_objects())  # noqa: E731
    before, model = programs(), nn.Linear(2, 1)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean(), memory_limit="1GiB")
    for size in range(2, 30):
        for _ in range(3):
            step(torch.ones(size, 2 * size + 1, 2))
    gc.collect()
    assert programs() - before <= 5 + 1  # The first shape has a graph of its own.


@pytest.mark.parametrize("route", ["step", "function"])
def test_a_child_forked_beside_a_call_in_progress_can_call_too(route):
    program = f"""
        import os, signal, threading, warnings
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        inside, go_on = threading.Event(), threading.Event()

        @torch.library.custom_op("forked::pause", mutates_args=())
        def pause(x: torch.Tensor) -> torch.Tensor:
            if threading.current_thread() is not threading.main_thread():
                inside.set()
                go_on.wait(100)
            return x.clone()

        pause.register_fake(torch.empty_like)
        model, loss_fn = nn.Linear(3, 1), lambda m, x: m(pause(x)).mean()
        if {route == "step"}:
            step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0), loss_fn, strict=True)
        else:
            step = opweave.compile(lambda x: loss_fn(model, x).detach(), strict=True)
        expected = [step(torch.ones(2, 3)) for _ in range(3)][0]
        (thread := threading.Thread(target=step, args=[torch.ones(2, 3)])).start()
        assert inside.wait(100)
        if os.fork() == 0:
            signal.alarm(60)
            print(all(torch.allclose(step(torch.ones(2, 3)), expected) for _ in range(3)), flush=True)
            os._exit(0)
        print(os.wait()[1])
        go_on.set()
        thread.join()
    """
    output, errors = run(program)
    assert output.split() == ["True", "0"], errors


def test_a_custom_operator_may_call_compiled_code_from_a_lane_or_another_thread():
    program = """
        import faulthandler
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(120, exit=True)
        pool = ThreadPoolExecutor(1)
        function = opweave.compile(lambda x: x.sin() + 1, strict=True)
        region = torch.compile(lambda x: x.cos() + 1, backend="opweave")

        @torch.library.custom_op("nested::call", mutates_args=())
        def call(x: torch.Tensor) -> torch.Tensor:
            return function(x) + region(x) + pool.submit(function, x).result()

        call.register_fake(torch.empty_like)
        twins = Twins(nn.Linear(6, 3).double(), lambda m, x, y: classify(m, call(x), y) + classify(m, call(-x), y))
        print(twins.train(12).scheduled_fraction)
    """
    assert run(program)[0] == "1.0\n"
