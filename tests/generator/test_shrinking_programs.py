from generator.campaign import outcome_of, shrunk
from generator.front_ends import Plain
from generator.program import Piece, Place, Program
from generator.running import judge
from generator.writing import generate

ROUND = "getattr(front, 'round', round)"
CULPRIT = Piece(
    "culprit",
    {
        Place.ARGUMENTS: "count\nunused",
        Place.BEFORE_CALL: "count = call + 10\nunused = call / 2",
        Place.LOSS: f"seen['a'] = unused + 1\nif count > 0:\n    seen['b'] = abs({ROUND}(count * 3, -1) + 2) * 5",
    },
)


class RoundsUp(Plain):
    """A planted fault."""

    @staticmethod
    def round(number, digits):
        return round(number + 1, digits)


def judge_the_faulty_front(source, front_end, **_):
    return judge(source, front_end, RoundsUp, noisy_runs=0)


def test_only_the_cause_of_a_failure_is_left():
    others = [piece for piece in generate(1).pieces if piece.rule != "strict"]
    program = Program(1, (*others, CULPRIT), in_function=True)
    failure = outcome_of(program, "compile", judge_the_faulty_front)
    assert others and failure.verdict.kind == "value"

    small = shrunk(failure, judge_the_faulty_front)

    (piece,) = small.program.pieces
    assert piece.code[Place.LOSS] == f"seen['b'] = {ROUND}(count, -1)"
    assert "unused" not in small.program.source("compile")
    assert not small.program.in_function and small.verdict.kind == "value"
