"""One call of a program that is spread over ranks: its plan, and the work behind this rank's actions."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from opweave.core.cluster import Link
from opweave.core.rank_check import check_rank_plan
from opweave.core.rank_plan import Kind, RankAction
from opweave.distributed.interpreter import Finish, Work
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.distributed.pipeline.staging import Staged, Turn
from opweave.ir.pieces import Value
from opweave.ir.program import flat_view, view_of
from opweave.planners.relay_plan import MESSAGE, with_messages
from opweave.planners.replica_plan import CALL, UPDATE, Overheads
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import RollCall, fingerprint
from opweave.runtime.cpu.pieces import PieceValues
from opweave.runtime.results import scaled
from opweave.runtime.updates import accumulate_gradients
from opweave.simulator.ranks import period_s, rows_of

TURN, RESULTS = "turn", "results"
_FIRST_TAG, _TAGS = 2**24, 2**30
_SIMULATED_CALLS = 3


class RelayPlan:
    """For one program for each micro-batch. Its values are (micro-batch, value)."""

    def __init__(self, staged: Sequence[Staged], turns: Sequence[Sequence[Turn]], link: Link) -> None:
        """`turns` are by rank."""
        self.staged, self._link, self._weights_bytes = staged, link, staged[0].weights_bytes
        self.fingerprint = fingerprint([one.fingerprint for one in staged], turns)
        value_bytes: dict[Hashable, int] = {
            (microbatch, value): one.cut.bases[value.buffer].extent_bytes
            for microbatch, one in enumerate(staged)
            for value in one.cut.maker
        }
        results = tuple(
            (microbatch, value)
            for microbatch, one in enumerate(staged)
            for value in one.results
            if value in one.cut.maker
        )
        ending = RankAction(Kind.RUN, RESULTS, reads=results)
        runs = [[*(run for turn in own for run in _runs_of(turn, staged[turn.microbatch])), ending] for own in turns]
        self.plan, self.messages = with_messages(runs, value_bytes, staged[0].resident_bytes)
        self.peaks_bytes = check_rank_plan(self.plan)

    def gradients(self, rank: int) -> Iterator[tuple[int, int, int]]:
        """For each gradient that this rank adds: the action's position, the micro-batch, and the input."""
        for at, action in enumerate(self.plan.actions[rank]):
            if action.name == TURN:
                (piece,), microbatch = action.subject[:2]
                for position, _ in self.staged[microbatch].gradients.get(piece, ()):
                    yield at, microbatch, position

    @cached_property
    def step_s(self) -> float:
        """Simulated, with the updates."""
        calls, overheads = [], Overheads()
        for own, sizes_bytes in zip(self.plan.actions, self._weights_bytes, strict=True):
            update_s = overheads.update_s_per_byte * sum(sizes_bytes) + overheads.weight_s * len(sizes_bytes)
            update = RankAction(Kind.RUN, UPDATE, seconds=update_s)
            calls.append([RankAction(Kind.RUN, CALL), *own, update] * _SIMULATED_CALLS)
        rows = rows_of(replace(self.plan, actions=calls), self._link, Link())
        return period_s(rows, (), [number for number, row in enumerate(rows) if (row.name, row.lane) == (UPDATE, 0)])


def _runs_of(turn: Turn, staged: Staged) -> list[RankAction]:
    """One for each piece. The first waits for all that the turn reads, and nothing is sent before the last ends."""
    cut, overheads, runs = staged.cut, Overheads(), []
    made = [value for piece in turn.pieces for value in cut.pieces[piece].outputs]
    read = (value for piece in turn.pieces for value in cut.pieces[piece].inputs)
    needed = [value for value in read if value in cut.maker and value not in made]
    passed_on = [value for value in made if cut.readers[value] or value in staged.results]
    reads, writes = (tuple((turn.microbatch, value) for value in values) for values in (needed, passed_on))
    for piece in turn.pieces:
        seconds, added_bytes = staged.piece_seconds[piece] + overheads.piece_s, 0
        if turn.microbatch:  # Its gradients are added to the first one's.
            added_bytes = staged.gradient_bytes[piece]
            seconds += overheads.pack_s_per_byte * added_bytes
        own = turn._replace(pieces=(piece,))
        runs.append(RankAction(Kind.RUN, TURN, own, reads=reads, size_bytes=added_bytes, seconds=seconds))
    return [*runs[:-1], runs[-1]._replace(writes=writes)]


class Relay:
    def __init__(
        self,
        peers: Peers,
        roll: RollCall,
        content: int,
        plan: RelayPlan,
        calls: Sequence[PendingCall],
        scales: Sequence[float],
    ) -> None:
        """`scales` has the gradient that each micro-batch starts from.

        Tags follow from `content`, the roll call's fingerprint, so ranks that disagree cannot match each other's.
        """
        self._peers, self._roll, self._calls, self._staged = peers, roll, calls, plan.staged
        self._messages = plan.messages
        self._first_tag = _FIRST_TAG + content % _TAGS
        held: list[Counter[Value]] = [Counter(staged.held) for staged in plan.staged]
        for (microbatch, value), sender, _ in self._messages:
            if sender == peers.rank:
                held[microbatch][value] += 1
        self._frames: list[PieceValues] = []
        for staged, call, scale, own in zip(plan.staged, calls, scales, held, strict=True):
            refs = staged.split.profiled.program.inputs
            ones = [torch.ones(ref.sizes, dtype=ref.dtype, device="cpu") for ref in refs[len(call.inputs) :]]
            seeds = [scaled(seed, scale) for seed in ones]
            self._frames.append(PieceValues(staged.pieces, zip(refs, [*call.inputs, *seeds], strict=True), own))

    @property
    def work(self) -> Work:
        return {TURN: self._run, MESSAGE: self._start_message, RESULTS: self._fill_in_results}

    def _start_message(self, number: int) -> Finish:
        (microbatch, value), sender, receiver = self._messages[number]
        peers, frame, tag = self._peers, self._frames[microbatch], self._first_tag + number
        base = self._staged[microbatch].cut.bases[value.buffer]
        if sender == peers.rank:
            flat, other, start = flat_view(frame.take(value), base), receiver, peers.start_send
        else:
            flat, other, start = (
                torch.ops.opweave.recycled_bytes(base.extent_bytes).view(base.dtype),
                sender,
                peers.start_receive,
            )
            frame.values[value] = view_of(flat, base)
        works = [start(flat, other, tag)] if base.extent_bytes else []

        def finish() -> None:
            self._roll.confirm(other)
            peers.wait(*works)

        return finish

    def _run(self, turn: Turn) -> None:
        (piece,), microbatch = turn[:2]
        staged, frame = self._staged[microbatch], self._frames[microbatch]
        frame.run(piece, copy_before_writing=True)
        for position, ref in staged.gradients.get(piece, ()):
            parameter, gradient = self._calls[microbatch].inputs[position], frame.take_output(ref)
            # Later micro-batches add to it in place, so it must not be a tensor that anything still reads.
            shared = position in staged.in_parts or staged.cut.readers[staged.cut.final[ref.buffer]]
            if parameter.grad is None and shared:
                gradient = gradient.clone()
            accumulate_gradients([parameter], [gradient])

    def _fill_in_results(self, _: None) -> None:
        for call, frame in zip(self._calls, self._frames, strict=True):
            for ref, output in call.outputs:
                output.copy_(frame.take_output(ref).detach())
