"""Runs Dynamo's bytecode on the results of dry runs, and compares what it did with what the user's code then does."""

import gc
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from opweave.capture.draws import mark_draws, private_draws
from opweave.capture.dynamo.detour import FrameCall
from opweave.capture.dynamo.faithful.logs import holding_back_appends
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.dynamo.modes import modes_restored
from opweave.capture.dynamo.thread_state import WATCHED, is_being_watched
from opweave.capture.dynamo.touched_objects import Touched
from opweave.capture.dynamo.undo import UndoneError
from opweave.capture.errors import UncapturableError
from opweave.jit.audit.python_effects import PythonEffects, can_be_taken_back
from opweave.jit.audit.rehearsal import ForwardRehearsal, ProgramRehearsal, Rehearsal
from opweave.jit.audit.sketches import ANYTHING, Undone, difference_between, is_sketchable, outline_of
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.gradient_graph import GradientGraph
from opweave.runtime.autocast import without_autocast
from opweave.runtime.cpu.executor import in_recycled_memory, release_recycled_memory
from opweave.runtime.cuda.device import Gpu

Rehearse = Callable[[Sequence[Any]], Rehearsal]
BEYOND_THE_LIMIT = "eager would pass memory_limit"
_NO_PROGRAM = "a piece that runs eagerly may have effects of its own, which would happen twice"


class UnauditableError(Exception):
    """The graph is to run without an audit. Its text is the reason, if the report should give one."""


class PostponedError(Exception):
    """This call cannot be audited, but a later one may."""


class _StopError(Exception):
    """The dry call has come as far as it can."""


