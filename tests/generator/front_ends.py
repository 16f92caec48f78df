"""What a program finds as `front`: opweave, or a twin that does in plain PyTorch what opweave's docs promise."""

import contextlib

import torch

import opweave
from generator.eager_bets import enabled_without_waiting

LEAST_SCHEDULED_FRACTION = 0.5
EVERYTHING = "all that enable() has found"


class Opweave:
    TrainStep = staticmethod(opweave.TrainStep)
    compile = staticmethod(opweave.compile)

    @staticmethod
    def backend(target):
        return torch.compile(target, backend="opweave")

    until_the_end = contextlib.ExitStack()  # Whoever runs a program closes it.

    @classmethod
    def enable(cls):
        cls.until_the_end.enter_context(enabled_without_waiting())
        return EVERYTHING


class PlainStep:
    def __init__(self, model, optimizer, loss_fn, *, clip_grad_norm=None, accumulate=1, grad_scaler=None, **_):
        self.model, self.loss_fn = model, loss_fn
        self.optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        self.max_norm, self.accumulate = clip_grad_norm, accumulate
        self.scaler = grad_scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.pending, self.updated, self.grad_norm = 0, False, None

    def __call__(self, *args):
        self.updated = False
        if not self.pending:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        result = self.loss_fn(self.model, *args)
        self.scaler.scale(result[0] / self.accumulate).backward()
        self.pending += 1
        if self.pending == self.accumulate:
            self.update()
        return detached(result)

    def update(self):
        self.pending, self.grad_norm = 0, None
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.max_norm is not None:
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            parameters = [parameter for group in groups for parameter in group["params"]]
            self.grad_norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_norm)
        scale = self.scaler.get_scale()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.updated = self.scaler.get_scale() >= scale


class Plain:
    TrainStep = PlainStep

    @staticmethod
    def compile(function, **_):
        return function

    backend = compile

    @staticmethod
    def enable():
        return EVERYTHING


def detached(value):
    """A container is copied only if something in it needed a gradient."""
    if torch.is_tensor(value):
        return value.detach() if value.requires_grad else value
    if type(value) not in (tuple, list, dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [detached(item) for item in old]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


class ExecutorWatch:
    """Tells from the report, after each call, whether the native executor did most of that call's work.

    A share of scheduled operators is no proof, since it outlasts a call that fails or is eager's turn. A run of the
    executor also leaves a new measured time.
    """

    def __init__(self):
        self.compiled, self.native_calls = None, 0
        self.reasons = []  # Why something ran eagerly, in the latest report.
        self.mismatches = []
        self._times = {None}

    def look_at_audits(self):
        if self.compiled is not None:
            self.mismatches = (facts := _facts_of(self.compiled))["audit"]["mismatches"]
            self.mismatches += [reason for reason in facts["ran_eagerly"] if "fault inside opweave" in reason]

    def look(self, compiled):
        facts = _facts_of(compiled)
        measured = facts["makespan_s"] and (facts["makespan_s"], facts["critical_path_s"])
        if measured not in self._times and facts["scheduled_fraction"] > LEAST_SCHEDULED_FRACTION:
            self.native_calls += 1
        self._times.add(measured)
        self.reasons = facts["ran_eagerly"]


def _facts_of(compiled):
    if compiled is EVERYTHING:
        return opweave.report().to_dict()
    return (compiled.report() if isinstance(compiled, opweave.TrainStep) else opweave.report(compiled)).to_dict()
