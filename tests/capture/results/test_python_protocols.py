"""Copies, searches, sets, properties and generators inside a compiled function give Python's own results."""

import argparse
import collections
import contextlib
import copy
import os

import pytest
import torch
from torch import nn

import opweave

pytestmark = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")


class Row(list):
    pass


class Forgetful:
    def __init__(self):
        self.size, self.cache = 1, [5]

    def __getstate__(self):
        return {"size": self.size, "cache": None}


class World:
    def __init__(self):
        torch.manual_seed(0)
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.counts, self.row, self.forgetful = collections.Counter(a=1, b=2), Row([1, 2]), Forgetful()
        self.recent, self.pending, self.log = collections.deque([1, 2, 3], 4), {3, 1, 2, 16, 8, 40, 5}, []


def cleaning_up(log):
    try:
        yield 1
        yield 2
    finally:
        log.append("closed")


@contextlib.contextmanager
def doubled(x):
    try:
        yield x * 2
    finally:
        pass


def inside_a_context_manager(_, x, __):
    with doubled(x) as twice:
        return twice.sum()


WHOLE = {
    "a size in a shape": lambda _, x, __: 4 in x.shape,
    "a constant among changing numbers": lambda _, __, call: 5 in (call, call + 1),
    "a number in a range": lambda *_: 3.0 in range(5),
    "the order of a set": lambda *_: [*{5, 4} | {1}],
    "hasattr of a property": lambda world, *_: hasattr(world.layer, "weight"),
    "getattr of a property": lambda world, *_: getattr(world.layer, "weight", None).detach(),
    "a key with an effect": lambda world, *_: max([1, 2, 2.0], key=lambda item: world.log.append(item) or item),
    "a context manager": inside_a_context_manager,
}
IN_PIECES = {
    "a copy of a state_dict": lambda world, *_: copy.deepcopy(world.layer.state_dict()),
    "a copy of a Counter": lambda world, *_: copy.copy(world.counts),
    "a copy of a list's subclass": lambda world, *_: copy.copy(world.row),
    "a copy by __getstate__": lambda world, *_: vars(copy.copy(world.forgetful)),
    "a copy of a bounded deque": lambda world, *_: (world.recent.copy(), world.recent * 2),
    "a Counter and a dictionary": lambda world, *_: world.counts | {"a": 0},
    "a set's pop": lambda world, *_: world.pending.pop(),
    "a constant among tensors": lambda _, x, __: 1 in [x[0, 0]],
    "a dropped generator": lambda world, *_: next(cleaning_up(world.log)),
}


def history_of(script, wrap):
    world = World()
    step = wrap(lambda x, call: (script(world, x, call), x.sum()))
    results = [step(torch.ones(call + 2, 8), call) for call in range(7)]
    return step, repr((results, world.log, world.layer.state_dict()))


@pytest.mark.parametrize("name", [*WHOLE, *IN_PIECES])
def test_it_gives_what_python_does(name):
    script = (WHOLE | IN_PIECES)[name]
    step, history = history_of(script, opweave.compile)
    assert history == history_of(script, lambda function: function)[1]
    if name in WHOLE:
        assert not step.report().to_dict()["ran_eagerly"]


@pytest.mark.parametrize("read", [tuple, lambda table: [*table], lambda table: {**table}, dict.copy, "".join])
def test_a_new_order_of_a_dictionary_is_noticed(read):
    table = {"a": 1, "b": 2}
    step = opweave.compile(lambda x: (read(table), x * 2))
    for call in range(6):
        if call == 4:
            table["a"] = table.pop("a")
        assert repr(step(torch.ones(2))[0]) == repr(read(table))


class Helper:
    def factor(self):
        return 1


def counted():
    pass


def weight_or_default(world):
    try:
        return world.weights["late"]
    except KeyError:
        return 1


class Settings:
    factor = 1


READS_AND_CHANGES = {
    "a class's attribute": (lambda _: Settings.factor, lambda _, patch: patch.setattr(Settings, "factor", 3)),
    "a missing key": (weight_or_default, lambda world, _: world.weights.update(late=3)),
    "the environment": (
        lambda _: int(os.getenv("LATE_FACTOR", "1")),
        lambda _, patch: patch.setenv("LATE_FACTOR", "3"),
    ),
    "a Namespace": (lambda world: 3 if "late" in world else 1, lambda world, _: setattr(world, "late", True)),
    "vars()": (lambda world: len(vars(world).copy()) - 1, lambda world, _: vars(world).update(a=0, b=0)),
    "a maxlen": (
        lambda world: world.recent.maxlen,
        lambda world, _: setattr(world, "recent", collections.deque(maxlen=3)),
    ),
    "a function's attribute": (
        lambda _: getattr(counted, "calls", 1),
        lambda _, patch: patch.setattr(counted, "calls", 3, raising=False),
    ),
    "a method of an object that the step makes": (
        lambda _: Helper().factor(),
        lambda _, patch: patch.setattr(Helper, "factor", lambda _: 3),
    ),
}


@pytest.mark.parametrize("name", READS_AND_CHANGES)
def test_a_change_between_calls_is_noticed(name, monkeypatch):
    read, change = READS_AND_CHANGES[name]
    world = argparse.Namespace(weights={}, recent=collections.deque(maxlen=1))
    step = opweave.compile(lambda x: x * read(world))
    assert [step(torch.ones(())).item() for _ in range(4)] == [1] * 4
    change(world, monkeypatch)
    assert step(torch.ones(())).item() == 3