class DryCall:
    def __init__(self, touched: Sequence[Touched] | None, names: Collection[str], graph_count: int) -> None:
        """Without the `touched` objects, only the graph's inputs and their gradients are compared."""
        self._touched = touched if touched is not None and can_be_taken_back(touched) else None
        self._names, self._graphs_left = names, graph_count
        self.is_comparable, self.is_judged = True, False
        self.error = ""  # What the dry run raised, if it did.
        self.appended: dict[int, list[type]] = {}  # By the id of a list: the types of what it would have got.
        self._rehearsals: list[Rehearsal] = []
        self._gpu: Gpu | None = None
        self._random_state: torch.Tensor | None = None  # As the dry runs leave it.
        self._python: PythonEffects | None = None
        self._undone = Undone()
        self._outputs: list[weakref.ref[torch.Tensor]] = []
        self._result: Any = ANYTHING
        self._kept_at_break: list[Any] | None = None  # The outlines of the outputs that are needed after the break.
        self._collects_garbage = False

    def run(self, call: FrameCall) -> None:
        """It leaves no trace."""
        try:
            with holding_back_appends() as self._undone.appended, suppress(_StopError), modes_restored():
                self._result = outline_of(call.run_captured(self._stop_at_break), self._undone)
        except (UnauditableError, PostponedError, UncapturableError):
            raise
        except UndoneError:  # This call does not fit the graph.
            raise PostponedError from None
        except Exception as error:
            self.error = traceback.format_exception_only(error)[0].splitlines()[0][:160]
            traceback.clear_frames(error.__traceback__)
        finally:
            if self._python:
                self._python.take_back(self._undone)
        self.appended = {log: list(map(type, items)) for log, items in self._undone.appended.items()}
        self._undone.appended = {}
        if not self._gpu:
            release_recycled_memory()

    def rehearse(
        self, graph: CapturedGraph, host_code: HostCode, inputs: Sequence[Any], own_way: Rehearse | None = None
    ) -> Outputs:
        """Stands in for the graph."""
        flags = [(item, item.requires_grad) for item in inputs if isinstance(item, torch.Tensor)]
        try:
            outputs = host_code.around(partial(self._rehearse, graph, own_way))(*inputs)
        finally:
            for tensor, flag in flags:
                if tensor.requires_grad != flag:
                    tensor.requires_grad_(flag)
        self._graphs_left -= 1
        if self._graphs_left:
            return outputs
        if self._touched is None:
            raise _StopError
        self._python = PythonEffects(self._touched, self._names)
        self._outputs = [weakref.ref(item) for item in outputs if isinstance(item, torch.Tensor)]
        return outputs

    def _rehearse(self, graph: CapturedGraph, own_way: Rehearse | None, *args: Any) -> Outputs:
        graph.begin_audit(args)
        if is_being_watched():  # The watcher would see the dry run too.
            graph.fallbacks.setdefault(WATCHED, 0.0)
            raise PostponedError
        graph.context.catch_up()
        self._gpu = graph.context.gpu
        tensors = graph.traced.tensors(args)
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        self._undone.outdated |= {tensor.untyped_storage().data_ptr() for tensor in tensors if is_sketchable(tensor)}
        if own_way:
            with self._dry_run(keeps_draws=True):
                rehearsal = own_way(args)
        elif isinstance(graph, FunctionGraph):
            rehearsal = self._rehearse_function(graph, args)
        elif graph.traced.problem or graph.traced.input_problem(args):
            raise UnauditableError(_NO_PROGRAM)
        else:
            with self._dry_run(keeps_draws=True):
                rehearsal = ForwardRehearsal(graph.traced, args)
        self._rehearsals.append(rehearsal)
        if (outputs := rehearsal.take_outputs()) is None:
            raise _StopError
        self._undone.outdated |= {outputs[at].untyped_storage().data_ptr() for at in graph.traced.uninitialised_outputs}
        return graph.traced.with_identities(outputs, args)

    def _rehearse_function(self, graph: FunctionGraph, args: Sequence[Any]) -> Rehearsal:
        forms = list(dict.fromkeys(filter(None, [graph.form_for(args), graph.gradient_graph])))
        if forms[0].exceeds_memory_limit(args):
            raise UnauditableError(BEYOND_THE_LIMIT)
        for form in forms:
            with self._dry_run(keeps_draws=False):
                capture = form.dry_entry(args).capture
            if capture:
                cut = form.cut if isinstance(form, GradientGraph) else None
                with self._dry_run(keeps_draws=True):
                    return ProgramRehearsal(capture.as_now(), graph.traced, args, cut)
        raise UnauditableError("" if graph.is_whole else _NO_PROGRAM)  # A whole function then runs as it is.

    @contextmanager
    def _dry_run(self, keeps_draws: bool) -> Iterator[None]:
        if gpu := self._gpu:
            before = gpu.random_state()
            try:
                with torch.random.fork_rng(devices=[]):
                    yield
                    after = gpu.random_state()
            finally:
                gpu.set_random_state(before)
        else:
            start = torch.get_rng_state() if self._random_state is None else self._random_state
            with in_recycled_memory(), private_draws(start):
                yield
                after = mark_draws().clone()
        if keeps_draws:
            self._random_state = after

    def _stop_at_break(self) -> None:
        kept = [output for reference in self._outputs if (output := reference()) is not None]
        self._kept_at_break = [outline_of(output, self._undone) for output in kept]
        raise _StopError

    @contextmanager
    def noting_new_tensors(self) -> Iterator[None]:
        """Until the graph break, the tensors that the user's code makes stay among the collector's youngest objects."""
        self._collects_garbage = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            self._resume_collecting()

    def _resume_collecting(self) -> None:
        if self._collects_garbage:
            self._collects_garbage = False
            gc.enable()

    def difference_at_break(self) -> str | None:
        """Python cannot read a frame's stack, so each output is sought among all the new tensors."""
        tensors = [item for item in gc.get_objects(generation=0) if type(item) in (torch.Tensor, torch.nn.Parameter)]
        self._resume_collecting()
        tensors += [gradient for rehearsal in self._rehearsals for gradient in rehearsal.gradients()]
        with without_autocast():
            is_missing = not all(self._is_among(outline, tensors) for outline in self._kept_at_break or ())
        return self._difference(ANYTHING) or ("they differed in a tensor at the graph break" if is_missing else None)

    def _is_among(self, outline: Any, tensors: Sequence[torch.Tensor]) -> bool:
        if outline is ANYTHING:
            return True
        alike = (item for item in tensors if is_sketchable(item) and (item.dtype, item.shape) == outline[:2])
        return any(not difference_between(outline, outline_of(item), self._tolerance, "it") for item in alike)

    def difference_at_end(self, result: Any) -> str | None:
        return self._difference(result) if self._kept_at_break is None else "only the graph reached a graph break"

    def may_have_met_other_draws(self) -> bool:
        return threading.active_count() > 1 and not self._has_same_random_state()

    def _has_same_random_state(self) -> bool:
        state = self._gpu.random_state() if self._gpu else torch.get_rng_state()
        return self._random_state is not None and torch.equal(self._random_state, state)

    @property
    def _tolerance(self) -> float:
        return max(rehearsal.tolerance for rehearsal in self._rehearsals)

    def _difference(self, result: Any) -> str | None:
        if self.error:
            return f"only the graph raised {self.error}"
        is_complete = all(rehearsal.is_complete for rehearsal in self._rehearsals)
        if is_complete and not self._has_same_random_state():
            return "they differed in the random numbers that they drew"
        with without_autocast():
            eager_result = ANYTHING if result is ANYTHING else outline_of(result)
            found = (
                difference_between(self._result, eager_result, self._tolerance, "the result")
                or (self._python and self._python.difference(self._tolerance, is_complete))
                or next(filter(None, (rehearsal.difference() for rehearsal in self._rehearsals)), None)
            )
        return f"they differed in {found}" if found else None
