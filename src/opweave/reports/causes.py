"""Says in plain words why something ran eagerly, and what to do about it."""

import re
from collections.abc import Iterator, Mapping, Sequence

from opweave.core.units import format_seconds

# The first pattern that a reason contains decides. Many of the reasons are in Dynamo's words.
_REMEDIES = {
    r"fault inside opweave": "The job went on in eager. Please report this.",
    r"not run long enough|too little to gain|eager was as fast": "",
    r"optimizer: LBFGS": "Compile its closure, and not the function that steps.",
    r"^(graph break: )?optimizer": "Only that call runs in Python. A scheduler's step is cheaper outside the function.",
    r"eager won": "The operators are too few, or too large, for scheduling to help. It is raced again now and then.",
    r"keeps changing": "Pass what changes as a tensor or a plain number, and make new objects outside the function.",
    r"needs a constant": "Compute with the number in plain arithmetic, or change it less often.",
    r"shapes that have not|new shapes": "Pad the batches to a few sizes.",
    r"data.dependent (branch|jump)|branches on": (
        "Python branches on a tensor's value. Use torch.where, or test the value outside the function."
    ),
    r"dynamic shape|depends on the data|nonzero": (
        "A size depends on a tensor's values. Multiply by the mask instead of indexing, or do it in the data loader."
    ),
    r"could raise": "It costs least after the update, or outside the function.",
    r"item\(\)|tolist|tensor's value|data dependent operator": (
        "Python computes with a tensor's value. Keep it a tensor, or pass a size in as an argument."
    ),
    r"numpy|opaquearray": "NumPy cannot be scheduled. Convert arrays to tensors before the call.",
    r"print|logg|builtin operator": "Return the value, and print or log it after the call.",
    r"list that grows": "Only append to the list inside the function, and read it outside.",
    r"hook": "Hooks are Python that must see each tensor. Remove them while they are not needed.",
    r"can still be differentiated": "Detach what the function returns or stores.",
    r"before this graph": "It follows from an earlier graph break, or from an argument with a history.",
    r"dense tensor on the CPU": "Only dense tensors on the CPU are scheduled here. On a GPU, use TrainStep.",
    r"random module|random generator": "Draw with torch, or draw before the call and pass the result in.",
    r"inside try": "Move the try around the whole call.",
    r"graph break|unsupported|skipped|trace": "Python must run here. Move that line before or after the function.",
}


def cause_rows(reasons: Sequence[str], costs_s: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    for reason in reasons:
        cost = f" ({format_seconds(costs_s[reason])} so far)" if costs_s.get(reason) else ""
        yield "ran eagerly", reason + cost
        if remedy := remedy_for(reason):
            yield "", remedy


def remedy_for(reason: str) -> str | None:
    return next((text for pattern, text in _REMEDIES.items() if re.search(pattern, reason, re.IGNORECASE)), None)
