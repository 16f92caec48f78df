"""Writes down everything that a user can see of a program between two calls, as plain data that can be pickled."""

import collections
import fractions
import random
import traceback
import types
from typing import NamedTuple

import numpy as np
import torch

MODULE_PREFIX = "generated_"  # Of the modules that programs run in.
_NOT_THE_PROGRAMS = ("front", "observe", "compiled")
_EXACT = (type(None), bool, int, str, bytes, fractions.Fraction, torch.dtype, torch.Size, np.bool_, np.integer)
RAISED_IN_BACKWARD = "result", "raised in the backward pass"


class _Absent:
    def __repr__(self):
        return "nothing"


ABSENT = _Absent()


class Numbers(NamedTuple):
    """Values that rounding may change."""

    values: np.ndarray
    epsilon: float


def observed(variables):
    """By (path, aspect), such as ("model.head.bias.grad", "dtype")."""
    walk = _Walk()
    if isinstance(error := variables.get("result"), BaseException):
        walk.facts["result", "error"] = type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)
        walk.facts[RAISED_IN_BACKWARD] = any(frame.name == "_engine_run_backward" for frame in frames)
    else:
        walk.facts["result", "error"] = None
    first = [name for name in ("model", "optimizer", "result") if name in variables]  # They give the best paths.
    for name in dict.fromkeys([*first, *sorted(variables)]):
        if not name.startswith("_") and name not in _NOT_THE_PROGRAMS:
            walk.visit(name, variables[name])
    walk.facts["torch", "random state"] = hash(tuple(torch.get_rng_state().view(torch.int64).tolist()))
    walk.facts["random", "random state"] = hash(random.getstate()[1])
    _, words, position, *_ = np.random.get_state()
    walk.facts["np.random", "random state"] = (int(words[0]), position)
    walk.facts["torch", "modes"] = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return walk.facts


class _Walk:
    def __init__(self):
        self.facts = {}
        self._paths = {}  # By id: the first path to an object, and the object, so that its id stays its own.
        self._owners = {}  # By address: the first tensor whose data starts there.

    def visit(self, path, value):
        if isinstance(value, types.ModuleType):
            return
        self.facts[path, "type"] = type(value).__name__
        if isinstance(value, _EXACT):
            self.facts[path, "value"] = value
        elif isinstance(value, float | complex | np.inexact):
            self.facts[path, "value"] = Numbers(np.array(value), float(np.finfo(type(value)).eps))
        elif isinstance(value, tuple):
            self._items(path, value)
        elif id(value) in self._paths:
            self.facts[path, "identity"] = self._paths[id(value)][0]
        else:
            self._paths[id(value)] = path, value
            self.facts[path, "identity"] = path
            self._contents(path, value)

    def _contents(self, path, value):
        if isinstance(value, torch.Tensor):
            self._tensor(path, value)
        elif isinstance(value, np.ndarray):
            self._tensor(path, torch.from_numpy(value.copy()))
        elif isinstance(value, list | collections.deque):
            self._items(path, value)
        elif isinstance(value, set | frozenset):
            self._items(path, sorted(value, key=repr))
        elif isinstance(value, dict):
            self._mapping(path, value)
        elif isinstance(value, torch.nn.Module):
            self._attributes(path, value._parameters | value._buffers | value._modules | vars(value))
            self.facts[path, "hooks"] = len(value._forward_pre_hooks), len(value._forward_hooks)
        elif isinstance(value, torch.optim.Optimizer):
            self._attributes(path, {"param_groups": value.param_groups, "state": value.state})
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
            self._mapping(path, value.state_dict())
        elif isinstance(value, torch.Generator):
            self.facts[path, "random state"] = hash(tuple(value.get_state().view(torch.int64).tolist()))
        elif isinstance(value, types.SimpleNamespace) or _is_the_programs(value):
            self._attributes(path, getattr(value, "__dict__", {}))

    def _items(self, path, items):
        self.facts[path, "length"] = len(items)
        for index, item in enumerate(items):
            self.visit(f"{path}[{index}]", item)

    def _mapping(self, path, mapping):
        keys = [self._paths[id(key)][0] if id(key) in self._paths else repr(key) for key in mapping]
        self.facts[path, "keys"] = keys
        for key, item in zip(keys, mapping.values(), strict=True):
            self.visit(f"{path}[{key}]", item)

    def _attributes(self, path, attributes):
        for name, item in attributes.items():
            if not name.startswith("_"):
                self.visit(f"{path}.{name}", item)

    def _tensor(self, path, tensor):
        facts, plain = self.facts, tensor.detach()
        facts[path, "dtype"], facts[path, "shape"] = tensor.dtype, tuple(tensor.shape)
        facts[path, "history"] = "computed" if not tensor.is_leaf else "leaf" if tensor.requires_grad else "none"
        if tensor.layout is not torch.strided:
            facts[path, "strides"], plain = "sparse", plain.to_dense()
        elif tensor.numel():
            facts[path, "strides"] = [
                stride for stride, size in zip(plain.stride(), plain.shape, strict=True) if size > 1
            ]
            facts[path, "memory"] = self._owners.setdefault(tensor.data_ptr(), path)
        if tensor.is_floating_point() or tensor.is_complex():
            widest = torch.complex128 if tensor.is_complex() else torch.float64
            facts[path, "value"] = Numbers(plain.to(widest, copy=True).numpy(), torch.finfo(tensor.dtype).eps)
        else:
            facts[path, "value"] = plain.tolist()
        if tensor.is_leaf or tensor.retains_grad:
            self.visit(f"{path}.grad", tensor.grad)


def _is_the_programs(value):
    """Its classes, their instances, and its functions."""
    return str(getattr(value, "__module__", "")).startswith(MODULE_PREFIX)
