"""Watches TensorFlow and Keras: training batches, repeated functions and sessions, and their graphs."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import opweave_probe as probe

_MOST_STREAMS, _MOST_GRAPHS = 64, 8


class _Calls:
    """Only outermost calls on the main thread count: others are being traced, or belong to an input pipeline."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._counts: dict[str, int] = {}
        self._inside, self._graphs = False, 0

    def watch(self, owner: Any, method: str, describe: Callable[..., Any], graph_of: Callable[..., Any]) -> None:
        """`describe` gives a call's key and title, or None if it runs nothing."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._inside or threading.current_thread() is not threading.main_thread():
                return original(*args, **kwargs)
            self._inside = True
            try:
                result = original(*args, **kwargs)
                with probe.harmless(f"watching {method}"):
                    if described := describe(*args, **kwargs):
                        self._called(described[0], described[1], lambda: graph_of(*args, **kwargs))
                return result
            finally:
                self._inside = False

        setattr(owner, method, watched)

    def _called(self, key: Any, title: str, graph: Callable[[], Any]) -> None:
        if key not in self._names and len(self._names) == _MOST_STREAMS:
            return
        stream = self._names.setdefault(key, f"{title} ({len(self._names) + 1})")
        self._counts[stream] = self._counts.get(stream, 0) + 1
        if self._counts[stream] == 2 and probe.TASK == "inspect" and self._graphs < _MOST_GRAPHS:
            self._graphs += 1
            with open(path := os.path.join(probe.FOLDER, f"{os.getpid()}-{self._graphs}.pb"), "wb") as file:
                file.write(graph().SerializeToString())
            probe.say(graph=path, stream=stream)
        probe.step(stream, certain=False)


def _watch_tensorflow(tf: Any) -> None:
    pools, threads = (int(os.environ.get(f"TF_NUM_{kind}OP_THREADS") or 0) for kind in ("INTER", "INTRA"))
    has_openmp = False
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:  # Only Linux has it.
        has_openmp = any(name in line for line in maps for name in ("libgomp", "libiomp", "libomp"))
    probe.introduce("TensorFlow", pools=pools, threads=threads, has_openmp=has_openmp)
    for kind in ("intra", "inter"):
        probe.watch_setter(tf.config.threading, f"set_{kind}_op_parallelism_threads")
    calls, session = _Calls(), sys.modules["tensorflow.python.client.session"].BaseSession

    def opened(own: Any, *_: Any, **__: Any) -> None:
        if own._config.intra_op_parallelism_threads or own._config.inter_op_parallelism_threads:
            probe.say(overridden="its session's ConfigProto")

    def describe_run(own: Any, fetches: Any = None, *_: Any, **__: Any) -> Any:
        return tuple(str(getattr(item, "name", item)) for item in tf.nest.flatten(fetches)), "Session.run"

    def describe_function(own: Any, /, *_: Any, **__: Any) -> Any:
        return (id(own), f"tf.function {getattr(own, '__name__', '')}") if tf.executing_eagerly() else None

    def graph_of_function(own: Any, /, *args: Any, **kwargs: Any) -> Any:
        concrete = own if hasattr(own, "graph") else own.get_concrete_function(*args, **kwargs)
        return concrete.graph.as_graph_def(add_shapes=True)

    probe.after(session, "__init__", opened)
    calls.watch(session, "run", describe_run, lambda own, *_, **__: own.graph.as_graph_def(add_shapes=True))
    calls.watch(type(tf.function(lambda: None)), "__call__", describe_function, graph_of_function)
    concrete = sys.modules["tensorflow.python.eager.polymorphic_function.concrete_function"].ConcreteFunction
    calls.watch(concrete, "__call__", describe_function, graph_of_function)


def _watch_keras(keras: Any) -> None:
    for owner, method in ((keras.callbacks.CallbackList, "on_train_batch_end"), (keras.Model, "train_on_batch")):
        _count_batches(owner, method)


def _count_batches(owner: Any, method: str) -> None:
    """`train_on_batch` may serve several models in turn, as in a GAN."""
    names: dict[int, str] = {}
    title = "Keras fit" if method == "on_train_batch_end" else method

    def ended(own: Any, *_: Any, **__: Any) -> None:
        key = id(getattr(own, "model", own)) if method == "on_train_batch_end" else id(own)
        probe.step(names.setdefault(key, f"{title} ({len(names) + 1})"), certain=True)

    probe.after(owner, method, ended)


WATCHERS = {"tensorflow": _watch_tensorflow, "keras": _watch_keras, "tf_keras": _watch_keras}
