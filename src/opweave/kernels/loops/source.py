"""Writes a loop as an explicitly vectorised function in LLVM's text, which needs no optimisation passes.

`math/kernels.h` declares its arguments as `LoopCode`. It covers one matrix; `math/loop_driver.h` does the rest.
"""

import math
from collections.abc import Callable, Sequence

from opweave.ir.loops import ROW_REDUCTIONS, TOTALS, Step, Walk
from opweave.kernels.loops.arithmetic import IN_MEMORY, IN_REGISTERS, OPERATIONS, converted, for_memory, from_memory
from opweave.kernels.loops.functions import LIBRARY_FUNCTIONS, OWN_FUNCTIONS
from opweave.kernels.loops.memory import Stretch, lane_numbers, load, store
from opweave.kernels.loops.passes import Level, Pass, schedule_of
from opweave.kernels.loops.writer import Value, Writer

_ARGUMENTS = "ptr %data, ptr %strides, ptr %numbers, i64 %rows, i64 %columns, ptr %scratch, ptr %rejected"
_SCRATCH_PADDING = 16  # A scratch row has this many more doubles than a row has elements.
_WIDEST_IN_PAIRS = 32  # In bytes.

Running = dict[int, Value]  # By step: what each reduction has gathered so far, lane by lane.


def source_of(name: str, steps: Sequence[Step], vector_bytes: int) -> str:
    writer = _LoopFunction(steps, vector_bytes).write()
    body = [f"define i64 @{name}({_ARGUMENTS}) nounwind {{", "entry:", *writer.lines, "}"]
    return "\n".join([*writer.declarations, *body, ""])


