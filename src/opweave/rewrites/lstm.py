"""Run the layers of `nn.LSTM` on our own kernel instead of oneDNN's, which sets itself up anew on every call.

What a layer saves for its backward pass is each kernel's own affair, so both passes change together or not at all.
The products that the recurrence does not wait for become operators of their own, which a plan can move.
"""

from dataclasses import replace
from typing import Any

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major
from opweave.rewrites.uses import Uses, with_replaced

aten, ours = torch.ops.aten, torch.ops.opweave
_SAVED_PARTS = 6  # As in math/kernels.h.
_MODE_LSTM = 2


def replace_lstm_layers(program: Program) -> Program:
    layers = [number for number, item in enumerate(program.instructions) if _is_plain_layer(item)]
    if not layers:
        return program
    changed, uses = program.copy(), Uses(program)
    replacements: dict[int, list[Instruction]] = {}
    for number in layers:
        layer = program.instructions[number]
        workspace = layer.results[3]
        readers = {reader: program.instructions[reader] for reader in uses.users[workspace.buffer]} if workspace else {}
        if workspace and workspace.buffer in uses.returned:
            continue
        if not all(_is_plain_backward(reader) for reader in readers.values()):
            continue
        steps, batch, width = layer.target.sizes
        saved = changed.new_buffer(torch.float32, (steps, batch, _SAVED_PARTS * width))
        results = (*layer.results[:3], saved)
        replacements[number] = [
            replace(layer, op=ours.lstm.default, args=layer.args[:8], results=results, ordered=False)
        ]
        replacements |= {at: _backward(reader, saved, changed, uses) for at, reader in readers.items()}
    return with_replaced(changed, replacements) if replacements else program


def _is_plain_layer(item: Instruction) -> bool:
    if item.op is not aten.mkldnn_rnn_layer.default:
        return False
    batch_sizes, mode, _, _, has_biases = item.args[8:13]
    if batch_sizes or mode != _MODE_LSTM or not has_biases:
        return False
    return _are_dense_floats(*item.args[:7], *item.results[:3]) and len(item.args[5].sizes) == 2


def _is_plain_backward(item: Instruction) -> bool:
    return item.op is aten.mkldnn_rnn_layer_backward.default and _are_dense_floats(*filter(None, item.results))


def _are_dense_floats(*refs: Any) -> bool:
    return all(
        type(ref) is Ref and ref.dtype is torch.float32 and 0 not in ref.sizes and ref.has_strides(row_major(ref.sizes))
        for ref in refs
    )


def _backward(old: Instruction, saved: Ref, program: Program, uses: Uses) -> list[Instruction]:
    sequence, input_weights, weights = old.args[:3]
    of_sequence, of_input_weights, of_weights, *of_biases, of_hidden, of_cell = old.results
    steps, batch, features = sequence.sizes
    rows, gates = steps * batch, weights.sizes[0]
    of_gates = program.new_buffer(torch.float32, (steps, batch, gates))

    def call(op: Any, args: tuple[Any, ...], *results: Ref | None) -> Instruction:
        return Instruction(op, args, results, (), old.phase, old.place)

    def matrix(ref: Ref, columns: int) -> Ref:
        return ref._replace(sizes=(rows, columns), strides=(columns, 1))

    by_row, by_gate = matrix(of_gates, gates), of_gates._replace(sizes=(gates, rows), strides=(1, gates))
    given = (*old.args[10:13], weights, saved, old.args[13])
    products = [
        call(aten.mm.default, (by_row, input_weights), of_sequence and matrix(of_sequence, features)),
        call(aten.mm.default, (by_gate, matrix(sequence, features)), of_input_weights),
        *(call(aten.sum.dim_IntList, (by_row, [0], False, None), of_bias) for of_bias in of_biases),
    ]
    wanted = [
        item
        for item in products
        if item.target and (uses.users[item.target.buffer] or item.target.buffer in uses.returned)
    ]
    return [call(ours.lstm_backward.default, given, of_gates, of_weights, of_hidden, of_cell), *wanted]
