"""`opweave tune`."""

import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import Html, Json, Output, show
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs
from opweave.core.text import printable
from opweave.core.units import parse_seconds

_PATTERN_HELP = "Matches a line printed each step. A group (?P<time>...) or (?P<rate>...) gives the figure itself."
_WARNING = (
    "Each trial runs your command afresh, so it may write checkpoints and logs, or overwrite earlier ones. "
    "Trials end at a step boundary. Ctrl-C shows the best so far."
)


def tune(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py --lr 0.1")],
    budget: Annotated[str, typer.Option(help="How long to take in all.")] = "2m",
    step_pattern: Annotated[str | None, typer.Option(metavar="REGEX", help=_PATTERN_HELP)] = None,
    whole_process: Annotated[bool, typer.Option("--whole-process", help="Time each run to its end.")] = False,
    as_json: Json = False,
    html: Html = None,
    output: Output = None,
) -> None:
    """Find the best thread and allocator settings for a PyTorch or TensorFlow script, unmodified."""
    if sys.platform == "win32":
        raise OpweaveError("tune pauses and ends its trials with signals, which Windows lacks. Run it under WSL.")
    deadline = time.monotonic() + (budget_s := parse_seconds(budget, "--budget"))
    if not 1 <= budget_s <= 1e7:
        raise OpweaveError(f"--budget must be at least a second and at most 100 days, such as 2m; not {budget!r}.")
    if step_pattern is not None and whole_process:
        raise OpweaveError("--step-pattern and --whole-process are two ways to measure. Give one.")
    try:
        pattern = None if step_pattern is None else re.compile(step_pattern)
    except re.error as error:
        raise OpweaveError(f"--step-pattern is not a regular expression: {error}.") from None
    check_outputs(html, output, inputs=[Path(word) for word in command if "\0" not in word])

    from opweave.machine.cores import allowance
    from opweave.reports.tuning import TuningReport
    from opweave.tune.processes import guarded
    from opweave.tune.runner import TrialRunner
    from opweave.tune.search import ScriptError, Search

    _tell(_WARNING)
    with tempfile.TemporaryDirectory(prefix="opweave-tune-") as folder, guarded(Path(folder)):
        runner = TrialRunner(command, Path(folder), pattern, whole_process, least_s=min(max(budget_s / 100, 0.5), 5.0))

        def interrupted() -> None:
            runner.interrupts += 1

        try:
            with _on_ending_signals(interrupted), runner:
                report = TuningReport(Search(runner, allowance(), deadline, _tell).run())
        except ScriptError as error:
            for line in error.output.strip().splitlines()[-30:]:
                _tell(f"| {line}")
            raise
        except KeyboardInterrupt:
            _tell("Interrupted before the first trial had a result.")
            raise typer.Exit(130) from None
    show(report, report.facts, as_json, html, output)
    if not as_json and report.lines_to_paste:
        print(f"\n{report.lines_to_paste}")
    if runner.interrupts:
        raise typer.Exit(130)


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def _on_ending_signals(handle: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                restore.callback(signal.signal, number, signal.signal(number, lambda *_: handle()))
        yield
