"""The `torch.compile` backend, which torch finds through the `torch_dynamo_backends` entry point."""

import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opweave.api.compiled import Compiled
from opweave.api.train_step import TrainStep
from opweave.capture.errors import UncapturableError
from opweave.capture.private_api import is_compiled_in_place, moved_api
from opweave.core.errors import OpweaveError
from opweave.jit.reporting import regions_report
from opweave.jit.track_record import TrackRecord
from opweave.reports.report import Report
from opweave.runtime.context import Settings, StepContext
from opweave.runtime.cpu.build import executor_problem

if TYPE_CHECKING:
    from opweave.jit.region import Region

_SKIPPED_CONTAINER = 'torch skips its own classes in model.compile(); use torch.compile(model, backend="opweave")'
_CALLED_BY_ANOTHER = (
    "another backend has called opweave's, so Dynamo has traced with its own meaning of Python. "
    'Pass backend="opweave" to torch.compile itself'
)
_unavailable = StepContext(Settings())  # Remembers what it has warned of, for all regions.
# Dynamo's cache owns the regions. Each maps to the functions that were running when it was captured.
_regions: "weakref.WeakKeyDictionary[Region, set[tuple[str, str, int]]]" = weakref.WeakKeyDictionary()

_RECORD = "_opweave_record"  # An attribute of the object that stands for one call of `torch.compile`.
_jobs_of_this_run: set[str] = set()
_tracing = threading.local()  # Its `record` is of the frame that is about to be traced.


def _is_worth_tracing(frame: Any, owner: Any) -> bool:
    if _RECORD not in vars(owner):
        record = TrackRecord.of(Settings(), frame.f_code, list(frame.f_locals.values()), {})
        is_news = record is not None and record.name not in _jobs_of_this_run  # Dynamo has their graphs anyway.
        vars(owner)[_RECORD] = record, record.reason() if record and is_news else None
    _tracing.record, reason = vars(owner)[_RECORD]
    if reason:
        _unavailable.warn(TrackRecord.explained(reason), "the model")
        return False
    executor_problem()  # It loads native code that speeds a trace up.
    return True


if not moved_api():  # torch.compile imports this module just before it sets Dynamo up.
    from opweave.capture.dynamo.faithful.session import backends_conditions, install

    install()
    backends_conditions.append(_is_worth_tracing)


def _compile_region(module: Any, _: list[Any], **options: Any) -> Callable[..., Any]:
    """For a frame from the cache, `module` is a `GraphAnalysis`."""
    if options.get("options"):
        raise OpweaveError('backend="opweave" takes no options; opweave.TrainStep has them.')
    if problem := moved_api() or executor_problem():
        _unavailable.fall_back(problem, "the model")
        if isinstance(module, torch.fx.GraphModule):
            return module.forward
        return module.host_code.around(module.traced.module.forward)  # type: ignore[no-any-return]

    from opweave.capture.dynamo.analysis import GraphAnalysis, analyse
    from opweave.capture.dynamo.entrance import is_traced_faithfully, running_functions
    from opweave.capture.dynamo.guards import skip_function
    from opweave.jit.audit.audit import audited
    from opweave.jit.region import Region

    try:
        if not is_traced_faithfully():
            raise UncapturableError(_CALLED_BY_ANOTHER)
        analysis = module if isinstance(module, GraphAnalysis) else analyse(module)
    except UncapturableError as error:
        _unavailable.fall_back(str(error), "part of the model")
        skip_function(str(error))
    region = Region(analysis.traced, StepContext(Settings(), warned=_unavailable.warned), analysis.graph_break)
    region.claims_tracing, region.context.has_saved_time = True, region.account.has_saved_time
    if record := getattr(_tracing, "record", None):
        region.keep_track_in(record)
        _jobs_of_this_run.add(record.name)
    _regions[region] = analysis.functions | running_functions()
    return audited(region, analysis)


def report_of_compiled(model: torch.nn.Module | Callable[..., Any]) -> Report:
    """What `backend="opweave"` has done for a compiled model or function."""
    if isinstance(model, Compiled):
        return model.report()
    if isinstance(model, TrainStep) or not callable(model):
        raise OpweaveError(
            f"opweave.report takes a compiled model or function, not a {type(model).__name__}. "
            "A TrainStep has its own report()."
        )
    owner = getattr(model, "__self__", model)
    parameters = {id(parameter) for parameter in owner.parameters()} if isinstance(owner, torch.nn.Module) else set()
    if parameters:
        regions = [region for region in _regions if not parameters.isdisjoint(region.served)]
    else:
        module = getattr(owner, "_orig_mod", owner)
        code = getattr(inspect.unwrap(getattr(module, "forward", model)), "__code__", None)
        place = code and (code.co_filename, code.co_name, code.co_firstlineno)
        regions = [region for region, functions in _regions.items() if place in functions]
    found = regions_report(regions)
    if regions:
        return found
    reasons = list(_unavailable.fallbacks)
    if is_compiled_in_place(model) and type(model).__module__.startswith("torch.nn"):
        reasons.append(_SKIPPED_CONTAINER)
    return replace(found, ran_eagerly=tuple(reasons))
