"""Derives the Graph that planners see from a program.

A reader follows the buffer's producer and last writer. A writer also follows every reader since then, so an
update waits for all that read its parameter through any view. Ordered operators form one chain. A gate
stands between a forward pass and whatever must not begin unless all of it succeeded. A write to an input, or
a draw, follows every earlier operator that may reject the batch.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.places import CLIPPING
from opweave.capture.rejections import leaves_a_trace, may_reject, rejecting
from opweave.capture.schemas import schema_of
from opweave.core.estimates import estimate_s
from opweave.core.graph import Buffer, Graph, Op, Weight
from opweave.core.groups import Groups
from opweave.ir.program import Instruction, Place, Program, Ref

_DRAW_S = 5e-9  # One random number on a nominal core.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # The position of the left matrix.


def with_gate(program: Program) -> Program:
    """A later forward pass gets a gate too, unless it is only element-wise, as for a target network."""
    gate = Instruction(torch.ops.opweave.gate.default, (), place=Place())
    instructions: list[Instruction] = []
    is_due = True
    for instruction in program.instructions:
        if instruction.phase == "forward":
            is_due = is_due or not _is_element_wise(instruction)
        elif is_due:
            instructions.append(gate)
            is_due = False
        instructions.append(instruction)
    return replace(program, instructions=instructions + [gate] * is_due)


def _is_element_wise(instruction: Instruction) -> bool:
    if instruction.op is torch.ops.opweave.loop.default:
        return not may_reject(instruction)
    return schema_of(instruction.op).pointwise


def graph_of(program: Program, kernel_counts: Sequence[int], gate_backward: bool) -> Graph:
    """The gate holds back the updates, or with `gate_backward` the whole backward pass."""
    bases = program.bases()
    producer: dict[int, int] = {}
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    users: dict[int, list[int]] = {}
    ops: list[Op] = []
    names: Counter[str] = Counter()
    unfollowed: set[int] = set()
    given, rejecters = {ref.buffer for ref in program.inputs}, set(rejecting(program))
    checks: list[int] = []  # The operators so far that may reject the batch. A gate stands for those before it.
    last_ordered = gate = -1
    for number, instruction in enumerate(program.instructions):
        operands = list(instruction.operands())
        touched = {ref.buffer for ref in operands}
        inputs = {writer[buffer] for buffer in touched if buffer in writer}
        after = {reader for buffer in instruction.writes for reader in readers.pop(buffer, ())}
        after.update(writer[buffer] for buffer in instruction.follows if buffer in writer)
        if leaves_a_trace(instruction, given):
            after.update(checks)
        if number in rejecters:
            checks.append(number)
        if instruction.ordered:
            after.add(last_ordered)
            last_ordered = number
        if instruction.op is torch.ops.opweave.gate.default:
            after, gate = set(unfollowed), number
            checks = [gate] if checks else []
        elif instruction.phase == "update" or (gate_backward and max(inputs, default=-1) < gate):
            after.add(gate)
        after -= {-1, *inputs}
        unfollowed.difference_update(inputs, after)
        unfollowed.add(number)
        for buffer in touched:
            users.setdefault(buffer, []).append(number)
            if buffer in instruction.writes:
                writer[buffer] = number
            else:
                readers.setdefault(buffer, []).append(number)
        results = [ref for ref in instruction.results if ref]
        for ref in results:
            producer[ref.buffer] = writer[ref.buffer] = number
        layer = instruction.place.layer
        name = f"{layer}/{instruction.type}" if layer else instruction.type
        names[name] += 1
        made = [*results, *(bases[buffer] for buffer in instruction.writes if instruction.phase != "update")]
        ops.append(
            Op(
                name=name if names[name] == 1 else f"{name}#{names[name]}",
                type=CLIPPING if instruction.place.source == CLIPPING else instruction.type,
                phase=instruction.phase,
                inputs=tuple(sorted(inputs)),
                after=tuple(sorted(after)),
                layer=layer,
                signature=f"{instruction.op}{[_described(arg) for arg in instruction.args]}",
                output_bytes=sum(ref.extent_bytes for ref in made),
                parameter_bytes=sum(
                    bases[buffer].extent_bytes
                    for buffer in touched
                    if buffer in program.parameter_names and users[buffer][0] == number
                ),
                estimate_s=estimate_of(instruction),
                kernels=kernel_counts[number],
                origin=instruction.place.node,
            )
        )
    kept = {ref.buffer for ref in program.outputs}
    buffers = tuple(
        Buffer(bases[buffer].extent_bytes, number, tuple(users.get(buffer, ())), buffer in kept)
        for buffer, number in producer.items()
    )
    weights = tuple(
        Weight(bases[buffer].extent_bytes, None, users[buffer][0], writer[gradient], name)
        for buffer, name in program.parameter_names.items()
        if buffer in users and (gradient := program.gradient_buffers.get(buffer, -1)) in writer
    )
    resident_bytes = sum(ref.extent_bytes for ref in program.inputs)
    return Graph(_housed(ops, buffers, program, users), buffers, resident_bytes, weights)


def _housed(ops: list[Op], buffers: Sequence[Buffer], program: Program, users: dict[int, list[int]]) -> tuple[Op, ...]:
    """What placement needs: a parameter's users share a device, which holds inputs, gradients and saved results."""
    held = [0] * len(ops)
    for ref in program.inputs:
        if ref.buffer in users:
            held[users[ref.buffer][0]] += ref.extent_bytes
    for buffer in buffers:
        saved = ops[buffer.producer].phase == "forward" and any(ops[user].phase != "forward" for user in buffer.users)
        held[buffer.producer] += buffer.size_bytes * (saved or buffer.kept)
    groups: Groups[str | int] = Groups()
    for number, name in program.parameter_names.items():
        for user in users.get(number, ()):
            groups.join(name, user)
    leaders = [groups.leader(number) for number in range(len(ops))]
    return tuple(
        replace(op, memory_bytes=size, colocate=leader if isinstance(leader, str) else "")
        if size or leader != number
        else op
        for number, (op, size, leader) in enumerate(zip(ops, held, leaders, strict=True))
    )


