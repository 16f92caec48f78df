"""Gets a step's gradients in plain PyTorch. It needs nothing private, so it works with any torch release."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opweave.capture.loss import loss_of
from opweave.capture.places import name_place, place_of_error
from opweave.core.errors import OpweaveError
from opweave.step.call import Call
from opweave.step.duel import Duel
from opweave.step.results import check_loss

if TYPE_CHECKING:
    from opweave.reports.report import Report
    from opweave.step.catalogue import Catalogue
    from opweave.step.region import Region
    from opweave.step.scheduled import Scheduled
    from opweave.step.whole import WholeStep


class EagerGradients:
    native = False  # Whether the executor's update kernel may be used.

    def __init__(self, model: torch.nn.Module, loss_fn: Callable[..., Any]) -> None:
        self.model, self._loss_fn = model, loss_fn
        self.settled = False
        self.duel = Duel()
        self.wholes: list[WholeStep] = []
        self.regions: list[Region] = []
        self.active_regions: list[Region] = []  # Those of the latest call in pieces.
        self.latest: Scheduled | None = None

    @property
    def updates_in_graph(self) -> bool:
        return self.native

    def described(self, report: "Report") -> "Report":
        return report

    def compute(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
        """Run `loss_fn` and the backward pass, and return the result of `loss_fn`."""
        try:
            result = self._forward(args, kwargs, call)
            if not call.backward_done:
                check_loss(loss := loss_of(result))
                with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                    loss.backward(torch.full_like(loss, call.loss_scale))
        except Exception as error:
            if not isinstance(error, OpweaveError):
                name_place(error, place_of_error(error, self.model))
            raise
        return result

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, step_s: float) -> None:
        self.settled = True

    def catalogues(self) -> list["Catalogue"]:
        return [*(whole.shapes for whole in self.wholes), *(region.shapes for region in self.regions)]

    def close(self) -> None:
        """Nothing is held."""

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
        call.catch_up()
        call.plain_eager = True
        if getattr(self.model, "_compiled_call_impl", None):  # model.compile() must not pass for eager.
            with torch.compiler.set_stance("force_eager"):
                return self._loss_fn(self.model, *args, **kwargs)
        return self._loss_fn(self.model, *args, **kwargs)
