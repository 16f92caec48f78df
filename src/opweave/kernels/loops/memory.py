"""A loop's loads and stores, of one element or of a vector. None passes the end of a row."""

from typing import NamedTuple

from opweave.kernels.loops.writer import Value, Writer


class Stretch(NamedTuple):
    """Of a row: the elements that one vector holds."""

    first: Value
    lanes: int
    mask: Value | None  # None if all lanes are in the row.

    def columns(self) -> Value:
        return self.first.spread(self.lanes) + lane_numbers(self.first.writer, "i64", self.lanes)


def lane_numbers(writer: Writer, element: str, lanes: int) -> Value:
    return Value(writer, f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>", element, lanes)


def load(pointer: Value, element: str, lanes: int = 1, mask: Value | None = None) -> Value:
    """`pointer` is to adjacent elements, or has one for each lane."""
    writer = pointer.writer
    zeros = writer.constant(element, lanes, 0)
    if mask is None and pointer.lanes == 1:
        return writer.value(element, lanes, f"load {zeros.type}, {pointer}, align 1")
    name = f"llvm.masked.{'gather' if pointer.lanes > 1 else 'load'}.{zeros.suffix}.{pointer.suffix}"
    return writer.call(name, zeros, pointer, _alignment(zeros), mask or writer.constant("i1", lanes, 1), zeros)


def store(pointer: Value, value: Value, mask: Value | None = None) -> None:
    writer = pointer.writer
    if mask is None and pointer.lanes == 1:
        writer.do(f"store {value}, {pointer}, align 1")
    else:
        name = f"llvm.masked.{'scatter' if pointer.lanes > 1 else 'store'}.{value.suffix}.{pointer.suffix}"
        writer.call(name, None, value, pointer, _alignment(value), mask or writer.constant("i1", value.lanes, 1))


def _alignment(value: Value) -> Value:
    return value.writer.constant("i32", 1, 1)
