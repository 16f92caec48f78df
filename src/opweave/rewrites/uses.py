"""Who makes, reads and writes each buffer: what a rewrite asks before it moves or merges instructions."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from opweave.capture.rejections import may_be_delayed
from opweave.ir.program import Instruction, Program


class Uses:
    """Instructions are named by position."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.maker: dict[int, int] = {}
        self.users: dict[int, list[int]] = defaultdict(list)
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.given = {ref.buffer for ref in program.inputs}
        self.returned = {ref.buffer for ref in program.outputs}
        for number, instruction in enumerate(program.instructions):
            for buffer in {ref.buffer for ref in instruction.operands()}:
                self.users[buffer].append(number)
            for buffer in instruction.writes:
                self.writers[buffer].append(number)
            for ref in filter(None, instruction.results):
                self.maker[ref.buffer] = number

    def users_after(self, buffer: int, number: int) -> list[int]:
        users = self.users[buffer]
        return users[bisect_right(users, number) :]

    def only_feeds(self, buffer: int, number: int) -> bool:
        return self.users[buffer] == [number] and buffer not in self.returned

    def is_final(self, buffer: int, number: int) -> bool:
        """Nothing writes it after that instruction."""
        return max(self.writers[buffer], default=-1) <= number

    def stays(self, buffer: int, since: int, until: int) -> bool:
        """Nothing writes it between those instructions."""
        return not any(since < writer < until for writer in self.writers[buffer])

    def keeps_errors_in_order(self, number: int, until: int) -> bool:
        return may_be_delayed(self.program.instructions, self.given, number, until)

    def can_wait(self, number: int, until: int, company: Collection[int] = ()) -> bool:
        """Whether an instruction may run at a later position instead, where its `company` goes too."""
        instruction = self.program.instructions[number]
        changed = (*instruction.writes, *(ref.buffer for ref in instruction.results if ref))
        rivals = [self.users[buffer] for buffer in changed]
        rivals += [self.writers[ref.buffer] for ref in instruction.operands()]
        return self.keeps_errors_in_order(number, until) and all(
            other in company
            for others in rivals
            for other in others[bisect_right(others, number) : bisect_left(others, until)]
        )


def with_replaced(program: Program, replacements: Mapping[int, Sequence[Instruction]]) -> Program:
    if not replacements:
        return program
    instructions: list[Instruction] = []
    for number, old in enumerate(program.instructions):
        if number in replacements:
            instructions += [replace(new, origin=old.origin) for new in replacements[number]]
        else:
            instructions.append(old)
    return replace(program, instructions=instructions)
