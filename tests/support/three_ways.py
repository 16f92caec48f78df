"""Runs one training program in plain PyTorch and through a front end, and compares all that it leaves behind."""

import pytest
import torch
from twins import PlainLoop

import opweave

all_routes = pytest.mark.parametrize("route", ["step", "compile", "backend"])


def stepper(route, model, optimizer, loss_fn, **options):
    """A function that makes one step, with the front end's `report`."""
    if route == "step":
        return opweave.TrainStep(model, optimizer, loss_fn, **options)
    if route == "compile":

        def step(*batch):
            optimizer.zero_grad()
            loss = loss_fn(model, *batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return opweave.compile(step, **options)
    called = torch.compile(loss_fn, backend="opweave") if route == "backend" else loss_fn
    loop = PlainLoop(model, optimizer, called)
    loop.report = lambda: opweave.report(called)
    return loop


def outcome_of(step, *batch):
    """The result, or the error's type with the first words of its message."""
    try:
        return step(*batch)
    except opweave.OpweaveError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:18]}"


def assert_same_run(program, route, tolerance=1e-4):
    """`program(route)` yields what can be seen after each call, and returns its step. Gives the step's report."""
    runs = []
    for way in ("eager", route):
        torch.manual_seed(0)
        seen, calls = [], program(way)
        while True:
            try:
                seen.append([_frozen(next(calls)), torch.get_rng_state(), torch.is_grad_enabled()])
            except StopIteration as end:
                step = end.value
                break
        runs.append(seen)
    for call, (expected, actual) in enumerate(zip(*runs, strict=True)):
        assert _words(actual) == _words(expected), f"call {call}: {_words(actual)}"
        torch.testing.assert_close(
            _numbers(actual),
            _numbers(expected),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, call=call: f"call {call}: {text}",
        )
    return step.report().to_dict()


def _frozen(value):
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        state = value.state_dict()
        return _frozen(state.get("state", state))
    if isinstance(value, dict):
        return _frozen(list(value.values()))
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _leaves(value):
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]


def _words(value):
    return [leaf if isinstance(leaf, str) else None for leaf in _leaves(value)]


def _numbers(value):
    return [leaf for leaf in _leaves(value) if not isinstance(leaf, str)]
