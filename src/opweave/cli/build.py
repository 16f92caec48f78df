"""`opweave build`."""

import json

from opweave.cli.options import Json
from opweave.core.errors import OpweaveError


def build(as_json: Json = False) -> None:
    """Build the native executor for this machine and torch now, and not in the first training step."""
    from opweave.capture.private_api import moved_api
    from opweave.machine.cache import cache_folder
    from opweave.machine.cores import processor
    from opweave.runtime.cpu.build import CACHE_NAME, load_executor
    from opweave.runtime.cpu.sources import torch_build

    if problem := moved_api():
        raise OpweaveError(f"Steps would run eagerly: {problem}.")
    try:
        library = load_executor()
    except (OpweaveError, OSError) as error:
        raise OpweaveError(f"Cannot build: {error}.") from error
    writable = cache_folder(CACHE_NAME)
    if writable.name != CACHE_NAME and library.path.parent == writable:  # It lasts only as long as this process.
        raise OpweaveError("Cannot keep the executor: the cache is not writable. Set OPWEAVE_CACHE to another folder.")

    facts = {
        "torch": torch_build(),
        "processor": processor()[0],
        "executor": library.origin,
        "library": str(library.path),
        "wheel_problem": library.wheel_problem,
    }
    if as_json:
        print(json.dumps(facts))
        return
    for name in ("torch", "processor", "executor", "library"):
        print(f"{name:<11}{facts[name]}")
    if library.wheel_problem:
        print(f"The wheel's executor cannot be used: {library.wheel_problem}.")
