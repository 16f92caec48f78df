"""`opweave.report`."""

from typing import TYPE_CHECKING, Any

from opweave.api.auto.summary import report_of
from opweave.api.auto.switch import switch

if TYPE_CHECKING:
    from opweave.reports.report import Report

_EVERYTHING = object()


def report(model: Any = _EVERYTHING) -> "Report":
    """What `enable()` has gained; or, of a model or function, what `backend="opweave"` has."""
    if model is _EVERYTHING:
        return report_of(switch.job)
    from opweave.api.backend import report_of_compiled

    return report_of_compiled(model)
