"""Finds the user's module and line behind a graph node or an exception."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from opweave.ir.program import Place

CLIPPING = "clipping"  # Stands for the line of its operators, and for their type.
PLACE = "opweave_place"  # In a node's `meta`.
_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/", "<")
_PYTHONS_FOLDER = f"{Path(traceback.__file__).parent}/"
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PATH_STEP = re.compile(r"\['([^']*)'\]|[.\[](\w+)")
_CONTAINERS = {"_modules", "_parameters", "_buffers", "__dict__", "__self__", "cell_contents"}
_CONTAINERS |= {"trained_model", "loss_fn"}  # How the training code of a TrainStep holds them.


class Failure(NamedTuple):
    place: Place
    updates_began: bool


def is_own_code(file: str) -> bool:
    """Whether the user has written it, and not installed it."""
    return not file.startswith((*_LIBRARY_FOLDERS[:2], _PYTHONS_FOLDER, "<frozen")) and "-packages/" not in file


def users_line(frames: Iterable[tuple[str, int | str | None]]) -> str:
    """The innermost frame outside torch and opweave."""
    lines = [f"{Path(name).name}:{line}" for name, line in frames if not name.startswith(_LIBRARY_FOLDERS)]
    return lines[-1] if lines else ""


def dotted_name(source: str) -> str:
    """Turn Dynamo's "L['model']._modules['blocks'][0].norm" into "blocks.0.norm"."""
    steps = [key or attribute for key, attribute in _PATH_STEP.findall(source)]
    return ".".join([step for step in steps if step not in _CONTAINERS][1:])


def place_of_node(node: torch.fx.Node) -> Place:
    if PLACE in node.meta:
        return node.meta[PLACE]  # type: ignore[no-any-return]
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    layer = dotted_name(modules[-1][0]) if modules else ""
    node.meta[PLACE] = place = Place(layer, users_line(_FRAME.findall(node.meta.get("stack_trace") or "")))
    return place


def place_of_error(error: BaseException, model: torch.nn.Module) -> Place:
    names = {id(module): name for name, module in model.named_modules()}
    frames = list(traceback.walk_tb(error.__traceback__))
    layers = [names[key] for frame, _ in frames if (key := id(frame.f_locals.get("self"))) in names]
    return Place(layers[-1] if layers else "", users_line((frame.f_code.co_filename, line) for frame, line in frames))


@contextmanager
def naming_errors(current_place: Callable[[], Place]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name_place(error, current_place())
        raise


def failure_of(error: BaseException) -> Failure | None:
    """None unless one of a graph's operators has raised it."""
    return vars(error).get("_opweave_failure")


def name_place(error: BaseException, place: Place, remark: str = "") -> None:
    """Add the place to the message, once; the exception keeps its type."""
    vars(error).setdefault("_opweave_failure", Failure(place, "partly applied" in remark))
    if not str(place) and not remark:
        return
    where = f"module {place}" if place.layer else str(place)
    note = f"opweave: raised in {where or 'the step'}.{remark}"
    if getattr(error, "_opweave_placed", False):
        return
    error._opweave_placed = True  # type: ignore[attr-defined]
    if type(error) in (RuntimeError, IndexError, ValueError, torch.linalg.LinAlgError) and len(error.args) == 1:
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        error.add_note(note)
