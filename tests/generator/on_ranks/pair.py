"""Two processes that run many programs. Each run has a process group of its own, which it may leave broken."""

import itertools
import os
import pickle
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

_PATIENCE = timedelta(seconds=600)


class Pair:
    def __init__(self, rank):
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(address, port, 2, is_master=rank == 0, timeout=_PATIENCE)
        self.rank, self._numbers = rank, itertools.count()

    def on_any_rank(self, value):
        """The first of the ranks' values that is true."""
        number = next(self._numbers)
        self._store.set(f"value {number} of {self.rank}", pickle.dumps(value))
        values = [pickle.loads(self._store.get(f"value {number} of {rank}")) for rank in range(2)]
        return next(filter(None, values), None)

    @contextmanager
    def process_group(self, timeout_s):
        self.on_any_rank(None)  # Both are here, so that a short time-out is enough.
        store = dist.PrefixStore(f"group {next(self._numbers)}", self._store)
        dist.init_process_group("gloo", None, timedelta(seconds=timeout_s), 2, self.rank, store)
        try:
            yield
        finally:
            self.on_any_rank(None)
            dist.destroy_process_group()

    def leave(self):
        """The store ends with rank 0."""
        if self.rank:
            self._store.set("left", "")
        else:
            self._store.wait(["left"])
