"""The claims that have passed on this machine. They are kept in the cache, so that a later run need not test them."""

import contextlib
from collections.abc import Callable
from itertools import islice

import msgspec
import torch

from opweave.capture.first_look import software_key
from opweave.machine.software import digest_of
from opweave.machine.trusted_files import newest_files, read_trusted, write_trusted

_FOLDER = "checks"
_MOST_KEPT = 1 << 14
Finding = tuple[
    str | None, float, bool
]  # The kernel, or None for the rewrite; the difference; whether it is sensitive.


class PassedClaims:
    """By their signatures."""

    def __init__(self, build_name: Callable[[], str]) -> None:
        """`build_name` names the native code, once that is loaded."""
        self._build_name = build_name
        self.in_this_step: set[str] = set()
        self._earlier: dict[str, list[Finding]] | None = None
        self._new: dict[str, list[Finding]] = {}

    def found_earlier(self, signature: str) -> list[Finding] | None:
        if self._earlier is None:
            self._earlier = self._read()
        return self._earlier.get(signature)

    def add(self, signature: str, findings: list[Finding]) -> None:
        self.in_this_step.add(signature)
        self._new[signature] = findings

    def save(self) -> None:
        """Of two processes that save at once, one loses its additions."""
        if len(self.in_this_step) > _MOST_KEPT:
            self.in_this_step.clear()
        if self._new:
            newest_first = self._new | self._read()
            write_trusted(_FOLDER, self._name(), msgspec.json.encode(dict(islice(newest_first.items(), _MOST_KEPT))))
        self._new, self._earlier = {}, None

    def _read(self) -> dict[str, list[Finding]]:
        for content in filter(None, map(read_trusted, newest_files(_FOLDER, self._name()))):
            with contextlib.suppress(msgspec.MsgspecError):
                return msgspec.json.decode(content, type=dict[str, list[Finding]])
        return {}

    def _name(self) -> str:
        """With the settings that choose torch's own kernels."""
        settings = torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.get_float32_matmul_precision()
        return digest_of(software_key(), self._build_name(), settings)
