"""Runs this rank's turns of one call, passing values to and from the other ranks.

Every receive is posted before anything runs and no send is waited for until the end, so the only waits are those of
the checked plan.
"""

from collections import Counter
from collections.abc import Sequence

import torch

from opweave.capture.pieces import Value
from opweave.capture.program import flat_view, view_of
from opweave.distributed.local import PendingCall
from opweave.distributed.staging import Staged, Turn
from opweave.runtime.comm.peers import Peers, Work
from opweave.runtime.comm.roll_call import RollCall
from opweave.runtime.cpu.pieces import PieceValues
from opweave.runtime.updates import accumulate_gradients

_FIRST_TAG, _TAGS = 2**24, 2**30


class Relay:
    def __init__(self, peers: Peers, roll: RollCall, content: int, work: Sequence[tuple[PendingCall, float]]) -> None:
        """`work` has each micro-batch with the gradient that it starts from.

        Tags follow from `content`, the roll call's fingerprint, so ranks that disagree cannot match each other's.
        """
        self._peers, self._roll, self._traced = peers, roll, [traced for traced, _ in work]
        self._frames: list[PieceValues] = []
        self._arriving: dict[tuple[int, Value], tuple[int, torch.Tensor, Work]] = {}
        self._leaving: dict[tuple[int, Value], list[tuple[int, int]]] = {}  # (receiver, tag)
        self._sends: list[Work] = []
        tag = _FIRST_TAG + content % _TAGS
        for microbatch, (traced, scale) in enumerate(work):
            staged: Staged = traced.prepared
            held, refs = Counter(staged.held), staged.profiled.program.inputs
            for value, sender, receiver in staged.messages:
                tag += 1
                if sender == peers.rank:
                    self._leaving.setdefault((microbatch, value), []).append((receiver, tag))
                    held[value] += 1
                elif receiver == peers.rank:
                    base = staged.cut.bases[value.buffer]
                    flat = torch.ops.opweave.recycled_bytes(base.extent_bytes).view(base.dtype)
                    receiving = peers.start_receive(flat, sender, tag) if base.extent_bytes else None
                    self._arriving[microbatch, value] = sender, view_of(flat, base), receiving
            seed = torch.full(refs[-1].sizes, scale, dtype=refs[-1].dtype, device="cpu")
            self._frames.append(PieceValues(staged.pieces, zip(refs, [*traced.inputs, seed], strict=True), held))

    def receive_for(self, turn: Turn) -> None:
        for piece in turn.pieces:
            for value in self._traced[turn.microbatch].prepared.cut.pieces[piece].inputs:
                self._receive(turn.microbatch, value)

    def run(self, turn: Turn) -> None:
        traced, frame = self._traced[turn.microbatch], self._frames[turn.microbatch]
        staged: Staged = traced.prepared
        for piece in turn.pieces:
            frame.run(piece, copy_before_writing=True)
        for piece in turn.pieces:
            for value in staged.cut.pieces[piece].outputs:
                for receiver, tag in self._leaving.pop((turn.microbatch, value), ()):
                    if len(flat := flat_view(frame.take(value), staged.cut.bases[value.buffer])):
                        self._sends.append(self._peers.start_send(flat, receiver, tag))
        for piece in turn.pieces:
            for position, ref in staged.gradients.get(piece, ()):
                parameter, gradient = traced.inputs[position], frame.take_output(ref)
                # Later micro-batches add to it in place, so it must not be a tensor that anything still reads.
                shared = position in staged.in_parts or staged.cut.readers[staged.cut.final[ref.buffer]]
                if parameter.grad is None and shared:
                    gradient = gradient.clone()
                accumulate_gradients([parameter], [gradient])

    def finish(self) -> None:
        """Fill in the results of `loss_fn`."""
        for microbatch, (traced, frame) in enumerate(zip(self._traced, self._frames, strict=True)):
            for ref, output in traced.outputs:
                self._receive(microbatch, traced.prepared.cut.final[ref.buffer])
                output.copy_(frame.take_output(ref).detach())
        self._roll.confirm()
        self._peers.wait(*self._sends)

    def _receive(self, microbatch: int, value: Value) -> None:
        if arriving := self._arriving.pop((microbatch, value), None):
            sender, self._frames[microbatch].values[value], receiving = arriving
            self._roll.confirm(sender)
            self._peers.wait(*filter(None, [receiving]))