class _LoopFunction:
    def __init__(self, steps: Sequence[Step], vector_bytes: int) -> None:
        self._steps, self._schedule, self._writer = steps, schedule_of(steps), Writer()
        of_elements = [step for step, level in zip(steps, self._schedule.levels, strict=True) if level is Level.ELEMENT]
        has_doubles = any(step.type == "f64" and step.operation not in TOTALS for step in of_elements)
        self._lanes = vector_bytes // (8 if has_doubles else 4)
        if vector_bytes <= _WIDEST_IN_PAIRS and not has_doubles and _waits_on_polynomials(steps, of_elements):
            self._lanes *= 2  # LLVM interleaves the two halves.
        self._columns = Value(self._writer, "%columns", "i64", 1)
        self._scalars: dict[int, Value] = {}  # By step.
        self._elements = {
            step.slot: _element_in_memory(step) for step in steps if step.operation == "load" or step.writes
        }
        self._rows: dict[int, Value] = {}  # By slot: where the current row begins.

    def write(self) -> Writer:
        writer, slots = self._writer, len(self._elements)
        starts = self._rows = {slot: self._word("%data", "ptr", slot) for slot in self._elements}
        row_strides = {slot: self._word("%strides", "i64", slot) for slot in starts}
        self._column_strides = {slot: self._word("%strides", "i64", slots + slot) for slot in starts}
        self._whole = self._columns & -self._lanes
        left_over = (self._columns - self._whole).cast("trunc", "i32").spread(self._lanes)
        self._last_mask = lane_numbers(writer, "i32", self._lanes) < left_over
        self._compute_scalars(self._schedule.once)

        def one_row(row: Value, _: Running) -> Running:
            self._rows = {slot: start.advanced("i8", row * row_strides[slot]) for slot, start in starts.items()}
            for own in self._schedule.passes:
                self._compute_scalars(own.before)
                self._write_pass(own)
            self._compute_scalars(self._schedule.after)
            return {}

        self._repeat(Value(writer, "%rows", "i64", 1), 1, {}, one_row)
        writer.do("ret i64 0")
        return writer

    def _word(self, argument: str, element: str, index: int) -> Value:
        pointer = Value(self._writer, argument, "ptr", 1)
        return load(pointer.advanced(element, self._columns.like(index)), element)

    def _repeat(self, end: Value, stride: int, running: Running, body: Callable[[Value, Running], Running]) -> Running:
        """For a counter from 0 up to `end`, which is a multiple of `stride` and may be 0."""
        writer = self._writer
        before, head, done = writer.block, writer.new_name("loop"), writer.new_name("done")
        writer.do(f"br {end > 0}, label %{head}, label %{done}")
        writer.begin(head)
        first_line = len(writer.lines)
        counter = Value(writer, f"%{writer.new_name()}", "i64", 1)
        carried = {key: Value(writer, f"%{writer.new_name()}", own.element, own.lanes) for key, own in running.items()}
        after, following = body(counter, carried), counter + stride
        writer.do(f"br {following < end}, label %{head}, label %{done}")
        last = writer.block
        joins = [(counter, counter.like(0), following), *((carried[key], running[key], after[key]) for key in running)]
        writer.lines[first_line:first_line] = [f"  {own.name} = {_phi(a, before, b, last)}" for own, a, b in joins]
        return self._joined(done, running, before, after)

    def _joined(self, block: str, skipped: Running, before: str, after: Running) -> Running:
        last = self._writer.block
        self._writer.begin(block)
        return {
            key: self._writer.value(own.element, own.lanes, _phi(own, before, after[key], last))
            for key, own in skipped.items()
        }

    def _write_pass(self, own: Pass) -> None:
        writer, steps, lanes = self._writer, self._steps, self._lanes
        operands = {
            operand for number in own.steps if steps[number].operation != "load" for operand in steps[number].operands
        }
        spread = {number: self._scalars[number].spread(lanes) for number in sorted(operands & self._scalars.keys())}
        running = {number: _start_of(steps[number], writer, lanes) for number in own.steps if _reduces(steps[number])}

        def whole_vector(first: Value, so_far: Running) -> Running:
            return self._write_stretch(own, Stretch(first, lanes, None), spread, so_far)

        running = self._repeat(self._whole, lanes, running, whole_vector)
        before, tail, done = writer.block, writer.new_name("tail"), writer.new_name("done")
        writer.do(f"br {self._whole < self._columns}, label %{tail}, label %{done}")
        writer.begin(tail)
        after = self._write_stretch(own, Stretch(self._whole, lanes, self._last_mask), spread, running)
        writer.do(f"br label %{done}")
        for number, vector in self._joined(done, running, before, after).items():
            if steps[number].operation in TOTALS:
                self._add_to_total(self._rows[steps[number].slot], _across_lanes(vector, steps[number]), None)
            else:
                self._scalars[number] = _across_lanes(vector, steps[number])

    def _write_stretch(self, own: Pass, stretch: Stretch, spread: dict[int, Value], running: Running) -> Running:
        values, running = dict(spread), dict(running)
        for number in own.recalled:
            values[number] = load(*self._in_scratch(number, stretch), stretch.lanes)
        for number in own.steps:
            step = self._steps[number]
            if number in running:
                running[number] = _reduced(step, running[number], values[step.operands[0]], stretch.mask)
            elif step.writes:
                self._write(step, values[step.operands[0]], stretch)
            else:
                values[number] = self._computed(step, values, stretch)
                if number in self._schedule.kept:
                    store(self._in_scratch(number, stretch)[0], values[number])
        return running

    def _in_scratch(self, number: int, stretch: Stretch) -> tuple[Value, str]:
        element = IN_REGISTERS[self._steps[number].type]
        doubles = (self._whole + _SCRATCH_PADDING) * self._schedule.kept.index(number)
        row = Value(self._writer, "%scratch", "ptr", 1).advanced("double", doubles)
        return row.advanced(element, stretch.first), element

    def _compute_scalars(self, numbers: list[int]) -> None:
        for number in numbers:
            step = self._steps[number]
            if step.writes:
                self._write(step, self._scalars[step.operands[0]], None)
            else:
                self._scalars[number] = self._computed(step, self._scalars, None)

    def _computed(self, step: Step, values: dict[int, Value], stretch: Stretch | None) -> Value:
        element = IN_REGISTERS[step.type]
        if step.operation == "load":
            lanes, mask = (stretch.lanes, stretch.mask) if stretch else (1, None)
            return from_memory(load(self._address(step, stretch), IN_MEMORY[step.type], lanes, mask), step.type)
        if step.operation == "literal":
            return self._writer.constant(element, 1, float(step.details[0]))
        if step.operation == "number":
            return self._word("%numbers", element, step.slot)
        if step.operation == "column":
            assert stretch is not None
            return stretch.columns()
        operands = [values[operand] for operand in step.operands]
        if step.operation == "check":
            return self._checked(*operands)
        return (
            converted(operands[0], step.type) if step.operation == "convert" else OPERATIONS[step.operation](*operands)
        )

    def _checked(self, is_valid: Value, index: Value) -> Value:
        writer = self._writer
        valid, invalid = writer.new_name("valid"), writer.new_name("invalid")
        writer.do(f"br {is_valid}, label %{valid}, label %{invalid}")
        writer.begin(invalid)
        store(Value(writer, "%rejected", "ptr", 1), index)
        writer.do("ret i64 1")
        writer.begin(valid)
        return index

    def _address(self, step: Step, stretch: Stretch | None) -> Value:
        pointer, element = self._rows[step.slot], self._elements[step.slot]
        if step.operation == "load" and step.operands:
            pointer = pointer.advanced(element, self._scalars[step.operands[0]])
        if stretch is None:
            return pointer
        if step.walk is Walk.DENSE:
            return pointer.advanced(element, stretch.first)
        stride = self._column_strides[step.slot]
        across = lane_numbers(self._writer, "i64", stretch.lanes) * stride.spread(stretch.lanes)
        return pointer.advanced("i8", stretch.first * stride).advanced("i8", across)

    def _write(self, step: Step, value: Value, stretch: Stretch | None) -> None:
        pointer, mask = self._address(step, stretch), stretch.mask if stretch else None
        if step.operation in TOTALS:
            self._add_to_total(pointer, converted(value, "f64"), mask)
        else:
            store(pointer, for_memory(value, step.type), mask)

    def _add_to_total(self, pointer: Value, value: Value, mask: Value | None) -> None:
        store(pointer, load(pointer, "double", value.lanes, mask) + value, mask)


