"""Has Dynamo trace a function again with more graph breaks, when only a later line shows that they are needed."""

import enum
from collections.abc import Hashable, Iterable
from types import CodeType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator

from opweave.capture.dynamo.faithful.departure import DepartureError
from opweave.capture.errors import OPTIMIZER


class Break(enum.Enum):
    AT_GRADIENTS = "a tensor that can still be differentiated outlives this call on gradients"
    AT_STEPS = f"{OPTIMIZER}the function reads its state, so step() runs in Python"


# By the traced function, and then by a `Break` or a place in the code: the reason.
_needed: WeakKeyDictionary[CodeType, dict[Hashable, str]] = WeakKeyDictionary()


def trace_again_with(kind: Break) -> NoReturn:
    trace_again_with_breaks_at([kind], kind.value)


def trace_again_with_breaks_at(places: Iterable[Hashable], reason: str) -> NoReturn:
    _needed.setdefault(InstructionTranslator.current_tx().f_code, {}).update(dict.fromkeys(places, reason))
    trace_again()


def trace_again() -> NoReturn:
    raise TensorifyScalarRestartAnalysis  # The only restart that Dynamo accepts from a backend.


def depart_if_needed(place: Hashable, tx: Any) -> None:
    if reason := _needed.get(tx.output.root_tx.f_code, {}).get(place):
        raise DepartureError(reason)
