"""Saves a failing program as a file that runs itself in eager and through opweave, and that can be edited."""

import sys
import textwrap
from pathlib import Path

_HEAD = """\
{comment}
# ruff: noqa
if __name__ == "__main__":
    import sys

    sys.path.insert(0, {tests!r})
    from generator.replay import replay

    replay(__file__, {front_end!r})

"""


def save(outcome, folder):
    path = Path(folder, f"seed_{outcome.program.seed}_{outcome.front_end}.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    comment = textwrap.fill(str(outcome), 120, initial_indent="# ", subsequent_indent="# ")
    head = _HEAD.format(comment=comment, tests=str(Path(__file__).resolve().parents[1]), front_end=outcome.front_end)
    path.write_text(head + outcome.program.source(outcome.front_end))
    return path


def replay(path, front_end):
    """Ends the process, with status 1 if the program fails."""
    import torch

    from generator.running import judge

    torch.set_num_threads(1)
    verdict = judge(Path(path).read_text(), front_end)
    print(verdict.failure or verdict.flaw or "It agrees with eager.")
    print("It ran on the native executor." if verdict.is_scheduled else "It was not scheduled.", *verdict.reasons)
    sys.exit(1 if verdict.failure or verdict.flaw else 0)