def _described(arg: Any) -> Any:
    """What an operator's cost depends on. Floats are left out: they are settings such as a scale."""
    if type(arg) is Ref:
        return arg.dtype, arg.sizes, arg.strides
    if type(arg) is list:
        return [_described(item) for item in arg]
    return None if isinstance(arg, float | torch.Tensor) else arg


def estimate_of(instruction: Instruction) -> float:
    """Seconds, from shapes alone."""
    operands, results = list(instruction.operands()), [ref for ref in instruction.results if ref]
    kind, args, multiplications = instruction.type, instruction.args, 0
    if instruction.op._opname == "packed_matmul":
        multiplications = results[0].numel * args[1].sizes[-1]
    elif kind in _PRODUCTS:
        multiplications = instruction.target.numel * args[_PRODUCTS[kind]].sizes[-1]
    elif kind in ("convolution", "convolution_backward"):
        output, weight = (results[0], args[1]) if kind == "convolution" else (args[0], args[2])
        multiplications = output.numel * weight.numel // max(weight.sizes[0], 1)
    elif kind in ("_scaled_dot_product_flash_attention_for_cpu", "dropout_attention"):
        multiplications = 2 * args[0].numel * args[1].sizes[-2]
    elif kind in ("lstm", "gru", "lstm_backward", "gru_backward"):
        weights = args[3] if kind.endswith("backward") else args[1]
        multiplications = results[0].sizes[0] * results[0].sizes[1] * weights.numel
    elif kind.startswith("empty"):
        return estimate_s()
    touched = results * 2 if kind in ("embedding", "index_select", "index") else [*operands, *results]
    seconds = estimate_s(multiplications, sum(ref.numel * ref.dtype.itemsize for ref in touched))
    return seconds + (max((ref.numel for ref in touched), default=0) * _DRAW_S if instruction.ordered else 0)
