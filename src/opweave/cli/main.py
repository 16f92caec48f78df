"""The `opweave` command. `run` starts before anything else is imported, since its script must not wait for that."""

import io
import sys

from opweave.core.errors import OpweaveError
from opweave.core.text import printable


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from opweave.cli.run import run

        run(sys.argv[2:])
        return
    from opweave.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not fit the terminal's encoding.
    try:
        app()
    except OpweaveError as error:
        print(f"opweave: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
