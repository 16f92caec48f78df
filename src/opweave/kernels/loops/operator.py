"""`opweave::loop` for callers in Python, such as the self-check. The executor calls the machine code itself."""

from functools import cache
from typing import Any

import torch

from opweave.ir.loops import DTYPES, LoopArguments, steps_of
from opweave.kernels.loops.source import source_of


def header_of(code: str) -> list[int]:
    from opweave.kernels.loops.machine_code import loader  # Importing LLVM takes a while, and eager never needs it.

    return loader().header_of(code)


def llvm_text_of(name: str, code: str) -> str:
    from opweave.kernels.loops.machine_code import loader

    return source_of(name, steps_of(code), loader().processor.vector_bytes)


def _run(*args: Any) -> list[torch.Tensor]:
    loop = LoopArguments(*args)
    first_result = len(loop.read) + len(loop.written)
    kinds = {step.slot: step.type for step in steps_of(loop.code) if step.writes and step.slot >= first_result}
    results = []
    for slot, kind in sorted(kinds.items()):
        last = sum((size - 1) * stride for size, stride in zip(loop.sizes, loop.strides_of(slot), strict=True))
        results.append(torch.empty(last + 1, dtype=DTYPES[kind], device="cpu"))
    torch.ops.opweave.call_loop.default(loop.read, [*loop.written, *results], header_of(loop.code), *loop[3:])
    return results


@cache
def implement() -> torch.library.Library:
    library = torch.library.Library("opweave", "IMPL")
    library.impl("loop", _run, "CompositeExplicitAutograd")
    return library
