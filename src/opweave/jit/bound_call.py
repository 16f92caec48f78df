"""A settled call of one program. The executor holds its state, checks its leaves, sets gradients and times it."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.recording import Capture
from opweave.ir.program import Ref
from opweave.jit.program_cache import CacheEntry
from opweave.jit.spent import as_spent
from opweave.runtime.cpu.executor import custom_operator_may_be_waiting
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.runtime.interrupts import InterruptShield
from opweave.search.trial import Trial

# While close choices are raced, short runs are reported in threes. The search ignores those that it has not asked for.
_SHORT_RUN_S, _SHORT_RUNS_IN_A_VISIT = 1e-3, 3


class BoundCall:
    def __init__(
        self, traced: TracedGraph, entry: CacheEntry, runner: CpuRunner, signature: Signature, shield: InterruptShield
    ) -> None:
        assert entry.capture is not None and entry.state_inputs is not None
        self.runner, self._capture, self._shield = runner, entry.capture, shield
        self._lengths, self._lengths_in = signature.lengths, _getter_of(traced.length_positions or ())
        self._tensors_in = _getter_of(traced.tensor_positions)
        self._optimizers: list[Any] = [(each.reader, *each.stamp, each.has_updates) for each in entry.state_inputs]
        self._returns_only_tensors = all(type(output) is Ref for output in self._capture.outputs)
        self._state_inputs, self._leaves = entry.state_inputs, _leaves_of(traced, self._capture)
        self._runs_left = 0
        self._trial: Trial | None = None  # The one whose plan is bound.

    @classmethod
    def of(
        cls, traced: TracedGraph, entry: CacheEntry, runner: CpuRunner, signature: Signature, shield: InterruptShield
    ) -> "BoundCall | None":
        """None if calls need Python for more than this does."""
        assert entry.capture is not None
        has_other_effects = any(entry.capture.effects._replace(stepped=()))
        is_unusual = traced.length_positions is None or traced.has_repeats or traced.written_through_data
        if has_other_effects or is_unusual or runner.is_searching or not runner.variants.are_checked_for_good:
            return None
        return cls(traced, entry, runner, signature, shield)

    def _bind(self, trial: Trial) -> None:
        self._plan, self._trial = self.runner.load(trial)[0], trial
        state = [tensor for each in self._state_inputs for tensor in each.state]
        self._plan.bind(state, sum(type(output) is Ref for output in self._capture.outputs), self._leaves)

    def report_runs(self) -> list[float]:
        """Tells the runner how long the runs took that it has not heard of. Also returns those times."""
        self._runs_left = 0
        if self._trial is None or custom_operator_may_be_waiting():
            return []
        runs_s = reported_s = self._plan.take_runs_s()
        if runs_s and (watch := self.runner.tuner.watch):
            scale = self.runner.as_tuned_s(1.0)
            watch.pass_over([run_s * scale for run_s in runs_s[:-1]])
            reported_s = runs_s[-1:]
        for run_s in reported_s:
            self.runner.finished(self._trial, run_s)
        return runs_s

    def _begin_visit(self) -> bool:
        """Follows the search to its next trial. False if it has begun again, which needs each run's timeline."""
        are_short = max(self.report_runs(), default=_SHORT_RUN_S) < _SHORT_RUN_S
        runner, watch = self.runner, self.runner.tuner.watch
        if runner.is_searching:
            return False
        if runner.trial is not self._trial:
            try:
                self._bind(runner.trial)
            except UnschedulableError:  # The usual way meets it too, and falls back.
                return False
        if watch:
            self._runs_left = watch.calls_left_in_visit
        else:
            self._runs_left = _SHORT_RUNS_IN_A_VISIT if are_short else 1
        return True

    def run(self, args: Sequence[Any]) -> list[Any] | None:
        """None if something has changed. Then nothing has run."""
        if self._lengths_in(args) != self._lengths or custom_operator_may_be_waiting():
            return None
        inputs = self._tensors_in(args)
        for reader, serial_number, state_stamp, has_updates in self._optimizers:
            view = reader.view()
            if view.serial_number != serial_number or view.state_stamp() != state_stamp:
                return None
            if has_updates:
                inputs += (view.settings,)
        if not (self._runs_left or self._begin_visit()):
            return None
        self._shield.hold()
        try:
            outputs: list[Any] = self._plan.run_bound(inputs, self._shield.would_raise)
        except InputsRefusedError:
            self._shield.release()
            return None
        self._runs_left -= 1
        if not self._returns_only_tensors:
            outputs = self._capture.unpack_outputs(iter(outputs))
        for position in self._capture.outputs_with_history:
            outputs[position] = as_spent(outputs[position])
        return outputs


def _getter_of(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """It always gives a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _leaves_of(traced: TracedGraph, capture: Capture) -> list[tuple[int, bool, bool]]:
    """As `LoadedPlan.bind` takes them. A gradient that the program would have to add to stops the call."""
    gets_gradient = {position: bool(parts) for position, parts in capture.gradients}
    leaves = []
    for position, among_inputs in enumerate(traced.tensor_positions):
        if position in gets_gradient or among_inputs in traced.leaves:
            drops = position in gets_gradient and traced.is_cleared_first(among_inputs)
            leaves.append((position, drops, gets_gradient.get(position, False)))
    return leaves
