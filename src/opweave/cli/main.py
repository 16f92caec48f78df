"""The `opweave` command."""

import io
import sys

import typer

from opweave.cli.advise import advise
from opweave.cli.build import build
from opweave.cli.calibrate import calibrate
from opweave.cli.demo import demo
from opweave.cli.inspect import inspect
from opweave.cli.pipeline import pipeline
from opweave.cli.place import place
from opweave.cli.predict import predict
from opweave.cli.tune import tune
from opweave.core.errors import OpweaveError
from opweave.core.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, inspect, place, pipeline, predict, calibrate, advise, build):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(tune)  # Its command has flags of its own.


@app.callback()
def describe() -> None:
    """Make a PyTorch training step faster by scheduling its operators."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not fit the terminal's encoding.
    try:
        app()
    except OpweaveError as error:
        print(f"opweave: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
