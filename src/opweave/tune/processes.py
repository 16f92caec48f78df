"""The processes of a trial: finding them all, ending them outside a save, and ending them if the tuner is killed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from opweave.core.errors import OpweaveError

TRIAL_VARIABLE = "OPWEAVE_TUNE_TRIAL"  # The trial's folder. It also marks processes that left their parent.
_NOT_A_SAVE = re.compile(r"^/(dev|proc|sys)/|tfevents|\.(log|out|err|txt|csv|jsonl|wandb|lock|events)$")
_QUIET_S = 1.0


def marked(prefix: str) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(TRIAL_VARIABLE, "").startswith(prefix):
                found.add(process)
    return found


def _signal_all(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


class Family:
    """The command runs in a session of its own, so that Ctrl-C reaches the tuner alone."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], folder: Path) -> None:
        self._marker = f"{folder}{os.sep}"
        try:
            self.root = subprocess.Popen(
                command,
                env={**environment, TRIAL_VARIABLE: self._marker},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            remedy = " Put python before a script's name." * command[0].endswith(".py")
            raise OpweaveError(f"Cannot run {command[0]!r}: {getattr(error, 'strerror', error)}.{remedy}") from None
        self._known = {psutil.Process(self.root.pid)}
        self._always_open: set[str] = set()

    @property
    def status(self) -> int | None:
        """The command is left unreaped, so that its group's id stays ours."""
        if not hasattr(os, "waitid"):  # macOS, before Python 3.13.
            return self.root.poll()
        end = os.waitid(os.P_PID, self.root.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None if end is None else end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def members(self) -> set[psutil.Process]:
        for process in list(self._known):
            with contextlib.suppress(psutil.Error):
                self._known.update(process.children(recursive=True))
        self._known = {process for process in self._known | marked(self._marker) if process.is_running()}
        return self._known

    def busy_s(self) -> float:
        total_s = 0.0
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                total_s += sum(process.cpu_times()[:2])
        return total_s

    def resident_bytes(self) -> int:
        total = 0
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def let_go(self) -> None:
        _signal_all(self._known, signal.SIGCONT)

    def note_open_files(self) -> None:
        """What is open for writing from the first step on, such as a database, is not a save while it is quiet."""
        self.members()
        self._always_open = set(self._written())

    def _written(self) -> Iterator[str]:
        for process in self._known:
            with contextlib.suppress(psutil.Error, OSError):
                # macOS does not tell the mode, so any open file may be a save there.
                files = [file for file in process.open_files() if getattr(file, "mode", "w") != "r" and file.fd > 2]
                yield from (file.path for file in files if not _NOT_A_SAVE.search(file.path))

    def _is_saving(self) -> bool:
        for path in self._written():
            with contextlib.suppress(OSError):
                if path not in self._always_open or time.time() - os.path.getmtime(path) < _QUIET_S:
                    return True
        return False

    def hold_unless_saving(self) -> bool:
        """They are stopped first, so that no save can begin between the look and the end."""
        _signal_all(members := self.members(), signal.SIGSTOP)
        if saving := self._is_saving():
            _signal_all(members, signal.SIGCONT)
        return not saving

    def end(self) -> None:
        members = self.members()
        if self.root.returncode is None:  # Once it is reaped, its id may be another group's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.root.pid, signal.SIGKILL)
        deadline = time.monotonic() + 5
        while members and time.monotonic() < deadline:
            _signal_all(members, signal.SIGKILL)
            time.sleep(0.01)
            members = {process for process in self.members() if _is_alive(process)}
        self.root.wait()
        assert self.root.stdout
        self.root.stdout.close()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def guarded(folder: Path) -> Iterator[None]:
    """No handler sees SIGKILL, so a second process waits for this one to end, and then ends what is left."""
    command = [sys.executable, "-m", __name__, f"{folder}{os.sep}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


if __name__ == "__main__":
    sys.stdin.read()
    _signal_all(marked(sys.argv[1]), signal.SIGKILL)
