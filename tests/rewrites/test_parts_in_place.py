"""Concatenations, paddings and the gradients of slices, against eager. They only move and add, so they are exact."""

from dataclasses import replace

import pytest
import torch
from recorded import record, run_in_order
from torch.nn import functional as F

from opweave.rewrites import variants
from opweave.rewrites.parts_in_place import write_parts_in_place
from opweave.rewrites.selfcheck.checker import SelfCheck

BOTH = ["parts in place", "generated loops"]


def rotated(x, y):
    return torch.cat([-x[..., 3:], x[..., :3]], -1) * y


def step_by_step(x, y):
    state, states = y[:, 0], []
    for step in range(x.shape[1]):
        states.append(state := state * x[:, step])
    return torch.stack(states, 1)


def changed_meanwhile(x, y):
    part = x * 2
    both = torch.cat([part, y])
    return both, torch.cat([part.add_(1), both])


FUNCTIONS = {
    "cat": lambda x, y: [torch.cat([x * 2, y, x], dim) for dim in (0, 1, -1)],
    "cat of other layouts": lambda x, y: torch.cat([x.mT, y.mT, y[:1].detach().mT.expand(4, -1, -1)], 1),
    "cat with an empty part or another type": lambda x, y: (torch.cat([x, y[:0]]), torch.cat([x, y.double()]), x[1]),
    "a part that changes": changed_meanwhile,
    "padding": lambda x, y: (F.pad(x * y, (2, 0)), F.pad(x, (1, -2, -1, 3), value=7)),
    "padding that crops everything": lambda x, y: F.pad(x, (1, 1, -5, 2), value=3),
    "rotation": rotated,
    "overlapping slices": lambda x, y: (x[:, 1:] * x[:, :-1], x[:, -99:2], x[..., 1::2], x[-1], x * y),
    "a slice at each step": step_by_step,
}


def recorded(name):
    return record(FUNCTIONS[name], [torch.randn(4, 5, 6, requires_grad=True) for _ in range(2)])


@pytest.mark.parametrize("rewrites", [BOTH[:1], BOTH], ids=["alone", "with loops"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_eagers(name, rewrites, monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path))  # For its guard bytes.
    program, inputs, expected = recorded(name)
    check = SelfCheck(str)
    variant, _ = check.verify(program, rewrites, inputs)
    assert variant.rewrites == tuple(rewrites)
    assert all(map(torch.equal, run_in_order(variant.program, inputs), expected))


def test_a_part_is_never_stored_apart():
    program = record(lambda x, y: torch.cat([x.tanh(), y * 2], 1), [torch.randn(40, 32), torch.randn(40, 64)])[0]
    instructions = variants.rewritten(program, BOTH).program.instructions
    assert [ref.sizes for item in instructions for ref in item.results if ref] == [(40, 96)]


def test_the_gradients_of_all_steps_share_one_buffer():
    program = record(lambda x: sum(x[:, step].sin() for step in range(9)), [torch.randn(2, 9, 3).requires_grad_()])[0]
    instructions = write_parts_in_place(program).instructions
    assert sum(ref.sizes == (2, 9, 3) for item in instructions for ref in item.results if ref) == 1


@pytest.mark.parametrize("position", [0, 1])
def test_the_self_check_notices_a_wrong_part(position, monkeypatch):
    def with_a_wrong_part(program):
        instructions = write_parts_in_place(program).instructions
        copies = [item for item in instructions if item.type == "copy_"]
        copies[position].args = (copies[position].args[0], *copies[1 - position].args[1:])
        return replace(program, instructions=instructions)

    monkeypatch.setitem(variants.REWRITES, "parts in place", with_a_wrong_part)
    program, inputs, _ = record(lambda x, y: torch.cat([x, y]), [torch.randn(3, 4), torch.randn(3, 4)])
    check = SelfCheck(str)
    check.verify(program, BOTH[:1], inputs)
    assert "parts in place" in check.findings.rejected
