"""A connection between two ranks that can fail without harming any other."""

import contextlib
import pickle
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from opweave.runtime.comm.faults import hang_up, is_timeout
from opweave.runtime.comm.peers import Work

_FRAME_BYTES, _LENGTH_BYTES = 2048, 8
_FRAME_TAG, _REST_TAG, _FIRST_TENSOR_TAG = range(3)


class ChannelDownError(Exception):
    def __init__(self, rank: int, stalled: bool) -> None:
        super().__init__(rank, stalled)
        self.rank, self.stalled = rank, stalled


class Channel:
    """Gloo sends nothing until the other end asks for it, so a receive for the next message is always waiting."""

    def __init__(self, group: dist.ProcessGroup, rank: int) -> None:
        self.rank, self._group, self._other = rank, group, dist.get_group_rank(group, rank)
        self._sends: list[Work] = []
        self._awaited: Work | None = None
        self._listen()

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        data = bytearray(len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(_FRAME_BYTES)
        whole = torch.frombuffer(data, dtype=torch.uint8)
        with self._guarded():
            self._sends.append(self._group.send([whole[:_FRAME_BYTES]], self._other, _FRAME_TAG))
            if len(data) > _FRAME_BYTES:
                self._sends.append(self._group.send([whole[_FRAME_BYTES:]], self._other, _REST_TAG))

    def receive(self) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is None:
            raise ChannelDownError(self.rank, stalled=False)
        self.wait(awaited)
        data = self._frame
        self._listen()
        if (missing := int.from_bytes(data[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _FRAME_BYTES) > 0:
            rest = bytearray(missing)
            with self._guarded():
                self._group.recv([torch.frombuffer(rest, dtype=torch.uint8)], self._other, _REST_TAG).wait()
            data = data + rest
        return pickle.loads(memoryview(data)[_LENGTH_BYTES:])

    def send_tensor(self, flat: torch.Tensor, number: int) -> None:
        with self._guarded():
            self._sends.append(self._group.send([flat], self._other, _FIRST_TENSOR_TAG + number))

    def start_receive(self, flat: torch.Tensor, number: int) -> Work:
        with self._guarded():
            return self._group.recv([flat], self._other, _FIRST_TENSOR_TAG + number)

    def wait(self, work: Work) -> None:
        with self._guarded():
            work.wait()

    def finish_sending(self) -> None:
        sends, self._sends = self._sends, []
        for work in sends:
            self.wait(work)

    def say_last_words(self, message: object) -> None:
        with contextlib.suppress(ChannelDownError, RuntimeError):
            self.send(message)
            self._sends[-1].wait(timedelta(seconds=1))

    def hang_up(self) -> None:
        """It ends every channel of the group."""
        hang_up(self._group)

    def _listen(self) -> None:
        self._frame = bytearray(_FRAME_BYTES)
        self._awaited = None
        with contextlib.suppress(RuntimeError):  # The other end may have left after its last message.
            self._awaited = self._group.recv(
                [torch.frombuffer(self._frame, dtype=torch.uint8)], self._other, _FRAME_TAG
            )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ChannelDownError(self.rank, is_timeout(error)) from error
