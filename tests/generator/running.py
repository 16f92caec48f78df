"""Runs a program's source in this process, and leaves the process as it was."""

import contextlib
import io
import itertools
import linecache
import logging
import os
import random
import sys
import types
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from generator.comparison import compare
from generator.editing import after_the_edit, before_the_edit, is_edited, other_modules
from generator.front_ends import ExecutorWatch, Opweave, Plain
from generator.hurrying import hurried_for
from generator.observation import MODULE_PREFIX, observed
from generator.rounding import OtherRounding
from generator.verdict import NATIVE_CALLS_TO_COUNT, Verdict

NOISY_RUNS = 10
_numbers = itertools.count()


@dataclass
class Run:
    calls: list = field(default_factory=list)  # What was `observed` after each.
    messages: dict = field(default_factory=dict)  # Of errors, by call.
    ending: BaseException | None = None  # An error outside the step.

    @property
    def flaw(self):
        """In eager, a sign that a rule or an edit has written nonsense."""
        undefined = [text for text in self.messages.values() if text.startswith(("NameError", "UnboundLocalError"))]
        return repr(self.ending) if self.ending else next(iter(undefined), None)


def judge(source, front_end, front=Opweave, noisy_runs=NOISY_RUNS):
    """Runs the source in eager and through `front`."""
    expected = run(source, Plain)
    if expected.flaw:
        return Verdict(flaw=expected.flaw)
    watch = ExecutorWatch()

    def look(variables):
        watch.compiled = variables["compiled"]
        if front is Opweave and watch.native_calls < NATIVE_CALLS_TO_COUNT:
            watch.look(variables["compiled"])

    with hurried_for(source):
        name = _new_name()
        if is_edited(source):  # It fills the cache.
            run(before_the_edit(source), front, name=name)
        got = run(source, front, look, name, watch.look_at_audits if front is Opweave else None)
    noisy = (run_with_other_rounding(source, seed).calls for seed in range(noisy_runs))
    comparison = compare(expected.calls, got.calls, front_end, noisy)
    facts = {
        "native_calls": watch.native_calls,
        "reasons": tuple(watch.reasons),
        "is_cut_short": comparison.is_cut_short,
    }
    if (difference := comparison.difference) is None:
        if watch.mismatches:  # A hidden fault, or a false alarm.
            return Verdict(f"the audit found that {watch.mismatches[0]}", "audit", **facts)
        return Verdict(**facts)
    message = got.messages.get(difference.call) or expected.messages.get(difference.call)
    if got.ending and difference.call == len(got.calls):
        message = f"outside the step, {got.ending!r}"
    text = f"{difference} [{message:.300}]" if message else str(difference)
    was_refused = difference.aspect == "error" and difference.got == "OpweaveError"
    return Verdict(text, "refusal" if was_refused else difference.aspect, difference.call, **facts)


def run_with_other_rounding(source, seed, front=Plain):
    with OtherRounding(seed):
        return run(source, front)


def run(source, front, after_call=None, name=None, at_end=None):
    """`front` is like `Plain`. `after_call` gets the program's variables."""
    result, printed, source = Run(), io.StringIO(), after_the_edit(source)

    def observe(variables):
        if isinstance(error := variables["result"], Exception):
            result.messages[len(result.calls)] = f"{type(error).__name__}: {' '.join(str(error).split())}"
        result.calls.append(observed(variables) | {("stdout", "text"): printed.getvalue()})
        if after_call:
            after_call(variables)

    with (
        _fresh_module(source, name or _new_name()) as module,
        other_modules() as module_of,
        _fresh_process(),
        contextlib.redirect_stdout(printed),
    ):
        module.front, module.observe, module.module_of = front, observe, module_of
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except Exception as error:
            result.ending = error
        finally:
            if at_end:  # A reset drops the backend's reports.
                at_end()
            if not issubclass(front, Plain):
                Opweave.until_the_end.close()
                torch.compiler.reset()
    return result


def _new_name():
    """Dynamo remembers by file name which sizes and numbers have changed."""
    return f"{MODULE_PREFIX}{next(_numbers)}"


@contextlib.contextmanager
def _fresh_module(source, name):
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = path = f"{name}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    try:
        yield module
    finally:
        del sys.modules[name]
        linecache.cache.pop(path, None)


@contextlib.contextmanager
def _fresh_process():
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    softsign = torch.nn.Softsign.forward
    random.seed(0)
    np.random.seed(0)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), mock.patch.dict(os.environ):
            yield
    finally:
        logging.disable(logging.NOTSET)
        torch.set_default_dtype(dtype)
        torch.nn.Softsign.forward, torch.backends.cudnn.benchmark = softsign, False
        torch.backends.mha.set_fastpath_enabled(True)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic)