def _waits_on_polynomials(steps: Sequence[Step], of_elements: Sequence[Step]) -> bool:
    """Each term needs the one before. Sums gain nothing from wider vectors, and SLEEF may have none."""
    operations = {step.operation for step in of_elements}
    is_element_wise = not any(step.operation in (*ROW_REDUCTIONS, *TOTALS) for step in steps)
    return is_element_wise and operations.isdisjoint(LIBRARY_FUNCTIONS) and not operations.isdisjoint(OWN_FUNCTIONS)


def _element_in_memory(step: Step) -> str:
    return "double" if step.operation in TOTALS else IN_MEMORY[step.type]


def _phi(first: Value, first_block: str, second: Value, second_block: str) -> str:
    return f"phi {first.type} [{first.name}, %{first_block}], [{second.name}, %{second_block}]"


def _reduces(step: Step) -> bool:
    """Along the row."""
    return step.operation in ROW_REDUCTIONS or (step.operation == "total" and step.walk in (Walk.ONCE, Walk.ROW))


def _start_of(step: Step, writer: Writer, lanes: int) -> Value:
    if step.operation == "row_max":
        return writer.constant(IN_REGISTERS[step.type], lanes, -math.inf)
    return writer.constant("double", lanes, 0)


def _reduced(step: Step, so_far: Value, value: Value, mask: Value | None) -> Value:
    is_max = step.operation == "row_max"
    result = (value > so_far).choose(value, so_far) if is_max else so_far + converted(value, "f64")
    return mask.choose(result, so_far) if mask else result


def _across_lanes(vector: Value, step: Step) -> Value:
    writer = vector.writer
    zero = writer.constant(vector.element, 1, 0)
    if step.operation == "row_max":
        return writer.call(f"llvm.vector.reduce.fmax.{vector.suffix}", zero, vector, flags="nnan")
    return writer.call(f"llvm.vector.reduce.fadd.{vector.suffix}", zero, zero, vector, flags="reassoc")
