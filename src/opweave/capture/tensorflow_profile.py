"""Profiles a TensorFlow 2 or Keras step with TensorFlow's own profiler."""

import importlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath, write_atomically
from opweave.formats.assemble import assemble
from opweave.formats.records import FileOp, GraphFile, Profile
from opweave.formats.tensorflow.captures import read_function_graph
from opweave.formats.with_costs import with_costs
from opweave.machine.cores import processor

_WARM_UP_STEPS, _STEPS = 3, 10
_MARK = "opweave step"
_NOTE = "Operators were timed on the CPU without Grappler. oneDNN may still count a convolution under its bias."


def save_tensorflow_profile(step_fn: Callable[..., Any], example_args: Sequence[Any], path: FilePath) -> None:
    """Save a step's graph with measured operator times, for `opweave place`, `predict` and `advise`.

    The step runs 26 times on the CPU. Afterwards, the variables that it uses have their earlier values.

    Args:
        step_fn: A function or `tf.function` that takes one training step, such as a Keras model's `train_step`.
        example_args: A tuple of its arguments; for `train_step`, `((x, y),)`.
    """
    try:
        tf = importlib.import_module("tensorflow")
    except ImportError:
        raise OpweaveError("save_tensorflow_profile needs TensorFlow: install opweave's extra, [tensorflow].") from None
    if not callable(step_fn) or not isinstance(example_args, tuple | list):
        raise OpweaveError("save_tensorflow_profile takes a function, and a tuple or list of its arguments.")
    if tf.config.list_logical_devices("GPU"):
        raise OpweaveError("Only CPU times can be recorded. Hide the GPUs, with CUDA_VISIBLE_DEVICES empty.")
    function = getattr(step_fn, "python_function", step_fn)
    args = tf.nest.map_structure(
        lambda item: tf.convert_to_tensor(item) if hasattr(item, "__array_interface__") else item, list(example_args)
    )
    usual, plain = (tf.function(function, jit_compile=False) for _ in range(2))
    usual.get_concrete_function(*args)  # An optimizer makes its state while it is first traced.
    concrete = plain.get_concrete_function(*args)
    with _restoring(concrete.variables):
        step_s = median([_time_s(usual, args) for _ in range(_WARM_UP_STEPS + _STEPS)][_WARM_UP_STEPS:])
        with _without_grappler(tf):
            samples_s = _operator_times(tf, lambda: plain(*args))

    owners = {id(variable.handle): variable for variable in concrete.variables}
    used = {inner.op.name: owners[id(outer)] for outer, inner in concrete.graph.captures if id(outer) in owners}
    graph = read_function_graph(
        concrete.graph.as_graph_def(add_shapes=True).SerializeToString(),
        {name: (variable.dtype.as_datatype_enum, variable.shape.as_list()) for name, variable in used.items()},
        frozenset(name for name, variable in used.items() if variable.trainable),
    )
    batches = [item.shape[0] for item in tf.nest.flatten(args) if isinstance(item, tf.Tensor) and item.shape.rank]
    graph.profile = Profile(machine=processor()[0], batch_size=batches[0] if batches else None)
    ops = [FileOp(name=name, seconds=median(times), samples_s=times) for name, times in samples_s.items()]
    file = with_costs(graph, GraphFile(profile=Profile(step_s=step_s), ops=ops))
    file.source.notes.append(_NOTE)
    write_atomically(path, msgspec.json.encode(assemble(file).file))


def _time_s(function: Callable[..., Any], args: Sequence[Any]) -> float:
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


@contextmanager
def _restoring(variables: Sequence[Any]) -> Iterator[None]:
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


@contextmanager
def _without_grappler(tf: Any) -> Iterator[None]:
    before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})


def _operator_times(tf: Any, step: Callable[[], Any]) -> dict[str, list[float]]:
    """By name and step. An operator in a loop counts with all its turns."""
    for _ in range(_WARM_UP_STEPS):
        step()
    space = importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XSpace()
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder, tf.profiler.experimental.ProfilerOptions(python_tracer_level=0)):
            for _ in range(_STEPS):
                with tf.profiler.experimental.Trace(_MARK):
                    step()
        for file in Path(folder).rglob("*.xplane.pb"):
            space.MergeFromString(file.read_bytes())
    events = sorted(
        (1000 * line.timestamp_ns + event.offset_ps, plane.event_metadata[event.metadata_id].name, event.duration_ps)
        for plane in space.planes
        for line in plane.lines
        for event in line.events
    )
    times_s: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * _STEPS)
    number = -1
    for _, title, duration_ps in events:
        number += title == _MARK
        name, _, kind = title.rpartition(":")
        if number >= 0 and name and ":" not in name and kind.isidentifier():  # An operator is "name:Type".
            times_s[name][number] += duration_ps * 1e-12
    if not times_s:
        raise OpweaveError(
            "TensorFlow's profiler saw no operator: the step computes nothing, or all of it is under XLA."
        )
    return times_s
