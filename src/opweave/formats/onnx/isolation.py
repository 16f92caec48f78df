"""Running native code on untrusted input in a child process, where a crash or a runaway costs only the child."""

import contextlib
import faulthandler
import os
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn


def run_isolated(work: Callable[[], bytes], extra_memory_bytes: int, limit_s: int) -> bytes | None:
    """What `work` returns, or None if it raised, crashed or passed a limit. Forking spares copies and imports."""
    if not hasattr(os, "fork"):  # Windows. The work then has no limits, and its crash ends the process.
        return work()
    read_end, write_end = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About other threads' locks; the alarm ends a deadlock.
        child = os.fork()
    if child == 0:
        os.close(read_end)
        _serve(work, write_end, extra_memory_bytes, limit_s)
    os.close(write_end)
    try:
        with open(read_end, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        _, status = os.waitpid(child, 0)
    return answer if status == 0 else None


def _serve(work: Callable[[], bytes], write_end: int, extra_memory_bytes: int, limit_s: int) -> NoReturn:
    status = 1
    try:
        import resource

        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(limit_s)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # This fails where a tighter limit is in force already, and on systems other than Linux.
        with contextlib.suppress(ValueError, OSError), open("/proc/self/statm") as usage:
            limit_bytes = int(usage.read().split()[0]) * resource.getpagesize() + extra_memory_bytes
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
        with open(write_end, "wb") as pipe:
            pipe.write(work())
        status = 0
    finally:
        os._exit(status)  # The parent's buffers and exit handlers are not the child's to run.
