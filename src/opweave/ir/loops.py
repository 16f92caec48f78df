"""A generated loop: what it computes at each place of a matrix. Sizes, strides and most numbers come with each call.

    v0 = load.f32 0 dense; v1 = row_max.f32 v0; v2 = subtract.f32 v0 v1; v3 = store.f32 v2 1 dense

A step's type is that of its value. A `bf16` value is a float32 that has been rounded, and takes no part in arithmetic.

| step | operands | details | value |
|---|---|---|---|
| `load` | perhaps an offset in elements, the same along a row | the tensor's slot, its walk | an element |
| `literal`, `number` | | the number; or its slot among the call's numbers | |
| `column` | | | the place in the row |
| `check` | a condition, and an index | | the index. The call fails if the condition is false |
| `row_sum`, `row_max` | a value | | the same along the row. Sums are float64, and the maximum ignores NaN |
| `store` | a value | the tensor's slot, its walk | |
| `total`, `row_total` | a value | the tensor's slot, its walk | it is added in float64, for each element or each row |

The other steps are element-wise, and `kernels/loops/arithmetic.py` has them. A tensor may be both loaded and stored.
"""

import enum
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from opweave.ir.program import Ref

TYPES = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.bool: "bool", torch.int64: "i64"}
DTYPES = {name: dtype for dtype, name in TYPES.items()}
ROW_REDUCTIONS, TOTALS = ("row_sum", "row_max"), ("total", "row_total")


class Walk(enum.StrEnum):
    """How a loop moves through a tensor."""

    ONCE = "once"  # It has one element.
    ROW = "row"  # One element for each row.
    DENSE = "dense"
    STRIDED = "strided"


class Step(NamedTuple):
    operation: str
    type: str
    operands: tuple[int, ...] = ()  # Earlier steps.
    details: tuple[str, ...] = ()

    @property
    def slot(self) -> int:
        return int(self.details[0])

    @property
    def walk(self) -> Walk:
        return Walk(self.details[1])

    @property
    def writes(self) -> bool:
        return self.operation == "store" or self.operation in TOTALS


class LoopArguments(NamedTuple):
    """Of the operator `opweave::loop`. Slots count through `read`, `written` and then the results, which are flat."""

    read: list[Ref]
    written: list[Ref]
    code: Any  # Its text. In the executor, what `kernels/loops/machine_code.py` makes of that.
    sizes: list[int]  # At least two. The last is that of a row.
    strides: list[int]  # For each size, one for each slot.
    integers: list[int]  # The numbers' slots count through these and the floats.
    floats: list[float]
    error: str  # For a failed check, with {} for the index.

    def strides_of(self, slot: int) -> list[int]:
        return self.strides[slot :: len(self.strides) // len(self.sizes)]


def needs_whole_rows(steps: Iterable[Step]) -> bool:
    """Otherwise threads may share a row."""
    return any(
        step.operation in (*ROW_REDUCTIONS, "row_total", "column")
        or (step.operation == "store" and step.walk in (Walk.ONCE, Walk.ROW))
        for step in steps
    )


def code_of(steps: list[Step]) -> str:
    def text(number: int, step: Step) -> str:
        operands = (f"v{operand}" for operand in step.operands)
        return " ".join([f"v{number} = {step.operation}.{step.type}", *operands, *step.details])

    return "; ".join(text(number, step) for number, step in enumerate(steps))


@lru_cache(maxsize=1024)
def steps_of(code: str) -> tuple[Step, ...]:
    def step(text: str) -> Step:
        _, _, name, *words = text.split()
        operation, kind = name.split(".")
        operands = tuple(int(word[1:]) for word in words if word.startswith("v"))
        return Step(operation, kind, operands, tuple(words[len(operands) :]))

    return tuple(map(step, code.split("; ")))
