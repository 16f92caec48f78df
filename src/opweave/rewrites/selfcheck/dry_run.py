"""Runs eager's program on the step's real inputs, to get the operands for each claim. It changes nothing.

It runs only as far as a claim asks, and keeps to the memory that the step itself needs. Where a test would pass that,
everything but the claim's operands is dropped, and the run starts again for the claims that are left.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

import torch

from opweave.ir.pieces import GIVEN, Value
from opweave.ir.program import Instruction, Ref, flat_view
from opweave.rewrites.recomputation import ordinary_peak_bytes
from opweave.rewrites.selfcheck.claims import Claim
from opweave.rewrites.selfcheck.dataflow import Dataflow, Memory, Operation, perform

_WITHOUT_EFFECTS = ("get_random_state", "set_random_state", "update")  # Of ours, on copies and with private draws.
_NEGLIGIBLE_BYTES = 16 << 20  # Beside torch itself.
_NEW_WEIGHT_SIZE = 0.01


class DryRunError(Exception):
    """Eager's own program raised."""


class DryRun:
    def __init__(self, eager: Dataflow, inputs: Sequence[torch.Tensor]) -> None:
        """Use it with private draws. Weights of zeros, and inputs not given, such as a region's seeds, are drawn."""
        program = eager.program
        self._eager = eager
        self._given = {
            Value(ref.buffer): flat_view(tensor, ref) for ref, tensor in zip(program.inputs, inputs, strict=False)
        }
        self._drawn_inputs = {Value(ref.buffer): ref for ref in program.inputs[len(inputs) :]}
        self._blank_weights = {
            Value(ref.buffer): ref
            for ref, tensor in zip(program.inputs, inputs, strict=False)
            if _is_blank_weight(tensor, self._given[Value(ref.buffer)])
        }
        given_bytes = sum(ref.extent_bytes for ref in program.inputs[: len(inputs)])
        self._budget_bytes = ordinary_peak_bytes(program) - given_bytes + _NEGLIGIBLE_BYTES
        self._generator = torch.Generator().manual_seed(0)
        self._made: Memory = {}
        self._uses_left: Counter[Value] = Counter()
        self._to_run: deque[tuple[int, Operation]] = deque()
        self._needs: list[Value] = []  # Of the current claim.
        self._has_dropped = False

    def in_turn(self, claims: Iterable[Claim]) -> Iterator[Claim]:
        """Until the next is asked for, `values` has the claim's operands."""
        waiting = deque(sorted(claims, key=lambda claim: claim.operation.instruction.origin))
        while waiting:
            self._start(waiting)
            while waiting and not self._has_dropped:
                self._needs = _needs(claim := waiting.popleft())
                yield claim
                self._release(self._needs)

    def values(self, wanted: Sequence[Value]) -> Memory:
        """Those that eager's program has. Raises `DryRunError`."""
        last = max((self._eager.maker.get(value, -1) for value in wanted), default=-1)
        while self._to_run and self._to_run[0][0] <= last:
            operation = self._to_run.popleft()[1]
            self._made |= {value: flat for value, flat in self._results_of(operation).items() if self._uses_left[value]}
            self._release(operation.reads.values())
        return self._at_hand(wanted)

    def make_room(self, size_bytes: int) -> None:
        """For what the current claim's test is about to allocate."""
        held_bytes = sum(flat.nbytes for flat in self._made.values())
        own_bytes = sum(self._made[value].nbytes for value in self._needs if value in self._made)
        if held_bytes + size_bytes > self._budget_bytes and held_bytes - own_bytes > _NEGLIGIBLE_BYTES:
            self.values(self._needs)
            self._made = {value: self._made[value] for value in self._needs if value in self._made}
            self._has_dropped = True

    def _start(self, claims: Sequence[Claim]) -> None:
        self._made, self._to_run, self._has_dropped = {}, deque(), False
        self._uses_left = uses_left = Counter(value for claim in claims for value in _needs(claim))
        last = max((self._eager.maker.get(value, -1) for value in uses_left), default=-1)
        # Most weight gradients are left out, which would also keep their activations alive.
        for number, operation in reversed(list(enumerate(self._eager.operations[: last + 1]))):
            if operation.instruction.phase == "forward" or any(uses_left[value] for value in operation.makes.values()):
                uses_left.update(operation.reads.values())
                self._to_run.appendleft((number, operation))

    def _at_hand(self, wanted: Iterable[Value]) -> Memory:
        found = {}
        for value in wanted:
            if value in self._drawn_inputs and value not in self._made:
                self._made[value] = _drawn(self._drawn_inputs[value], self._generator)
            if value in self._blank_weights and value not in self._made:
                self._made[value] = _drawn(self._blank_weights[value], self._generator).mul_(_NEW_WEIGHT_SIZE)
            if (flat := self._made.get(value, self._given.get(value))) is not None:
                found[value] = flat
        return found

    def _results_of(self, operation: Operation) -> Memory:
        if may_have_effects(operation.instruction):
            bases = self._eager.bases
            return {value: _drawn(bases[buffer], self._generator) for buffer, value in operation.makes.items()}
        spent = [value for value in operation.reads.values() if self._uses_left[value] == 1 and value.writer != GIVEN]
        try:
            return perform(operation, self._at_hand(operation.reads.values()), spent)
        except Exception as error:
            raise DryRunError from error

    def _release(self, values: Iterable[Value]) -> None:
        for value in values:
            self._uses_left[value] -= 1
            if not self._uses_left[value]:
                self._made.pop(value, None)


def may_have_effects(instruction: Instruction) -> bool:
    """A custom operator must run once for each call, so a dry run makes its results up."""
    return instruction.op.namespace != "aten" and instruction.type not in _WITHOUT_EFFECTS


def _is_blank_weight(tensor: torch.Tensor, flat: torch.Tensor) -> bool:
    """Such as half of each LoRA pair. Until it is trained, the operators after it would meet only zeros."""
    is_weight = type(tensor) is torch.nn.Parameter and tensor.requires_grad and tensor.is_floating_point()
    return is_weight and not flat[:1].any() and not flat.any()


def _needs(claim: Claim) -> list[Value]:
    return list(dict.fromkeys([*claim.own_needs, *claim.reference_needs]))


def _drawn(base: Ref, generator: torch.Generator) -> torch.Tensor:
    """Whole numbers are zero, which is the likeliest valid index."""
    flat = torch.zeros(base.extent_bytes // base.dtype.itemsize, dtype=base.dtype, device="cpu")
    return flat.uniform_(generator=generator) if flat.is_floating_point() else flat
