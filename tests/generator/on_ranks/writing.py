"""Draws a program for two ranks: one of the generator's own, with pieces about ranks added."""

import random
from dataclasses import replace

from generator import writing
from generator.draft import RULES as GENERAL_RULES
from generator.on_ranks.rules import RULES
from generator.program import Piece, Place

# An error in a call ends the whole job, and DistributedDataParallel waits for ever if only one rank raises.
_TOPICS = (
    "layers",
    "optimizers",
    "losses",
    "options",
    "precision",
    "hooks",
    "surgery",
    "settings",
    "batches",
    "writes",
)
_LEFT_OUT = ("unfit_batch", "strict", "two_threads")
_UNDEFINED_WHEN_SHARDED = ("reads_the_optimizer", "gradient_scaler")
# After a forward pass between calls, other ranks get rank 0's BatchNorm statistics a step late, as the docs say.
_LATE_WHEN_DEFERRED = ("changed_mode_in_the_step",)
_SCHEDULES = ("auto", "in-order", "reverse-first-k")
_CALLS_BETWEEN_LOOKS = 5
_START = """\
import torch.distributed as dist
import torch.distributed._functional_collectives
import torch.distributed.nn.functional

rank = dist.get_rank()
"""
# Looking at the model after every call would leave nothing deferred or shared out for the next one to find.
_LOOKS_RARELY = Piece(
    "looks_rarely",
    {
        Place.SETUP: "results = []",
        Place.AFTER_CALL: f"results.append(result)\nif (call + 1) % {_CALLS_BETWEEN_LOOKS} and not "
        "isinstance(result, Exception):\n    continue\ncompiled.synchronize()",
    },
)


def generate(seed):
    draw = random.Random(f"ranks of {seed}")
    is_sharded, is_deferred = draw.random() < 0.4, draw.random() < 0.4
    left_out = _LEFT_OUT + (_UNDEFINED_WHEN_SHARDED if is_sharded else ())
    left_out += _LATE_WHEN_DEFERRED if is_deferred else ()
    usable = [rule for rule in GENERAL_RULES if rule.topic in _TOPICS and rule.name not in left_out]
    chosen = []
    for topic in ("optimizers", *draw.sample(_TOPICS, 2)):
        candidates = [rule for rule in usable if rule.topic == topic]
        chosen += draw.choices(candidates, [rule.weight for rule in candidates])
    chosen += draw.choices(RULES, [rule.weight for rule in RULES], k=draw.choice((1, 2)))
    program = writing.program_of(chosen, seed)
    options = f"{draw.choice(_SCHEDULES)!r}, defer_updates={is_deferred}, shard_optimizer={is_sharded}"
    strategy = Piece(f"DataParallel({options})", {Place.STEP_OPTIONS: f"parallel=front.DataParallel({options})"})
    calls = -(-program.calls // _CALLS_BETWEEN_LOOKS) * _CALLS_BETWEEN_LOOKS
    return replace(program, pieces=(strategy, *program.pieces), calls=calls)


def source_of(program):
    arguments = ", ".join(["x", "y", *program.code_at(Place.ARGUMENTS).splitlines()])
    source = replace(program, pieces=(*program.pieces, _LOOKS_RARELY)).source("TrainStep")
    return _START + source.replace("<BATCH_OF_CALL>", arguments)
