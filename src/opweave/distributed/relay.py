"""One call of a program that is spread over ranks: its plan, and the work behind this rank's actions."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from opweave.capture.pieces import Value
from opweave.capture.program import flat_view, view_of
from opweave.core.cluster import Link
from opweave.core.rank_check import check_rank_plan
from opweave.core.rank_plan import Kind, RankAction
from opweave.distributed.interpreter import Finish, Work
from opweave.distributed.local import PendingCall
from opweave.distributed.staging import Staged, Turn
from opweave.planners.relay_plan import MESSAGE, with_messages
from opweave.planners.replica_plan import CALL, UPDATE, Overheads
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import RollCall
from opweave.runtime.cpu.pieces import PieceValues
from opweave.runtime.updates import accumulate_gradients
from opweave.simulator.ranks import period_s, rows_of

TURN, RESULTS = "turn", "results"
_FIRST_TAG, _TAGS = 2**24, 2**30
_SIMULATED_CALLS = 3


class RelayPlan:
    """For one program for each micro-batch. Its values are (micro-batch, value)."""

    def __init__(self, staged: Sequence[Staged], turns: Sequence[Sequence[Turn]], link: Link) -> None:
        """`turns` are by rank."""
        self._link, self._weights_bytes = link, staged[0].weights_bytes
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
        runs = [[*(_action_of(turn, staged[turn.microbatch]) for turn in own), ending] for own in turns]
        self.plan, self.messages = with_messages(runs, value_bytes, staged[0].resident_bytes)
        self.peaks_bytes = check_rank_plan(self.plan)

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


def _action_of(turn: Turn, staged: Staged) -> RankAction:
    pieces, overheads = [staged.cut.pieces[piece] for piece in turn.pieces], Overheads()
    made = [value for piece in pieces for value in piece.outputs]
    needed = [value for piece in pieces for value in piece.inputs if value in staged.cut.maker and value not in made]
    seconds = sum(staged.piece_seconds[piece] + overheads.piece_s for piece in turn.pieces)
    if turn.microbatch:  # Its gradients are added to the first one's.
        seconds += overheads.pack_s_per_byte * sum(staged.gradient_bytes[piece] for piece in turn.pieces)
    reads, writes = (tuple((turn.microbatch, value) for value in values) for values in (needed, made))
    return RankAction(Kind.RUN, TURN, turn, reads=reads, writes=writes, seconds=seconds)


class Relay:
    def __init__(
        self, peers: Peers, roll: RollCall, content: int, plan: RelayPlan, calls: Sequence[tuple[PendingCall, float]]
    ) -> None:
        """`calls` has each micro-batch with the gradient that it starts from.

        Tags follow from `content`, the roll call's fingerprint, so ranks that disagree cannot match each other's.
        """
        self._peers, self._roll, self._traced = peers, roll, [traced for traced, _ in calls]
        self._messages = plan.messages
        self._first_tag = _FIRST_TAG + content % _TAGS
        held: list[Counter[Value]] = [Counter(traced.prepared.held) for traced in self._traced]
        for (microbatch, value), sender, _ in self._messages:
            if sender == peers.rank:
                held[microbatch][value] += 1
        self._frames: list[PieceValues] = []
        for (traced, scale), own in zip(calls, held, strict=True):
            refs = traced.prepared.profiled.program.inputs
            seed = torch.full(refs[-1].sizes, scale, dtype=refs[-1].dtype, device="cpu")
            self._frames.append(
                PieceValues(traced.prepared.pieces, zip(refs, [*traced.inputs, seed], strict=True), own)
            )

    @property
    def work(self) -> Work:
        return {TURN: self._run, MESSAGE: self._start_message, RESULTS: self._fill_in_results}

    def _start_message(self, number: int) -> Finish:
        (microbatch, value), sender, receiver = self._messages[number]
        peers, frame, tag = self._peers, self._frames[microbatch], self._first_tag + number
        base = self._traced[microbatch].prepared.cut.bases[value.buffer]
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
        traced, frame = self._traced[turn.microbatch], self._frames[turn.microbatch]
        staged: Staged = traced.prepared
        for piece in turn.pieces:
            frame.run(piece, copy_before_writing=True)
        for piece in turn.pieces:
            for position, ref in staged.gradients.get(piece, ()):
                parameter, gradient = traced.inputs[position], frame.take_output(ref)
                # Later micro-batches add to it in place, so it must not be a tensor that anything still reads.
                shared = position in staged.in_parts or staged.cut.readers[staged.cut.final[ref.buffer]]
                if parameter.grad is None and shared:
                    gradient = gradient.clone()
                accumulate_gradients([parameter], [gradient])

    def _fill_in_results(self, _: None) -> None:
        for traced, frame in zip(self._traced, self._frames, strict=True):
            for ref, output in traced.outputs:
                output.copy_(frame.take_output(ref).detach())
