"""Python's own arithmetic inside the step."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place
from generator.rules.batches import spoil_a_batch


@rule(5)
def computed_numbers(draft):
    numbers, place = Expressions(draft), draft.place_in_step()
    for _ in range(draft.random.randint(1, 4)):
        draft.add(place, draft.keep(numbers.anything()))


@rule(2)
def logged_loss(draft):
    numbers = Expressions(draft, from_tensors=1)
    draft.add(Place.SETUP, "log$ = []")
    value = draft.pick("loss.item()", "loss.item()", numbers.real(), numbers.number())
    logging = draft.pick(f"log$.append({value})", f"log$.extend([{value}])", f"global log$; log$ += [{value}]")
    draft.add(draft.place_in_step(), draft.pick(logging, logging, draft.keep(value)))
    if draft.chance(0.5):
        spoil_a_batch(draft)


@rule(2)
def weighted_loss(draft):
    weight = Expressions(draft, from_tensors=0.05).mild()
    loss = draft.pick("loss * {}", "{} * loss", "loss + {} * out.square().mean()", "loss / (1 + {})")
    draft.add(Place.LOSS, "loss = " + loss.format(weight))


@rule()
def counter(draft):
    numbers = Expressions(draft, from_tensors=0.3)
    name, first = "total$", draft.pick("0", "0.0", "1")
    home = draft.pick("variable", "attribute", "item")
    if home == "variable":
        draft.add(Place.SETUP, f"total$ = {first}")
    elif home == "attribute":
        draft.add(Place.SETUP, f"{(name := 'model.head.total$')} = {first}")
    else:
        draft.add(Place.SETUP, f"total$ = [{first}]")
        name = "total$[0]"
    change = draft.pick(
        f"{name} += 1",
        f"{name} += {numbers.number(0)}",
        f"{name} = 0.9 * {name} + 0.1 * {numbers.real(0)}",
        f"{name} = max({name}, {numbers.number()})",
    )
    place = draft.place_in_step()
    draft.add(place, *["global total$"] * (home == "variable"), change)
    if draft.chance(0.5):
        draft.add(place, draft.keep(draft.pick(f"y * {name}", f"{name} % 2", f"1 / ({name} - 6)")))


@rule(0.5)
def formatted_number(draft):
    numbers = Expressions(draft, from_tensors=0)
    text = draft.pick("str({})", "'%.2f' % {}", "'{{:.3g}}'.format({})", "f'{{{}:.1f}}'").format("shown$")
    draft.add(draft.place_in_step(), f"shown$ = {numbers.number()}", draft.pick(draft.keep(text), f"print({text})"))


@rule(0.5)
def python_random(draft):
    drawn = draft.pick("random.random()", "random.randint(1, 3)", "np.random.rand()", "random.choice([0.5, 2])")
    draft.add(Place.LOSS, draft.pick(f"loss = loss * {drawn}", block("if random.random() < 0.5:", "loss = loss * 2")))
