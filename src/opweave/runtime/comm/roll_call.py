"""Before ranks exchange anything, each says what it is about to do. A difference is then an error and not a hang."""

import zlib
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from opweave.core.errors import OpweaveError
from opweave.runtime.comm.peers import Peers, Work

TRAINING, CAPTURING, FLUSHING, SYNCHRONIZING, CLOSING, EVALUATING, SAVING, LOADING, CHANGING = range(9)
_DOINGS = (
    "is in call {}",
    "is in call {} with a new shape",
    "called flush() after call {}",
    "called synchronize() after call {}",
    "called close() after call {}",
    "called evaluate() after call {}",
    "called save_checkpoint() after call {}",
    "called load_checkpoint() after call {}",
    "has other layers, weights or optimized parameters in call {} than before",
)
_TAG = 0


def fingerprint(*parts: object) -> int:
    """Alike in every process, unlike `hash`."""
    return zlib.crc32(repr(parts).encode(errors="replace"))


def checksum_of(tensor: torch.Tensor) -> int:
    """Of its values, in any layout and on any device."""
    values = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    return zlib.crc32(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data)


class RollCall:
    def __init__(
        self, peers: Peers, doing: int, calls: int, content: tuple[int, str], pairwise: bool, flags: int = 0
    ) -> None:
        """`content` is a fingerprint that must agree, and what it means if it does not.

        With `pairwise`, one rank's answer can be had without waiting for all. `flags` are for the others to read.
        """
        self._peers, self._complaint = peers, content[1]
        self._own = [doing, calls, content[0], flags]
        self._flags = {peers.rank: flags}
        self._unconfirmed = dict.fromkeys(peers.others)
        self._sends: list[Work] = []
        self._answer_of: Callable[[int], list[int]]
        if peers.boards:
            self._answer_of = partial(peers.boards.answer_of, roll=peers.boards.answer_roll(self._own))
        else:
            self._answer_of = self._over_the_network(pairwise)

    def _over_the_network(self, pairwise: bool) -> Callable[[int], list[int]]:
        peers, own = self._peers, torch.tensor(self._own, dtype=torch.int64, device="cpu")
        answers, awaited = own.repeat(peers.size, 1), {}
        if pairwise:
            awaited = {rank: peers.start_receive(answers[rank], rank, _TAG) for rank in peers.others}
            self._sends = [peers.start_send(own, rank, _TAG) for rank in peers.others]
        elif peers.others:
            with peers.communicating():
                awaited = dict.fromkeys(peers.others, dist.all_gather(list(answers), own, peers.control, async_op=True))

        def answer_of(rank: int) -> list[int]:
            awaited[rank].wait()
            return answers[rank].tolist()

        return answer_of

    def confirm(self, rank: int | None = None) -> None:
        """Wait for that rank's answer, or for all."""
        for other in list(self._unconfirmed) if rank is None else self._unconfirmed.keys() & {rank}:
            del self._unconfirmed[other]
            with self._peers.communicating():
                answer = self._answer_of(other)
            self._compare(other, answer)
            self._flags[other] = answer[3]
        while rank is None and self._sends:
            self._peers.wait(self._sends.pop())

    def ranks_with(self, flag: int) -> list[int]:
        self.confirm()
        return [rank for rank, flags in self._flags.items() if flags & flag]

    def _compare(self, other: int, answer: list[int]) -> None:
        if answer[:3] == self._own[:3]:
            return
        own, other = self._peers.members[self._peers.rank], self._peers.members[other]
        (first, first_answer), (second, second_answer) = sorted([(own, self._own), (other, answer)])
        if answer[1] == self._own[1] and {answer[0], self._own[0]} <= {TRAINING, CAPTURING, EVALUATING}:
            raise OpweaveError(f"In call {answer[1]}, rank {first} and rank {second} {self._complaint}.")
        one, another = (_DOINGS[doing].format(calls) for doing, calls, *_ in (first_answer, second_answer))
        advice = "Did one run out of data? Every rank must make the same calls."
        if CHANGING in (answer[0], self._own[0]):
            advice = "Every rank must make the same changes to the model and the optimizers."
        raise OpweaveError(f"The ranks are out of step: rank {first} {one}, but rank {second} {another}. {advice}")
