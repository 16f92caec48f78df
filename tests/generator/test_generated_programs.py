import pytest

from generator.campaign import Tally, outcome_of
from generator.draft import RULES
from generator.front_ends import Plain
from generator.program import FRONT_ENDS, Piece, Place, Program
from generator.running import judge, run
from generator.writing import generate, program_of


def test_programs_agree_with_eager_and_most_are_scheduled():
    tally, problems = Tally(), []
    for seed in range(8):
        outcomes = [outcome_of(generate(seed), front_end, judge) for front_end in FRONT_ENDS]
        tally.add(outcomes)
        problems += [str(outcome) for outcome in outcomes if outcome.problem]
    assert problems == []
    assert tally.is_mostly_scheduled, str(tally)


def test_every_rule_writes_code_that_eager_can_run():
    for seed, rule in enumerate(RULES):
        result = run(program_of([rule], seed).source(FRONT_ENDS[seed % len(FRONT_ENDS)]), Plain)
        assert result.flaw is None, rule.name


def test_a_seed_gives_one_program_and_every_rule_is_drawn():
    programs = [generate(seed) for seed in range(2000)]
    assert programs[:50] == [generate(seed) for seed in range(50)]
    assert {piece.rule for program in programs for piece in program.pieces} == {rule.name for rule in RULES}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_calls_that_fall_back_do_not_count_as_scheduled(front_end):
    """Anomaly detection makes a call run eagerly. It begins after the executor's first or second run."""
    first = {"TrainStep": 2, "backend": 3, "compile": 5, "enable": 5}[front_end]
    on, off = f"torch.set_anomaly_enabled(call >= {first})", "torch.set_anomaly_enabled(False)"
    program = Program(0, (Piece("watched", {Place.BEFORE_CALL: on, Place.AFTER_CALL: off}),))
    verdict = judge(program.source(front_end), front_end)
    assert verdict.failure is None
    assert verdict.native_calls > 0 and not verdict.is_scheduled
