"""The values of `TrainStep(parallel=...)`. They only describe; a TrainStep does the work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.core.errors import OpweaveError
from opweave.core.schedule import PIPELINE_SCHEDULES
from opweave.planners.data_parallel import DATA_PARALLEL_SCHEDULES
from opweave.planners.names import AUTO, PARTITIONERS, PULL_ORDERS, SCHEDULERS

Microbatch = tuple[Sequence[Any], Mapping[str, Any], float]


@dataclass(frozen=True)
class DataParallel:
    """Each rank passes its own batch and gets its own loss. The results are DistributedDataParallel's.

    Args:
        schedule: "auto", "in-order" or "reverse-first-k".
        defer_updates: Let all-reduces and updates run into the next forward pass. Any use of the model, a
            parameter or the optimizer's state finishes them.
        shard_optimizer: Each rank keeps and updates only its share of the optimizer's state. Until `synchronize()`,
            `.grad` is unspecified and the optimizer's `state_dict()` raises.
    """

    schedule: str = "auto"
    defer_updates: bool = False
    shard_optimizer: bool = False

    def __post_init__(self) -> None:
        _check_choice("DataParallel's schedule", self.schedule, DATA_PARALLEL_SCHEDULES)
        for name in ("defer_updates", "shard_optimizer"):
            if not isinstance(value := getattr(self, name), bool):
                raise OpweaveError(f"{name} must be True or False, not {value!r}.")


@dataclass(frozen=True)
class Pipeline:
    """Each rank keeps some layers; all pass the same batch. Results are one process's on the same micro-batches.

    Args:
        microbatches: Into how many parts tensors are split, on dimension 0.
        schedule: "auto", "gpipe", "1f1b", "fast-forward" or "modulo".
        split_fn: Splits a batch in another way: `split_fn(n, *args, **kwargs)` yields `(args, kwargs, weight)`.
        replicas: How many pipelines, of consecutive ranks. Each takes its own batches, averaged as by DDP.
    """

    microbatches: int
    schedule: str = "auto"
    split_fn: Callable[..., Iterable[Microbatch]] | None = None
    replicas: int = 1

    def __post_init__(self) -> None:
        _check_count("microbatches", self.microbatches)
        _check_count("replicas", self.replicas)
        _check_choice("Pipeline's schedule", self.schedule, PIPELINE_SCHEDULES)
        if self.split_fn is not None and not callable(self.split_fn):
            raise OpweaveError(f"split_fn must be callable as split_fn(n, *batch), not {type(self.split_fn).__name__}.")


@dataclass(frozen=True)
class ModelParallel:
    """Each rank runs some operators, placed as by `opweave place`. All pass the same batch and get the result."""

    partitioner: str = "auto"
    scheduler: str = "auto"

    def __post_init__(self) -> None:
        _check_choice("partitioner", self.partitioner, (AUTO, *PARTITIONERS))
        _check_choice("scheduler", self.scheduler, (AUTO, *SCHEDULERS))


@dataclass(frozen=True)
class ParameterServer:
    """The first ranks hold the weights and optimizer state: `if step.is_server: step.serve()`. The others train.

    Args:
        servers: How many ranks serve.
        asynchronous: Apply each worker's gradient as it comes. Otherwise apply the mean of all, as DDP would.
        order: In which a worker pulls the weights: "auto", "arrival", "tic", "tac" or "reverse".
    """

    servers: int = 1
    asynchronous: bool = True
    order: str = "auto"

    def __post_init__(self) -> None:
        _check_count("servers", self.servers)
        if not isinstance(self.asynchronous, bool):
            raise OpweaveError(f"asynchronous must be True or False, not {self.asynchronous!r}.")
        _check_choice("ParameterServer's order", self.order, PULL_ORDERS)


Strategy = DataParallel | Pipeline | ModelParallel | ParameterServer


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise OpweaveError(f"{name} must be a positive whole number, not {value!r}.")


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OpweaveError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
