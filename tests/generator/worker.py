"""A process that judges programs one after another, and is replaced if it crashes or hangs."""

import gc
import multiprocessing
import os

from generator.verdict import Verdict

PATIENCE_S = 300
_JOBS_IN_A_LIFE = 1500  # Dynamo never frees some of what it traces.


class Worker:
    def __init__(self, patience_s=PATIENCE_S):
        self.patience_s = patience_s
        self._process = self._pipe = None
        self._jobs = 0

    def judge(self, source, front_end, **options):
        """As `running.judge`."""
        if self._jobs == _JOBS_IN_A_LIFE:
            self.close()
        if self._process is None:
            self._start()
        self._jobs += 1
        self._pipe.send((source, front_end, options))
        if not self._pipe.poll(self.patience_s):
            self.close()
            return Verdict(f"no answer in {self.patience_s} s", "hang")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return Verdict(f"the process ended with status {self.close()}", "crash")

    def close(self):
        """Returns the exit status."""
        process, self._process, self._jobs = self._process, None, 0
        if process is None:
            return None
        self._pipe.close()
        process.join(1)
        process.kill()
        process.join()
        return process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()  # Importing, and perhaps building the executor, is no program's time.


def _serve(pipe):
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # A thread that spins would take another worker's core.
    import torch

    from generator.program import Program
    from generator.running import judge

    torch.set_num_threads(1)
    judge(Program(0, calls=3).source("TrainStep"), "TrainStep")
    gc.freeze()  # Each full collection would walk all of torch.
    gc.set_threshold(20_000)
    pipe.send("ready")
    while True:
        try:
            source, front_end, options = pipe.recv()
        except EOFError:
            return
        pipe.send(judge(source, front_end, **options))
