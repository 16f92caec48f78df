"""A checkpoint holds what `state_dict()` gives, and `load_state_dict()` gets just that."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import opweave

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::opweave.OpweaveWarning")


def mean_square(model, x):
    return model(x).square().mean()


class Run:
    def __init__(self, make_model=lambda: nn.Linear(2, 3), optimizer_class=torch.optim.Adam):
        self.model = make_model()
        self.optimizer = optimizer_class(self.model.parameters(), 0.1)
        self.step = opweave.TrainStep(self.model, self.optimizer, mean_square)

    def train_plainly(self, calls=3):
        for _ in range(calls):
            self.optimizer.zero_grad()
            mean_square(self.model, torch.randn(4, 2)).backward()
            self.optimizer.step()
        return self

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple | deque):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def assert_resumes(run, resumed, folder):
    run.step.save_checkpoint(folder)
    resumed.step.load_checkpoint(folder)
    assert_same(resumed.state(), run.state())


VALUES = {
    "keys that are not text": {1: 0.5, (2, 3): {None: torch.ones(2)}, 0.5: [{4: "four"}]},
    "keys from zero": {0: torch.ones(1), 1: torch.zeros(1)},
    "empty": [{}, [], (), {"inner": {}}, torch.ones(0)],
    "classes of mappings": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, {1: [2]})],
    "NumPy": (np.float64(0.1), np.int32(3), np.bool_(True), np.arange(6.0).reshape(2, 3).T, np.zeros(0)),
    "tensors in objects": deque([(torch.ones(4)[1:], torch.ones(2, dtype=torch.uint16), torch.ones(0))], maxlen=5),
    "sparse": torch.eye(3).to_sparse(),
    "others": ({1}, frozenset("a"), b"\xff", b"", 2**3000, 1j, range(3), Fraction(1, 3), Path("a"), torch.bfloat16),
}


class WithExtraState(nn.Linear):
    extra = "fresh"

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.filterwarnings("error::opweave.OpweaveWarning")
@pytest.mark.parametrize("kind", VALUES)
def test_values_come_back_as_they_were_wherever_they_are(kind, tmp_path):
    run, resumed = (Run(lambda: WithExtraState(2, 3)).train_plainly() for _ in range(2))
    run.model.extra = run.optimizer.param_groups[0]["note"] = run.optimizer.state["shared"] = VALUES[kind]
    assert_resumes(run, resumed, tmp_path)


def test_keys_that_plain_pytorch_has_made_text_are_those_of_the_optimizer_again(tmp_path):
    run, resumed = Run().train_plainly(), Run()
    run.optimizer.param_groups[0]["rates"], resumed.optimizer.param_groups[0]["rates"] = {10: 0.5}, {10: 1.0}
    weights, state = get_state_dict(run.model, run.optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    resumed.step.load_checkpoint(tmp_path)
    assert_same(resumed.state(), run.state())


class Counting(torch.optim.Adam):
    phase = 0

    def step(self):
        self.phase += 1
        self.state["count"] = self.state.get("count", 0) + 2
        super().step()

    def state_dict(self):
        return super().state_dict() | {"phase": self.phase}

    def load_state_dict(self, state):
        self.phase = state["phase"]
        super().load_state_dict(state)


class Lookahead:
    """A wrapper, whose state_dict has a form of its own."""

    def __init__(self, parameters, rate):
        self.inner = torch.optim.Adam(parameters, rate)
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow = state["slow"]


def with_hooks(parameters, rate):
    optimizer = torch.optim.Adam(parameters, rate)
    optimizer.seed = torch.rand(()).item()
    optimizer.register_state_dict_post_hook(lambda own, state: state | {"seed": own.seed})
    optimizer.register_load_state_dict_pre_hook(lambda own, state: setattr(own, "seed", state.pop("seed")))
    return optimizer


@pytest.mark.parametrize("optimizer_class", [Counting, Lookahead, with_hooks, torch.optim.Adafactor])
def test_an_optimizers_own_state_resumes(optimizer_class, tmp_path):
    assert_resumes(Run(optimizer_class=optimizer_class).train_plainly(), Run(optimizer_class=optimizer_class), tmp_path)


def test_state_that_a_removed_parameter_left_does_not_stop_a_save(tmp_path):
    run, resumed = Run().train_plainly(), Run()
    for optimizer in (run.optimizer, resumed.optimizer):
        optimizer.param_groups[0]["params"].pop()
    run.step.save_checkpoint(tmp_path)
    resumed.step.load_checkpoint(tmp_path)
    assert_same(resumed.optimizer.state[resumed.model.weight], run.optimizer.state[run.model.weight])
    assert len(run.optimizer.state) == 2


def with_observer():
    options = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "ch_axis": 1}
    return nn.Sequential(nn.Linear(2, 3), FakeQuantize(MovingAveragePerChannelMinMaxObserver, -128, 127, **options))


def lazy():
    return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 2))


class Transposing(nn.Linear):
    """Its weight is stored under another name, in another shape."""

    def state_dict(self):
        return {"kernel": self.weight.detach().T.clone(), "bias": self.bias.detach()}

    def load_state_dict(self, state):
        return super().load_state_dict({"weight": state["kernel"].T, "bias": state["bias"]})


def with_state_dict_hook(change):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    nn.init.ones_(model[1].weight).requires_grad_(False)
    model.register_state_dict_post_hook(lambda _, state, *__: change(state))
    return model


MODELS = {
    "a frozen weight left out": lambda: with_state_dict_hook(lambda state: state.__delitem__("1.weight")),
    "a weight renamed": lambda: with_state_dict_hook(lambda state: state.update(first=state.pop("0.weight"))),
    "an entry added": lambda: with_state_dict_hook(lambda state: state.update(norm=state["0.weight"].norm())),
    "observer": with_observer,
    "lazy": lazy,
    "own methods": lambda: Transposing(2, 3),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(2, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_module_with_its_own_way_to_load_resumes_and_trains_on(name, tmp_path):
    run, resumed = Run(MODELS[name]).train_plainly(), Run(MODELS[name])
    assert_resumes(run, resumed, tmp_path)
    for _ in range(2):
        run.optimizer.zero_grad()
        (loss := mean_square(run.model, x := torch.randn(4, 2))).backward()
        run.optimizer.step()
        torch.testing.assert_close(resumed.step(x), loss.detach())


def test_a_copy_of_a_weight_that_the_model_cannot_take_back_is_refused(tmp_path):
    run = Run(lambda: with_state_dict_hook(lambda state: state.update(first=state.pop("0.weight").half())))
    run.step.save_checkpoint(tmp_path)
    with pytest.raises(opweave.OpweaveError, match=r"needs 0\.weight, and not first"):
        run.step.load_checkpoint(tmp_path)


def test_a_lazy_model_that_has_not_run_is_saved_too(tmp_path):
    run, resumed = Run(lazy), Run(lazy)
    run.step.save_checkpoint(tmp_path)
    resumed.step.load_checkpoint(tmp_path)
    assert resumed.model[0].has_uninitialized_params()
    assert torch.equal(resumed.model[2].weight, run.model[2].weight)


def test_a_module_learns_which_version_of_it_was_saved(tmp_path):
    versions, run, resumed = [], Run(), Run()
    run.model._version, resumed.model._version = 3, 4
    resumed.model.register_load_state_dict_pre_hook(lambda *given: versions.append(given[3]["version"]))
    assert_resumes(run, resumed, tmp_path)
    assert versions == [3]


def refuse(*_):
    raise ValueError("not today")


@pytest.mark.parametrize("refuser", ["model", "optimizer"])
def test_a_load_that_the_users_code_refuses_is_undone(refuser, tmp_path):
    def make():
        return nn.Sequential(WithExtraState(2, 2), with_observer())

    saved, run = Run(make, Counting).train_plainly(3), Run(make, Counting)
    saved.model[0].extra = "saved"
    saved.step.save_checkpoint(tmp_path)
    before, generator = copy.deepcopy(run.state()), torch.manual_seed(5).get_state()
    getattr(run, refuser).register_load_state_dict_post_hook(refuse)
    with pytest.raises(opweave.OpweaveError, match=r"load_state_dict\(\) raised .*not today.*Nothing has changed"):
        run.step.load_checkpoint(tmp_path)
    assert_same(run.state(), before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_lazy_layer_is_lazy_again_after_a_refused_load(tmp_path):
    Run(lazy).train_plainly().step.save_checkpoint(tmp_path)
    run = Run(lazy)
    run.model.register_load_state_dict_post_hook(refuse)
    with pytest.raises(opweave.OpweaveError, match="not today"):
        run.step.load_checkpoint(tmp_path)
    assert run.model(torch.ones(4, 7)).shape == (4, 2)


def test_what_cannot_be_pickled_is_named_and_the_earlier_checkpoint_stays(tmp_path):
    run, resumed = Run().train_plainly(), Run()
    run.step.save_checkpoint(tmp_path)
    before = copy.deepcopy(run.state())
    run.train_plainly().optimizer.param_groups[0]["schedule"] = lambda call: 0.1
    with pytest.raises(opweave.OpweaveError, match=r"param_groups\.0\.schedule cannot be stored"):
        run.step.save_checkpoint(tmp_path)
    resumed.step.load_checkpoint(tmp_path)
    assert_same(resumed.state(), before)
