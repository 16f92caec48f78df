"""Stand-ins for macOS and Windows: opweave's own modules see what the standard library offers there.

Other packages still see Linux, since they are built for it. So this shows nothing about torch on those systems.
"""

import builtins
import errno
import sys
from pathlib import Path
from types import ModuleType

_ONLY_LINUX = {"os": "sched_getaffinity sched_setaffinity memfd_create waitid ST_NOEXEC posix_fadvise pipe2"}
_ONLY_UNIX = {
    "os": "fork register_at_fork killpg getuid geteuid getpgid setsid pread pwrite fchmod statvfs uname sysconf "
    "getloadavg nice O_CLOEXEC O_DIRECTORY O_NONBLOCK O_NOFOLLOW WNOHANG",
    "signal": "SIGKILL SIGSTOP SIGCONT SIGHUP SIGALRM SIGPIPE SIGUSR1 alarm setitimer pthread_sigmask",
    "mmap": "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS MADV_DONTNEED PROT_READ PROT_WRITE",
    "ctypes": "CDLL",  # It exists, but refuses None, and no library of ours is there to load.
}
_UNIX_MODULES = {"fcntl", "resource", "pwd", "grp", "termios"}


class _Altered(ModuleType):
    def __init__(self, module, missing, **replaced):
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module, _missing=missing)

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._module, name)


def pretend(system):
    """`system` is a value of sys.platform. Call it before opweave is imported."""
    assert "opweave" not in sys.modules
    lacks = [_ONLY_LINUX, _ONLY_UNIX] if system == "win32" else [_ONLY_LINUX]
    real_import = builtins.__import__

    def import_there(name, globals=None, *arguments, **options):
        module = real_import(name, globals, *arguments, **options)
        if not _is_ours(globals or {}):
            return module
        if system == "win32" and name in _UNIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if module is sys:
            return _Altered(sys, [], platform=system)
        missing = " ".join(table.get(module.__name__, "") for table in lacks).split()
        return _Altered(module, missing) if missing else module

    builtins.__import__ = import_there
    sys.addaudithook(_hide_linuxs_folders)


def _is_ours(module_globals):
    return module_globals.get("__name__", "").partition(".")[0] == "opweave"


def _hide_linuxs_folders(event, arguments):
    if event == "open" and isinstance(arguments[0], str | Path) and str(arguments[0]).startswith(("/proc/", "/sys/")):
        caller = sys._getframe(1)
        while caller.f_globals["__name__"].startswith("pathlib"):
            caller = caller.f_back
        if _is_ours(caller.f_globals):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(arguments[0]))
