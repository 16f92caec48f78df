from generator.on_ranks.front_ends import Replicated
from generator.on_ranks.judging import outcomes_of
from generator.on_ranks.rules import RULES
from generator.on_ranks.writing import generate, source_of
from job import succeed


def test_programs_agree_with_ddp_and_most_are_scheduled():
    outcomes, _ = succeed(2, outcomes_of, range(6))
    assert [str(outcome) for outcome in outcomes if outcome.failure] == []
    assert sum(outcome.is_scheduled for outcome in outcomes) > len(outcomes) / 2


class DriftingOnRank1(Replicated):
    @classmethod
    def TrainStep(cls, model, *args, **options):
        step = super().TrainStep(model, *args, **options)
        model.mix.data.add_(1e-3 * step.replica)
        return step


def test_a_difference_on_one_rank_is_found_and_shrunk():
    (outcome,), _ = succeed(2, outcomes_of, [0], DriftingOnRank1)
    assert "value of model.mix" in outcome.failure
    assert len(outcome.program.pieces) == 1


def test_every_rule_is_drawn_and_writes_python():
    programs = [generate(seed) for seed in range(200)]
    assert {piece.rule for program in programs for piece in program.pieces} >= {rule.name for rule in RULES}
    for program in programs:
        compile(source_of(program), "generated", "exec")
