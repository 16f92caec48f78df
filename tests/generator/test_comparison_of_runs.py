"""Faults are planted in a plain twin of opweave, so that the comparison is tested apart from opweave."""

import math
import random

import pytest

from generator.front_ends import Plain
from generator.program import Piece, Place, Program
from generator.rounding import OtherRounding
from generator.running import judge
from generator.writing import generate

BUSY = Piece(
    "busy",
    {
        Place.LAYERS: "self.norm = nn.BatchNorm1d(4)",
        Place.FORWARD: "hidden = self.norm(hidden)",
        Place.OPTIMIZER: "optimizer = torch.optim.Adam(model.parameters())",
        Place.SETUP: "log, table = [], collections.OrderedDict(a=1, b=2)\nalias = log",
        Place.AFTER_UPDATE: "log.append(1)\nseen.update(count=2, share=0.5, grad=model.mix.grad, row=y[0])",
    },
)
LAST_BIT = Piece("last bit", {Place.LOSS: "seen['odd'] = int(loss.item() * 2**55) % 1001"})
# Each runs after call 5, among the program's variables.
PLANTED = {
    "model.mix.data[0, 0] *= 1 + 1e-9": "value of model.mix:",
    "model.mix.data[0, 0] = math.nan": "value of model.mix:",
    "model.mix.grad[0, 0] += 1e-9": "value of model.mix.grad:",
    "model.head.bias.grad = None": "type of model.head.bias.grad:",
    "model.head.bias.requires_grad_(False)": "history of model.head.bias:",
    "model.norm.running_mean += 1e-9": "value of model.norm.running_mean:",
    "model.norm.num_batches_tracked += 1": "value of model.norm.num_batches_tracked:",
    "model.norm.eval()": "value of model.norm.training:",
    "optimizer.state[model.mix]['exp_avg'] *= 1.001": "value of optimizer.state[model.mix]['exp_avg']:",
    "optimizer.param_groups[0]['lr'] *= 2": "value of optimizer.param_groups[0]['lr']:",
    "torch.rand(1)": "random state of torch:",
    "random.random()": "random state of random:",
    "torch.set_grad_enabled(False)": "modes of torch:",
    "seen['count'] = 2.0": "type of result[1]['count']:",
    "seen['share'] = torch.tensor(0.5)": "type of result[1]['share']:",
    "seen['row'] = seen['row'].float()": "dtype of result[1]['row']:",
    "seen['row'] = seen['row'].clone()": "memory of y:",
    "seen['grad'] = seen['grad'].detach()": "identity of result[1]['grad']:",
    "log.pop()": "length of alias:",
    "alias = list(log)": "identity of log:",
    "table.move_to_end('a')": "keys of table:",
    "print('hello')": "text of stdout:",
    "raise KeyError": "error of result: expected None, got 'KeyError'",
}


def front_with(fault):
    class Faulty(Plain):
        @staticmethod
        def compile(step):
            def faulty_step(*args):
                variables, result = step.__globals__, step(*args)
                if variables["call"] == 5:
                    exec(fault, {"seen": result[1], "math": math, "random": random}, variables)
                return result

            return faulty_step

    return Faulty


class RoundsOtherwise(Plain):
    @staticmethod
    def compile(step, **_):
        rounding = OtherRounding(seed=1000)

        def rounded_step(*args):
            with rounding:
                return step(*args)

        return rounded_step


def verdict_on(front, *pieces, **options):
    return judge(Program(0, pieces, calls=6).source("compile"), "compile", front, **options)


@pytest.mark.parametrize(("fault", "finding"), PLANTED.items())
def test_a_planted_difference_is_found(fault, finding):
    verdict = verdict_on(front_with(fault), BUSY, noisy_runs=1)
    assert verdict.failure.startswith(f"call 5: {finding}")


def test_an_error_must_have_its_type_but_not_its_wording():
    failing = Piece("failing", {Place.LOSS: "if call == 5:\n    raise ValueError('one')"})

    def verdict_with(error):
        class Reworded(Plain):
            @staticmethod
            def compile(step):
                def reworded(*args):
                    try:
                        return step(*args)
                    except ValueError:
                        raise error from None

                return reworded

        return verdict_on(Reworded, failing, noisy_runs=1)

    assert verdict_with(ValueError("another")).failure is None
    assert verdict_with(KeyError("one")).kind == "error"


def test_an_error_must_come_before_the_update_if_it_does_in_eager():
    source = Program(0, (Piece("late", {Place.GRADIENTS: "front.check(0)", Place.AFTER_UPDATE: "front.check(1)"}),))

    class Late(Plain):
        @staticmethod
        def check(place):
            return 1 / (1 - place)

    source = source.source("compile").replace("front.check", "getattr(front, 'check', lambda place: 1 / place)")
    assert judge(source, "compile", Late, noisy_runs=1).failure.startswith("call 0: value of model.mix:")


def test_other_rounding_raises_no_alarm():
    verdicts = [judge(generate(seed).source("compile"), "compile", RoundsOtherwise) for seed in range(6)]
    assert [verdict.failure for verdict in verdicts] == [None] * 6


def test_a_result_that_hangs_on_the_last_bit_ends_the_comparison():
    assert verdict_on(RoundsOtherwise, LAST_BIT, noisy_runs=0).kind == "value"
    verdict = verdict_on(RoundsOtherwise, LAST_BIT)
    assert verdict.failure is None and verdict.is_cut_short


def test_rounding_in_one_value_excuses_no_other():
    assert verdict_on(front_with("seen['odd'] += 1"), BUSY, LAST_BIT).is_cut_short
    verdict = verdict_on(front_with("seen['odd'] += 1; log.pop()"), BUSY, LAST_BIT)
    assert verdict.failure.startswith("call 5: length of alias:")
