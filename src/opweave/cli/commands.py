"""The commands of `opweave`."""

import typer

from opweave.cli.advise import advise
from opweave.cli.build import build
from opweave.cli.calibrate import calibrate
from opweave.cli.demo import demo
from opweave.cli.inspect import inspect
from opweave.cli.pipeline import pipeline
from opweave.cli.place import place
from opweave.cli.predict import predict
from opweave.cli.run import DESCRIPTION
from opweave.cli.tune import tune

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("run", help=DESCRIPTION)(lambda: None)  # For the list of commands. `main` starts it.
for command in (demo, inspect, place, pipeline, predict, calibrate, advise, build):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(tune)  # Its command has flags of its own.


@app.callback()
def describe() -> None:
    """Make a PyTorch training step faster by scheduling its operators."""
