"""Draws a program's rules. The same seed gives the same program for as long as the rules stay the same."""

import importlib
import pkgutil
import random

from generator import rules
from generator.draft import RULES, Draft
from generator.program import Program

for _module in pkgutil.iter_modules(rules.__path__):
    importlib.import_module(f"{rules.__name__}.{_module.name}")

# A program has one rule of each of these topics, with this probability.
BACKGROUND = {"precision": 0.25, "layers": 0.35, "optimizers": 0.6, "losses": 0.3, "batches": 0.35, "options": 0.35}
# And a few rules of the other topics, which have a weight of 1 unless they are here.
TOPIC_WEIGHTS = {"numbers": 2.5, "loops": 2, "operands": 1.5, "control": 2, "containers": 1.5, "gradients": 1.5}
# Most have one, since each rule's graph breaks and new traces multiply those of the others.
FOREGROUND_COUNTS = (1, 1, 1, 1, 1, 1, 1, 2, 2, 3)
RERUNS, SHARE_THAT_RUNS_TWICE = "reruns", 0.25
CALLS, CALLS_TO_SETTLE, SHARE_THAT_SETTLES = 10, 48, 0.03


def generate(seed):
    draw = random.Random(seed)
    topics = [topic for topic, probability in BACKGROUND.items() if draw.random() < probability]
    others = sorted({rule.topic for rule in RULES} - {*BACKGROUND, RERUNS})
    count = draw.choice(FOREGROUND_COUNTS)
    topics += draw.choices(others, [TOPIC_WEIGHTS.get(topic, 1) for topic in others], k=count)
    if random.Random(f"runs of {seed}").random() < SHARE_THAT_RUNS_TWICE:
        topics.append(RERUNS)
    chosen = []
    for topic in topics:
        candidates = [rule for rule in RULES if rule.topic == topic]
        chosen += draw.choices(candidates, [rule.weight for rule in candidates])
    return program_of(chosen, seed)


def program_of(chosen, seed):
    """A program with these rules."""
    draw, pieces = random.Random(f"pieces of {seed}"), []
    for number, rule in enumerate(chosen):
        draft = Draft(random.Random(draw.random()), number)
        rule.write(draft)
        pieces.append(draft.piece(rule.name))
    calls = CALLS_TO_SETTLE if draw.random() < SHARE_THAT_SETTLES else CALLS
    return Program(seed, tuple(pieces), calls, in_function=draw.random() < 0.5)
