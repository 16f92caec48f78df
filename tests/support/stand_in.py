"""CPU threads that stand in for a GPU's streams, with the hazards of real ones."""

import contextlib
import queue
import random
import threading
import time
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opweave.runtime.cuda.device import CaptureError


class NoReadsOnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a CUDA graph would freeze this value"
        return op(*args, **(kwargs or {}))


class Kernels(TorchDispatchMode):
    """What a CUDA graph keeps of some work: its kernels, with their numbers and their addresses. No Python."""

    def __init__(self):
        super().__init__()
        self._launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self._launches.append((op, args, kwargs or {}, result))
        return result

    def keep(self, work):
        with self:
            work()

    def launch(self):
        for op, args, kwargs, result in self._launches:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)


class StandIn:
    """Streams stall at random, freed memory is spoilt, and a graph repeats only the kernels that it captured."""

    device = torch.device("cpu")
    random_state, set_random_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def __init__(self, seed=0, can_capture=True):
        self.captures, self._can_capture, self._random = 0, can_capture, random.Random(seed)
        self._nodes = None  # While it captures: the streams and their tasks.

    @contextlib.contextmanager
    def working(self):
        self._queues, errors = [queue.SimpleQueue(), queue.SimpleQueue()], []

        def serve(work):
            with NoReadsOnTheHost():
                for task in iter(work.get, None):
                    try:
                        task()
                    except Exception as error:
                        errors.append(error)

        threads = [threading.Thread(target=serve, args=(work,), daemon=True) for work in self._queues]
        for thread in threads:
            thread.start()
        yield
        for work, thread in zip(self._queues, threads, strict=True):
            work.put(None)
            thread.join()
        if errors:
            raise errors[0]

    def submit(self, stream, work):
        if self._nodes is not None:
            kernels = Kernels()
            self._nodes.append(("launch", stream, kernels.launch))
            work = partial(kernels.keep, work)
        if self._random.random() < 0.05:
            self._queues[stream].put(partial(time.sleep, self._random.expovariate(500)))
        self._queues[stream].put(work)

    def free(self, stream, release):
        self.submit(stream, lambda: (tensor := release()).is_floating_point() and tensor.fill_(torch.nan))

    def record(self, stream):
        self._queues[stream].put((event := threading.Event()).set)
        if self._nodes is not None:
            self._nodes.append(("record", stream, event))
        return event

    def wait(self, stream, event):
        self._queues[stream].put(event.wait)
        if self._nodes is not None:
            self._nodes.append(("wait", stream, event))

    def synchronize(self):
        pass

    def capture(self, work):
        self._nodes = nodes = []
        results = work()
        self._nodes = None
        self.captures += 1
        if not self._can_capture:
            raise CaptureError("this stand-in has no graphs")
        return results, partial(self._replay, nodes)

    def _replay(self, nodes):
        events = {}
        with self.working():
            for kind, stream, subject in nodes:
                if kind == "launch":
                    self.submit(stream, subject)
                elif kind == "record":
                    events[subject] = self.record(stream)
                else:
                    self.wait(stream, events[subject])

    def time_s(self, work):
        """Made up, so that plans differ from seed to seed."""
        launched = []
        submit, self.submit = self.submit, lambda stream, task: launched.append((stream, task))
        work()
        self.submit = submit
        launched[-1][1]()
        return 1e-5 * sum(self._random.uniform(0.2, 1.0) for _ in launched) * (0.7 if launched[-1][0] else 1)
