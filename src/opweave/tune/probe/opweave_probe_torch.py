"""Watches PyTorch: optimizer steps, data loaders, and the first forward pass."""

from __future__ import annotations

import importlib.util
import sys
import threading
from typing import Any

import opweave_probe as probe

_MOST_CALLS_WATCHED, _MOST_STEPS_TO_SETTLE = 50, 150


class _Models:
    """Until the first step, it sees each module that is called from outside any other."""

    def __init__(self, torch: Any) -> None:
        self.found: list[Any] = []
        self._torch = torch
        self._original = torch.nn.Module.__call__
        self._calls = 0
        self._ops: list[tuple[str, list[int]]] = []
        self._producers: dict[int, int] = {}  # By the address of a tensor's memory.
        self._inside = False

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or self._inside
                or threading.current_thread() is not threading.main_thread()
            ):
                return self._original(module, *args, **kwargs)
            self._inside = True
            try:
                return self._call(module, args, kwargs)
            finally:
                self._inside = False

        torch.nn.Module.__call__ = call

    def stop(self) -> None:
        self._torch.nn.Module.__call__ = self._original

    def _call(self, module: Any, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        is_new = not any(module is known for known in self.found) and any(True for _ in module.parameters())
        self.found += [module] * is_new
        if self._calls > _MOST_CALLS_WATCHED and probe.TASK != "backend":
            self.stop()
        if not is_new or probe.TASK != "inspect" or any(map(is_compiled, module.modules())):
            return self._original(module, *args, **kwargs)
        with self._recorder():
            result = self._original(module, *args, **kwargs)
        probe.say(ops=self._ops)
        return result

    def _recorder(self) -> Any:
        torch, note = self._torch, self._note

        class OpWatcher(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc, name-defined]
            supports_higher_order_operators = True

            def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = op(*args, **(kwargs or {}))
                note(op.__name__.partition(".")[0], (args, kwargs), result)
                return result

        return OpWatcher()

    def _note(self, kind: str, operands: Any, results: Any) -> None:
        read, written = (
            [
                tensor.untyped_storage().data_ptr()
                for tensor in self._torch.utils._pytree.tree_leaves(tree)
                if type(tensor) is self._torch.Tensor and tensor.layout is self._torch.strided and not tensor.is_nested
            ]
            for tree in (operands, results)
        )
        self._ops.append((kind, [self._producers[address] for address in read if address in self._producers]))
        self._producers.update(dict.fromkeys(written, len(self._ops) - 1))


def is_compiled(module: Any) -> bool:
    return type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None) is not None


class _Watcher:
    def __init__(self, torch: Any) -> None:
        self._torch, self._models = torch, _Models(torch) if probe.TASK else None
        self._optimizers: dict[int, str] = {}
        self._compiled: list[Any] = []
        self._steps, self._settled = 0, probe.TASK != "backend"
        probe.introduce(
            "PyTorch", threads=torch.get_num_threads(), has_opweave=bool(importlib.util.find_spec("opweave"))
        )
        probe.watch_setter(torch, "set_num_threads")
        probe.after(torch.utils.data.DataLoader, "__iter__", lambda loader: probe.say(loaders=loader.num_workers))
        self.hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._stepped)

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        if self._torch.compiler.is_compiling():
            return self._torch.compiler.disable(self._stepped)(optimizer)  # type: ignore[no-any-return]
        if self._models:
            self._models.stop()
            models, self._models = self._models.found, None
            with probe.harmless("compiling the model"):
                self._compile(models) if probe.TASK == "backend" else None
        self._steps += 1
        if not self._settled and self._steps % 4 == 0:
            self._check_settled()
        stream = self._optimizers.setdefault(id(optimizer), f"optimizer {len(self._optimizers) + 1}")
        probe.step(stream, certain=True, timed=self._settled)

    def _compile(self, models: list[Any]) -> None:
        """As `model = torch.compile(model)` would; `model.compile()` skips torch's own containers."""
        for model in (
            getattr(model, "module", model) if "DataParallel" in type(model).__name__ else model for model in models
        ):
            if not any(map(is_compiled, model.modules())):
                model._compiled_call_impl = self._torch.compile(_calling(model), backend="opweave")
                self._compiled.append(model)
        if not self._compiled:
            probe.say(backend="the model is compiled already, or no module was called")

    def _check_settled(self) -> None:
        with probe.harmless("asking the backend"):
            report = importlib.import_module("opweave").report
            facts = [report(model).to_dict() for model in self._compiled]
            self._settled = all(own["settled"] for own in facts) or self._steps > _MOST_STEPS_TO_SETTLE


def _calling(model: Any) -> Any:
    return lambda *args, **kwargs: model._call_impl(*args, **kwargs)


_watchers: list[_Watcher] = []


def _watch_train_step(module: Any) -> None:
    """A TrainStep makes its own updates, which an optimizer's hook would forbid."""

    def made(*_: Any, **__: Any) -> None:
        probe.say(has_opweave=False)
        for watcher in _watchers:
            watcher.hook.remove()
            if watcher._models:
                watcher._models.stop()

    probe.after(module.TrainStep, "__init__", made)
    probe.after(module.TrainStep, "__call__", lambda own, /, *_, **__: probe.step("TrainStep", True, own.settled))


WATCHERS = {"torch": lambda torch: _watchers.append(_Watcher(torch)), "opweave.api.train_step": _watch_train_step}
