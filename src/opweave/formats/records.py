"""The graph file's fields. Every reader returns these, so any file can be saved as a graph file.

docs/formats.md says what each field means.
"""

from typing import Literal

import msgspec

from opweave.core.graph import Phase

GRAPH_FORMAT, GRAPH_VERSION = "opweave-graph", 1


class FileInput(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    op: str
    bytes: float | None = None  # Given, it is a tensor of its own rather than the operator's output.


class FileOp(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    name: str
    seconds: float | dict[str, float]  # A map is by device kind, and forbids the kinds it omits.
    type: str = ""
    phase: Phase | None = None
    layer: str = ""
    inputs: list[str | FileInput] = []
    after: list[str] = []
    output_bytes: float = 0
    parameter_bytes: float = 0
    memory_bytes: float | None = None  # Held on its device all step; `parameter_bytes` if not given.
    saved_bytes: float = 0  # Of a forward operator: held until its layer's input gradient.
    saved_for_weight_bytes: float = 0  # Held from then until its layer's weight gradient.
    colocate: str | int = ""
    ran_on: str = ""  # The thread, stream or device that it was measured on.
    gpu_share: float = 0  # Of the multiprocessors, that a kernel has blocks for; 0 if unknown.
    samples_s: list[float] = []
    seconds_by_threads: dict[int, float] = {}


class FileWeight(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    bytes: float
    first_use: str  # Operators.
    gradient: str


class FileMemory(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    parameters: int  # How many are trained.
    weight_bytes: int  # With frozen ones and buffers.
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # The most at one time.
    largest_activation_bytes: int = 0


class StepOptions(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a profiled `TrainStep` was given, and advice has to keep."""

    clip_grad_norm: float | None = None
    grad_scaler: bool = False
    schedule: Literal["auto", "serial", "width", "hill-climb", "multi-stream"] = "auto"
    threads: int | None = None
    memory_limit: int | None = None
    strict: bool = False


class Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    threads: int | None = None
    machine: str = ""
    accumulate: int = 1
    batch_size: int | None = None
    between_calls_s: float | None = None
    step_s: float | None = None
    tensors: list[str] = []  # The names of a PyTorch model's parameters and buffers.
    weights: list[FileWeight] = []  # Those that are trained, in the model's order.
    calls_s: list[float] = []  # The whole call, for each of the operators' `samples_s`.
    memory: FileMemory | None = None
    options: StepOptions | None = None


class Source(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a graph was read from, and how far to trust it."""

    kind: str = "graph file"
    times: Literal["given", "measured", "estimated"] = "given"
    has_data_flow: bool = True  # False if edges only say what waited for what.
    counts: dict[str, int] = {}  # Of the whole file, such as steps and kernels.
    notes: list[str] = []  # Whole sentences, shown with every result.


class GraphFile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str = GRAPH_FORMAT
    version: int = GRAPH_VERSION
    source: Source = msgspec.field(default_factory=Source)
    profile: Profile = msgspec.field(default_factory=Profile)
    ops: list[FileOp]
