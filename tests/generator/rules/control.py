"""Branches, loops, asserts and exceptions."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place
from generator.rules.batches import spoil_a_batch

# Each is true of a sound batch. {v} is a number that a bad batch spoils.
SOUND_NUMBERS = (
    *("{v} < 100", "{v} == {v}", "not {v} != {v}", "not {v} > 100", "math.isfinite({v})", "not math.isnan({v})"),
    *("abs({v}) != math.inf", "-100 <= {v} <= 100", "{v} - {v} == 0", "np.isfinite({v})"),
)
SOUND_TENSORS = ("loss < 100", "loss.isfinite()", "not torch.isnan(loss)", "torch.isfinite(x).all()", "y.max() < 100")
FAILING_OPERATORS = (
    "torch.linalg.cholesky(torch.eye(2) * (100 - loss.detach()))",
    "torch.arange(5)[y.abs().max().nan_to_num(9, 9).long()]",
    "F.one_hot((loss.detach() < 100).long() - 1, 2)",
    "torch.multinomial(y[0].abs() + 1, 1)",
    "torch.ones(1, dtype=torch.long) // (loss < 100).long()",
)


def _effect(draft, place):
    """A statement that shows whether, and how often, it has run."""
    choices = [draft.keep("y + 1"), draft.keep("True"), f"trail$.append({draft.random.randrange(100)})"]
    if place is Place.LOSS:
        choices += [f"loss = loss * {draft.pick(0.5, 2)}", "loss = loss + out.mean()", draft.keep("torch.rand(2)")]
    return draft.pick(*choices)


def _place_with_trail(draft):
    draft.add(Place.SETUP, "trail$ = []")
    return draft.place_in_step()


def _way_out(draft, place):
    leave = "return loss * 0, seen" if place is Place.LOSS else 'return "skipped"'
    return draft.pick(leave, leave, 'raise ValueError("bad batch")', "raise FloatingPointError")


@rule(3)
def branch(draft):
    numbers, place = Expressions(draft), _place_with_trail(draft)
    condition = draft.pick(numbers.truth, numbers.truth, numbers.number)(draft.pick(0, 1, 1, 2))
    draft.add(place, block(f"if {condition}:", _effect(draft, place)))
    if draft.chance(0.5):
        draft.add(place, block("else:", _effect(draft, place)))


@rule(4)
def check_of_the_batch(draft):
    place = draft.pick(Place.LOSS, Place.GRADIENTS)
    spoil_a_batch(draft)
    if draft.chance(0.7):
        draft.add(place, f"watched$ = {draft.pick('loss.item()', 'loss.item()', 'float(loss.detach())')}")
        is_sound = draft.pick(*SOUND_NUMBERS).format(v="watched$")
    else:
        is_sound = draft.pick(*SOUND_TENSORS)
    if draft.chance(0.5):
        draft.add(place, f"assert {is_sound}" + draft.pick("", ', "diverged"'))
    else:
        draft.add(place, block(f"if not ({is_sound}):", _way_out(draft, place)))


@rule()
def check_of_a_number(draft):
    numbers, place = Expressions(draft), _place_with_trail(draft)
    condition = f"{numbers.number(draft.pick(0, 1))} {draft.pick('< 50', '!= 0', '> -2')}"
    check = draft.pick(f"assert {condition}", block(f"if not {condition}:", _way_out(draft, place)))
    draft.add(place, _effect(draft, place), check, _effect(draft, place))


@rule(3)
def handled_arithmetic(draft):
    numbers, place = Expressions(draft, from_tensors=0.4), _place_with_trail(draft)
    if draft.chance(0.4):
        spoil_a_batch(draft)
    risky = draft.pick("{}", "math.exp({})", "1 / {}", "math.log({})", "int({})", "10.0 ** {}", "[1, 2, 3][int({})]")
    caught = draft.pick("Exception", "ArithmeticError", "(ValueError, OverflowError)", "ZeroDivisionError")
    draft.add(
        place,
        block("try:", draft.keep(risky.format(numbers.real(draft.pick(0, 1)))), _effect(draft, place)),
        block(f"except {caught}:", _effect(draft, place)),
    )
    if draft.chance(0.3):
        draft.add(place, block(draft.pick("else:", "finally:"), _effect(draft, place)))


@rule()
def failing_operator(draft):
    place = _place_with_trail(draft)
    spoil_a_batch(draft)
    work = _effect(draft, place), draft.keep(draft.pick(*FAILING_OPERATORS)), _effect(draft, place)
    if draft.chance(0.5):
        draft.add(place, *work)
    else:
        draft.add(place, block("try:", *work), block("except (RuntimeError, IndexError):", _effect(draft, place)))


@rule()
def loop(draft):
    numbers, place = Expressions(draft, from_tensors=0.1), _place_with_trail(draft)
    body = [_effect(draft, place)]
    if draft.chance(0.3):
        body.append(block(f"if turn$ > {numbers.real(0)}:", draft.pick("break", "continue")))
    draft.add(place, block(f"for turn$ in range({numbers.integer(draft.pick(0, 1))} % 3):", *body))


@rule(0.5)
def calls_that_do_not_train(draft):
    draft.add(Place.ARGUMENTS, "trains$")
    draft.add(Place.BEFORE_CALL, f"trains$ = not ({draft.sometimes()})")
    draft.add(Place.BACKWARD, block("if trains$:", "loss.backward()"))
    draft.add(Place.UPDATE, draft.pick("optimizer.step()", block("if trains$:", "optimizer.step()")))
