"""What all parallel strategies share: joining, keeping in step, and stopping together."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError, OpweaveWarning
from opweave.core.graph import Graph, Op, Phase
from opweave.core.plan import Plan
from opweave.core.rank_plan import RankAction
from opweave.core.timeline import Timeline
from opweave.distributed.agreement import require_agreement
from opweave.distributed.guards.model_watch import ModelWatch
from opweave.distributed.guards.stale_weights import UseGuard
from opweave.distributed.holdings import Holdings
from opweave.distributed.interpreter import Interpreter
from opweave.distributed.local import Applied, LocalWork, StepRequest
from opweave.distributed.meta_weights import MetaWeights
from opweave.distributed.trained_weights import TrainedWeights
from opweave.jit.outcome import Outcome
from opweave.machine.heap import peak_resident_bytes
from opweave.planners.replica_plan import BACKWARD, UPDATE
from opweave.reports.report import Report
from opweave.reports.run import Run
from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.bucket import SPARSE_REFUSED
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import CHANGING, CLOSING, FLUSHING, SYNCHRONIZING, RollCall
from opweave.runtime.context import StepContext
from opweave.runtime.eager import EagerRunner

_PHASES: dict[str, Phase] = {BACKWARD: "input_grad", UPDATE: "update"}


@dataclass(frozen=True)
class Setup:
    model: torch.nn.Module
    optimizers: Sequence[Optimizer]
    loss_fn: Callable[..., Any]
    local: LocalWork
    context: StepContext
    timeout_s: float
    options: Mapping[str, object]  # Those that all ranks must share.
    weights: MetaWeights


class Ranks(ABC):
    pairwise: bool  # How roll is called.
    is_server = has_servers = False
    stays_apart = False  # Then closing does not make the model whole, and so keeps the ranks connected.
    replica, replicas = 0, 1
    stale_weights: UseGuard  # Armed between calls, unless this rank is whole.

    def __init__(self, setup: Setup, shared_tensors: Sequence[torch.Tensor], peers: Peers) -> None:
        """`shared_tensors` start from rank 0's values."""
        self.setup, self.peers, self.calls = setup, peers, 0
        self.interpreter, self.trained = Interpreter(), TrainedWeights()
        try:
            require_agreement(self.peers, setup.model, setup.optimizers, setup.options)
            _refuse_sparse_layers(setup.model)
        except OpweaveError:
            self.peers.close()
            raise
        broadcast(self.peers, shared_tensors)
        self.model_watch = ModelWatch(setup.model, setup.optimizers, with_buffers=not self.has_servers)

    def agree_on_changed_model(self) -> None:
        self.call_roll(CHANGING).confirm()
        require_agreement(self.peers, self.setup.model, (), {})
        _refuse_sparse_layers(self.setup.model)

    def give_up(self, what: str, reason: str, instead: str) -> None:
        """The strategy cannot do `what` it was asked for and still give the right results."""
        if self.setup.context.settings.strict:
            raise OpweaveError(f"Cannot {what}: {reason}. Without strict=True, {instead}.")
        warnings.warn(f"opweave cannot {what}: {reason}. So {instead}.", OpweaveWarning, stacklevel=1)

    @property
    @abstractmethod
    def settled(self) -> bool: ...

    @property
    @abstractmethod
    def is_whole(self) -> bool:
        """Whether this rank has the final weights and optimizer state, all of them."""

    @abstractmethod
    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, Outcome]:
        """Run `loss_fn` and the backward pass, and return the call's result."""

    @abstractmethod
    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        """Make the gradients final. It may also clip them, or see to a `plain_update`."""

    @abstractmethod
    def make_whole(self) -> None: ...

    @abstractmethod
    def on_use_between_calls(self) -> None: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """For the report."""

    def evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.on_use_between_calls()
        return EagerRunner(self.setup.model, self.setup.loss_fn).evaluate(args, kwargs)

    def finish_transfers(self) -> None:  # noqa: B027
        """Whatever earlier calls have left under way."""

    @contextmanager
    def holdings(self, loading: bool) -> Iterator[Holdings]:
        """Meanwhile the optimizers have this rank's part of their state, and may be given another."""
        yield Holdings(self.peers.rank)

    def progress(self) -> dict[str, Any]:
        """For a checkpoint: what `resume` needs."""
        return {}

    def resume(self, progress: Mapping[str, Any]) -> None:  # noqa: B027
        """A checkpoint has been loaded."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """Round anything that the other ranks take part in."""
        if self.peers.failure:
            raise OpweaveError(self.peers.failure)
        self.stale_weights.disarm()
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            torch.clear_autocast_cache()  # Other ranks may have sent new weights.
            if not self.is_whole:
                self.stale_weights.arm()

    def abandon(self, error: BaseException) -> None:
        self.peers.abandon(error)

    def begin_call(self) -> None:
        self.calls += 1
        self.interpreter.spans.clear()

    def call_roll(self, doing: int, content: tuple[int, str] = (0, ""), flags: int = 0) -> RollCall:
        return RollCall(self.peers, doing, self.calls, content, self.pairwise, flags)

    def begin_flush(self) -> None:
        self.call_roll(FLUSHING).confirm()

    def synchronize(self, closing: bool = False) -> None:
        with self.working():
            if self.peers.connected:
                self.call_roll(CLOSING if closing else SYNCHRONIZING).confirm()
            if closing and self.stays_apart:
                return
            if not self.peers.connected and not self.is_whole and self.pairwise:
                raise OpweaveError("The process group is gone. Call synchronize() or close() before destroying it.")
            self.make_whole()

    def close(self, error: BaseException | None) -> None:
        if error is None and not self.peers.failure:
            self.synchronize(closing=True)
        elif error is not None and not (self.stays_apart and self.peers.all_leave_after(self.calls)):
            self.peers.abandon(error)
        if self.stays_apart and self.peers.connected:  # The parts can still be saved or gathered.
            self.peers.summed([0])  # Nobody may exit before all have heard the last message.
            weakref.finalize(self, self.peers.close, together=False).atexit = False
        else:
            self.peers.close()
        self.release()

    @abstractmethod
    def release(self) -> None:
        """Drop the programs."""

    def label_of(self, action: RankAction) -> tuple[str, Phase]:
        """For the timeline."""
        name = action.name if action.subject is None else f"{action.name} {action.subject}"
        return name, _PHASES.get(action.name, "forward")

    def described(self, report: Report) -> Report:
        """The timeline is this rank's latest call, piece by piece."""
        facts = {"rank": self.peers.rank, "ranks": self.peers.size, **self.facts()}
        report = replace(report, settled=self.settled, parallel=facts, peak_resident_bytes=peak_resident_bytes())
        if not self.interpreter.spans:
            return report
        actions, start_s, end_s = zip(*self.interpreter.spans, strict=True)
        names, phases = zip(*map(self.label_of, actions), strict=True)
        topology, count = self.setup.context.topology, len(names)
        lanes = (topology.whole,) * count
        graph = Graph(
            tuple(
                Op(name, "piece", phase, after=(number - 1,) if number else (), layer=name)
                for number, (name, phase) in enumerate(zip(names, phases, strict=True))
            )
        )
        timeline = Timeline([at - start_s[0] for at in start_s], [at - start_s[0] for at in end_s], lanes)
        return replace(report, call=Run(graph, Plan(tuple(range(count)), lanes, "pieces"), timeline, topology, None))


def _refuse_sparse_layers(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        sparse = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        if sparse and any(parameter.requires_grad for parameter in module.parameters()):
            raise OpweaveError(f"The module {name} {SPARSE_REFUSED}.")
