"""A connection between two ranks that can fail without harming any other."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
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


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, leaves_tensors_out: bool) -> None:
        super().__init__(stream)
        self._leaves_tensors_out = leaves_tensors_out
        self.apart: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> tuple[torch.Size, torch.dtype] | None:
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.requires_grad
        if not (self._leaves_tensors_out and is_plain and value.is_contiguous() and value.nbytes > _FRAME_BYTES):
            return None
        self.apart.append(value)
        return value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, fill: Callable[[torch.Tensor], None]) -> None:
        super().__init__(stream)
        self._fill = fill

    def persistent_load(self, description: tuple[torch.Size, torch.dtype]) -> torch.Tensor:
        tensor = torch.empty(description[0], dtype=description[1], device="cpu")
        self._fill(_bytes_of(tensor))
        return tensor


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class Channel:
    """Gloo sends nothing until the other end asks for it, so a receive for the next message is always waiting."""

    def __init__(self, group: dist.ProcessGroup, rank: int) -> None:
        self.rank, self._group, self._other = rank, group, dist.get_group_rank(group, rank)
        self._sends: list[Work] = []
        self._awaited: Work | None = None
        self._listen()

    def send(self, message: object, in_place: bool = False) -> None:
        """With `in_place`, large tensors leave from where they are, and must not change until `finish_sending`."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, in_place)
        pickler.dump(message)
        body = stream.getvalue()
        data = bytearray(len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(_FRAME_BYTES)
        whole = torch.frombuffer(data, dtype=torch.uint8)
        with self._guarded():
            self._sends.append(self._group.send([whole[:_FRAME_BYTES]], self._other, _FRAME_TAG))
            if len(data) > _FRAME_BYTES:
                self._sends.append(self._group.send([whole[_FRAME_BYTES:]], self._other, _REST_TAG))
            self._sends += [self._group.send([_bytes_of(tensor)], self._other, _REST_TAG) for tensor in pickler.apart]

    def receive(self) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is None:
            raise ChannelDownError(self.rank, stalled=False)
        self.wait(awaited)
        data = self._frame
        self._listen()
        if (missing := int.from_bytes(data[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _FRAME_BYTES) > 0:
            rest = bytearray(missing)
            self._fill(torch.frombuffer(rest, dtype=torch.uint8))
            data = data + rest
        return _Unpickler(io.BytesIO(memoryview(data)[_LENGTH_BYTES:]), self._fill).load()

    def _fill(self, target: torch.Tensor) -> None:
        with self._guarded():
            self._group.recv([target], self._other, _REST_TAG).wait()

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
