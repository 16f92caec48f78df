"""Stands between Dynamo and the graph of a whole function, until that graph has agreed with the function itself.

The first call is made twice. Dynamo's bytecode runs on the results of a dry run, and its changes to Python's objects
are noted and taken back. Then the user's function runs for real, and the two are compared.
"""

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweave.capture.draws import mark_draws, private_draws
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.dynamo.modes import modes_restored_on_error
from opweave.capture.dynamo.touched_objects import Touched, touched_objects
from opweave.capture.dynamo.undo import UndoneError
from opweave.jit.audit.python_effects import PythonEffects, can_be_taken_back
from opweave.jit.audit.rehearsal import Rehearsal
from opweave.jit.audit.sketches import ANYTHING, difference_between, outline_of
from opweave.jit.captured_graph import Outputs
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.gradient_graph import GradientGraph
from opweave.jit.program_graph import ProgramGraph
from opweave.reports.audits import Audits
from opweave.runtime.cpu.executor import in_recycled_memory, release_recycled_memory

_MOST_TRIES = 3
ON_A_GPU = "on a GPU, each plan is compared with the traced graph instead"
_CUSTOM_OPERATOR = "a custom operator would run twice"
_BEYOND_THE_LIMIT = "eager would pass memory_limit"
_UPDATE_IN_PYTHON = "hooks or sparse gradients come between the backward pass and the update, and would run twice"
_OTHER_DRAWS = "another thread kept drawing random numbers"


class _SkipError(Exception):
    """The graph cannot be audited."""


class DryCall:
    """What the captured function has done in a dry call, until the user's function has run."""

    def __init__(self, audit: "Audit", names: Sequence[str]) -> None:
        self._audit, self._names = audit, names
        self.rehearsal: Rehearsal | None = None
        self.error = ""  # What the dry run raised, if it did.
        self.random_state: torch.Tensor | None = None
        self.python: PythonEffects | None = None
        self.outdated: set[int] = set()  # The inputs' storages.
        self._result: Any = ANYTHING

    def take_back(self, result: Any = ANYTHING) -> None:
        if self.python:
            self.python.take_back(self.outdated)
        if result is not ANYTHING:
            self._result = outline_of(result, self.outdated)

    def compare_with(self, run_function: Callable[[], Any]) -> Any:
        """Runs the user's function, and returns its result."""
        release_recycled_memory()
        try:
            result = run_function()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self.rehearsal:
                self._audit.reject(f"only your function raised {type(error).__name__}", may_raise=False)
            raise
        if self.rehearsal is None:
            self._audit.reject(f"only the graph raised {self.error}")
        elif self._has_other_draws():
            self._audit.try_again()
        elif difference := self._difference(self.rehearsal, result):
            self._audit.reject(f"they differed in {difference}")
        else:
            self._audit.accept()
        return result

    def _has_other_draws(self) -> bool:
        return threading.active_count() > 1 and not self._has_same_random_state()

    def _has_same_random_state(self) -> bool:
        return self.random_state is not None and torch.equal(self.random_state, torch.get_rng_state())

    def _difference(self, rehearsal: Rehearsal, result: Any) -> str | None:
        if not self._has_same_random_state():
            return "the random numbers that they drew"
        with torch.autocast("cpu", enabled=False):
            return (
                difference_between(self._result, outline_of(result), rehearsal.tolerance, "the result")
                or (self.python and self.python.difference(rehearsal.tolerance))
                or rehearsal.difference(self._names)
            )


class Audit:
    def __init__(
        self,
        graph: FunctionGraph,
        run: Callable[..., Outputs],
        host_code: HostCode,
        log: Audits,
        dry_calls: list[DryCall],
    ) -> None:
        """Make it from a backend. After a dry call, its caller finds that in `dry_calls` and must finish it."""
        self._graph, self._run, self._host_code, self._log, self._dry_calls = graph, run, host_code, log, dry_calls
        self._touched: list[Touched] | None = touched_objects()  # They are known only for the first call.
        self._is_trusted = False
        self._mismatch: str | None = None
        self._tries = 0

    def __call__(self, *inputs: Any) -> Outputs:
        if self._is_trusted:
            return self._run(*inputs)
        if self._mismatch:
            self._graph.begin_call()
            self._graph.give_up(self._mismatch)
            raise UndoneError
        flags = [(item, item.requires_grad) for item in inputs if isinstance(item, torch.Tensor)]
        try:
            outputs = self._host_code.around(self._rehearse)(*inputs)
            self._dry_calls[-1].python = PythonEffects(self._touched or ())
            return outputs
        except _SkipError as skip:
            if reason := str(skip):
                self._skip(reason)
        finally:
            self._touched = None
            for tensor, flag in flags:
                if tensor.requires_grad != flag:
                    tensor.requires_grad_(flag)
        return self._run(*inputs)

    def accept(self) -> None:
        self._is_trusted = True
        self._log.passed += 1

    def reject(self, difference: str, may_raise: bool = True) -> None:
        self._mismatch = f"the audit compared its graph with your own function, and {difference}"
        self._log.mismatches.append(difference)
        if may_raise:
            self._graph.give_up(self._mismatch)

    def try_again(self) -> None:
        self._tries += 1
        if self._tries == _MOST_TRIES:
            self._skip(_OTHER_DRAWS)

    def _skip(self, reason: str) -> None:
        self._is_trusted = True
        self._log.skip(reason)

    def _rehearse(self, *args: Any) -> Outputs:
        graph, form = self._graph, self._form_to_audit(args)
        graph.context.catch_up()
        call, tensors = DryCall(self, graph.traced.names), graph.traced.tensors(args)
        try:
            with modes_restored_on_error(), in_recycled_memory():
                self._dry_run(form, args, call)
        except _SkipError:
            raise
        except Exception as error:
            call.error = traceback.format_exception_only(error)[0].splitlines()[0][:160]
            traceback.clear_frames(error.__traceback__)
        form.begin_call()
        form.is_steady = False
        self._dry_calls.append(call)
        if call.rehearsal is None or self._touched is None or not can_be_taken_back(self._touched):
            raise UndoneError  # Only tensors can be compared.
        outputs, call.rehearsal.outputs = call.rehearsal.outputs, []
        if isinstance(form, GradientGraph):
            outputs = form.cut.rest.forward(*args, *outputs)
        call.outdated = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        return graph.traced.with_identities(outputs, args)

    def _form_to_audit(self, args: Sequence[Any]) -> ProgramGraph:
        graph = self._graph
        if graph.context.gpu:
            raise _SkipError(ON_A_GPU)
        if graph.traced.has_custom_operators:
            raise _SkipError(_CUSTOM_OPERATOR)
        form = graph.form_for(args)
        if isinstance(form, GradientGraph) and form.cut.has_rest:
            raise _SkipError(_UPDATE_IN_PYTHON)
        if form.exceeds_memory_limit(args):
            raise _SkipError(_BEYOND_THE_LIMIT)
        return form

    def _dry_run(self, form: ProgramGraph, args: Sequence[Any], call: DryCall) -> None:
        if (capture := form.dry_entry(args).capture) is None:
            other = self._graph.gradient_graph
            has_another_program = other and other is not form and other.dry_entry(args).capture
            raise _SkipError(_UPDATE_IN_PYTHON if has_another_program else "")  # Without a program, eager runs.
        with private_draws(torch.get_rng_state()):
            compares_gradients = not self._graph.traced.has_hooked_leaves(args)
            call.rehearsal = Rehearsal(capture, form.traced.tensors(args), compares_gradients)
            call.random_state = mark_draws().clone()
