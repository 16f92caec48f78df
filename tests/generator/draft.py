"""What a rule writes with.

A rule is a function that takes a `Draft` and adds code at some of the places that `program.py` shows. Its code may use
the skeleton's names and its own. A `$` in a name becomes the piece's number, so `log$` is no other piece's `log$`.
`global` becomes `nonlocal` where the program is inside a function. Whatever a variable of the program holds after a
call is compared, and so is what the step puts into `seen`. Code outside the step must not raise.
"""

import string
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from generator.program import Piece, Place

FIRST_SCHEDULED_CALL = 5  # Earlier calls are watched, traced and recorded, so surprises begin here.


@dataclass(frozen=True)
class Rule:
    name: str
    topic: str
    write: Callable[["Draft"], None]
    weight: float  # How often it is drawn, against the others of its topic.


RULES: list[Rule] = []


def rule(weight=1.0):
    """The rule's topic is the name of its file."""

    def register(write):
        RULES.append(Rule(write.__name__, write.__module__.rpartition(".")[2], write, weight))
        return write

    return register


def block(header, *statements):
    return header + "\n" + textwrap.indent("\n".join(statements), "    ")


class Draft:
    def __init__(self, random, number):
        self.random, self._number = random, number
        self._code = {}
        self._names = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, place, *statements):
        self._code.setdefault(place, []).extend(textwrap.dedent(code).strip("\n").rstrip() for code in statements)

    def name(self, stem):
        """A new one each time."""
        self._names += 1
        rounds, letter = divmod(self._names - 1, 26)
        return f"{stem}${string.ascii_lowercase[letter] * (rounds + 1)}"

    def keep(self, expression):
        """A statement that makes the step return this value."""
        return f'seen["{self.name("kept")}"] = {expression}'

    def place_in_step(self):
        """One at which `x`, `y`, `loss` and `seen` exist. Only the first is captured by every front end."""
        return self.pick(Place.LOSS, Place.LOSS, Place.LOSS, Place.GRADIENTS, Place.AFTER_UPDATE)

    def late_call(self):
        return self.random.randint(FIRST_SCHEDULED_CALL, FIRST_SCHEDULED_CALL + 3)

    def sometimes(self):
        """A condition for the loop, which is false in the first calls."""
        call = self.late_call()
        return self.pick(f"call == {call}", f"call in ({call}, {call + 2})", f"call % {call + 1} == {call}")

    def between_calls(self, *statements, place=Place.BEFORE_CALL):
        self.add(place, block(f"if {self.sometimes()}:", *statements))

    def parameter(self):
        return self.pick("model.mix", "model.head.weight", "model.head.bias")

    def piece(self, rule_name):
        code = {place: "\n".join(lines).replace("$", str(self._number)) for place, lines in self._code.items()}
        return Piece(rule_name, code)
