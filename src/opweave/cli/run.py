"""`opweave run`: runs a script as `python` would, with `opweave.enable()`."""

import argparse
import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from opweave.api.auto.summary import report_of, summary_lines
from opweave.api.auto.switch import enable, switch
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically
from opweave.core.text import printable
from opweave.core.tracebacks import drop_own_frames

DESCRIPTION = "Run a training script as python would, and speed up its PyTorch modules and optimizers."


def _parser() -> argparse.ArgumentParser:
    usage = "opweave run [--quiet] [--html FILE] [--output FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser = argparse.ArgumentParser("opweave run", usage, DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--quiet", action="store_true", help="print no summary at the end")
    parser.add_argument("--html", type=Path, metavar="FILE", help="save the report as one page")
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the next word names a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script, and its own arguments")
    return parser


def run(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a script, or -m and a module")
    try:
        check_outputs(options.html, options.output, inputs=[Path(command[0])])
        if not (options.is_module or os.path.exists(command[0])):
            raise OpweaveError(f"Cannot run {command[0]}: there is no such file.")
    except OpweaveError as error:
        parser.exit(2, f"opweave: {printable(str(error))}\n")
    html, output = (path and path.absolute() for path in (options.html, options.output))  # The script may move.
    atexit.register(_conclude, os.getpid(), options.quiet, html, output)  # It runs after the script's own.
    enable()
    try:
        _run_as_main(command, options.is_module)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_launcher_from(sys.excepthook, error.__traceback__)
        raise


def _run_as_main(command: list[str], is_module: bool) -> None:
    """`runpy.run_path` would drop the script's `__main__` while threads and exit handlers still need it."""
    target, main = command[0], ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    _launchers.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    sys.argv[:] = ["-m", *command[1:]] if is_module else command
    is_package = not is_module and pkgutil.get_importer(target) is not None  # A folder or an archive.
    if not sys.flags.safe_path:
        del sys.path[0]
    if is_package:
        sys.path.insert(0, os.path.abspath(target))
    elif not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    if is_module or is_package:
        runpy._run_module_as_main(target if is_module else "__main__", alter_argv=is_module)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(target)
    vars(main).update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        source = file.read()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    finally:
        for name in ("__file__", "__cached__"):
            vars(main).pop(name, None)


_launchers: list[ModuleType] = []  # Its globals must outlive its place in `sys.modules`.


def _hide_launcher_from(hook: object, from_here: TracebackType | None) -> None:
    """The error still ends Python itself, which sets the exit status, also for Ctrl-C."""

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        error.__traceback__ = from_here
        drop_own_frames(error)
        sys.last_traceback = error.__traceback__
        hook(kind, error, error.__traceback__)  # type: ignore[operator]

    sys.excepthook = show


def _conclude(process: int, is_quiet: bool, html: Path | None, output: Path | None) -> None:
    """Under torchrun, only the first rank speaks."""
    if os.getpid() != process or os.environ.get("RANK", "0") != "0":
        return
    try:
        lines = [] if is_quiet else summary_lines(switch.job, switch.problem)
        has_raised = hasattr(sys, "last_value")  # Then its length says nothing of the next run's.
        if switch.job and switch.watch and not has_raised:
            switch.job.remember_run()
        if html:
            report_of(switch.job).save(html)
        if output:
            import json

            write_atomically(output, json.dumps(report_of(switch.job).to_dict()).encode())
    except Exception as error:
        lines = [f"The report could not be made: {error}"]
    if lines and sys.__stderr__ and not sys.__stderr__.closed:
        print(*(f"opweave: {printable(line)}" for line in lines), sep="\n", file=sys.__stderr__)
