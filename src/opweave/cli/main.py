"""The `opweave` command."""

import sys

import typer

from opweave.cli.demo import demo
from opweave.core.errors import OpweaveError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo)


@app.callback()
def describe() -> None:
    """Make a PyTorch training step faster by scheduling its operators."""


def main() -> None:
    try:
        app()
    except OpweaveError as error:
        print(f"opweave: {error}", file=sys.stderr)
        sys.exit(2)
