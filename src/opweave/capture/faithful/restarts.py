"""Has Dynamo trace a function again with more graph breaks, when only its finished graph shows that they are needed."""

import enum
from types import CodeType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator

from opweave.capture.faithful.departure import DepartureError


class Break(enum.Enum):
    AT_ITEMS = "it computes with a value from .item()"
    AT_GRADIENTS = "a tensor that can still be differentiated outlives this call on gradients"


_needed: WeakKeyDictionary[CodeType, set[Break]] = WeakKeyDictionary()


def trace_again_with(kind: Break) -> NoReturn:
    """Call this from a backend."""
    _needed.setdefault(InstructionTranslator.current_tx().f_code, set()).add(kind)
    trace_again()


def trace_again() -> NoReturn:
    raise TensorifyScalarRestartAnalysis  # The only restart that Dynamo accepts from a backend.


def depart_if_needed(kind: Break, tx: Any) -> None:
    if kind in _needed.get(tx.output.root_tx.f_code, ()):
        raise DepartureError(kind.value)
