"""Proves a stream program free of races. It knows only what each operator touches, and none of the graph's edges.

What happens before a command is what its stream has launched, and all that happened before the events it waited for.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from opweave.core.errors import InvalidPlanError
from opweave.core.streams import MAIN, Access, Command


def check_streams(commands: Sequence[Command], accesses: Sequence[Access], kept: Collection[int]) -> None:
    """`accesses` are in program order. `kept` are the inputs and outputs, which belong to the caller's main stream."""
    begun = 1 << len(accesses)  # Sets of operators are bits; this one stands for what the caller did before.
    known: defaultdict[int, int] = defaultdict(int, {MAIN: begun})
    events: dict[int, int] = {}
    before: dict[int, int] = {}
    stream_of: dict[int, int] = {}
    freed: list[tuple[int, int, int]] = []
    for kind, stream, target in commands:
        if kind == "record":
            events[target] = known[stream]
        elif kind == "wait":
            if target not in events:
                raise InvalidPlanError(f"Stream {stream} waits for event {target} before it is recorded.")
            known[stream] |= events[target]
        elif kind == "free":
            freed.append((target, stream, known[stream]))
        elif target in before or not 0 <= target < len(accesses):
            raise InvalidPlanError(f"Operator {target} is launched twice, or does not exist.")
        else:
            before[target], stream_of[target] = known[stream], stream
            known[stream] |= 1 << target
    if known[MAIN] != 2 * begun - 1:
        raise InvalidPlanError("The step ends before every operator has: one is not launched, or not waited for.")

    touched: defaultdict[int, int] = defaultdict(int)
    written: defaultdict[int, int] = defaultdict(int)
    owner: dict[int, int] = {}
    for op, (reads, writes) in enumerate(accesses):
        if not before[op] & begun:
            raise InvalidPlanError(f"Operator {op} may start before the step does.")
        for buffer in reads | writes:
            if missing := (touched if buffer in writes else written)[buffer] & ~before[op]:
                how = "overwrite" if buffer in writes else "read"
                raise InvalidPlanError(
                    f"Operator {op} may {how} buffer {buffer} while {missing.bit_length() - 1} uses it."
                )
            touched[buffer] |= 1 << op
            written[buffer] |= (buffer in writes) << op
            owner.setdefault(buffer, stream_of[op])
    for buffer, stream, finished in freed:
        if buffer in kept or owner.pop(buffer, None) != stream:
            raise InvalidPlanError(f"Buffer {buffer} is freed twice, or by a stream that does not own it.")
        if missing := touched[buffer] & ~finished:
            raise InvalidPlanError(f"Buffer {buffer} is freed while operator {missing.bit_length() - 1} may use it.")
