"""Writes a function in LLVM's text. Arithmetic on a `Value` adds an instruction to it."""

import struct
from dataclasses import dataclass

_SUFFIXES = {"float": "f32", "double": "f64"}


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._count = 0

    def new_name(self, stem: str = "t") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def value(self, element: str, lanes: int, instruction: str) -> "Value":
        result = Value(self, f"%{self.new_name()}", element, lanes)
        self.do(f"{result.name} = {instruction}")
        return result

    def constant(self, element: str, lanes: int, number: float) -> "Value":
        if element == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        text = f"0x{struct.pack('>d', number).hex()}" if element in _SUFFIXES else str(int(number))
        return Value(self, f"splat ({element} {text})" if lanes > 1 else text, element, lanes)

    def call(self, function: str, like: "Value | None", *arguments: "Value", flags: str = "") -> "Value":
        """Its result has the type of `like`, or there is none."""
        returned = like.type if like else "void"
        self.declarations[f"declare {returned} @{function}({', '.join(each.type for each in arguments)})"] = None
        text = f"call {flags} {returned} @{function}({', '.join(map(str, arguments))})"
        if like:
            return self.value(like.element, like.lanes, text)
        self.do(text)
        return Value(self, "", "void", 1)


@dataclass(frozen=True)
class Value:
    writer: Writer
    name: str
    element: str  # One of LLVM's scalar types.
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes > 1 else self.element

    @property
    def suffix(self) -> str:
        """As the names of intrinsics have it."""
        own = "p0" if self.element == "ptr" else _SUFFIXES.get(self.element, self.element)
        return f"v{self.lanes}{own}" if self.lanes > 1 else own

    @property
    def is_float(self) -> bool:
        return self.element in _SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.writer.constant(self.element, self.lanes, other)

    def _made(self, instruction: str, element: str = "") -> "Value":
        return self.writer.value(element or self.element, self.lanes, instruction)

    def _with(self, of_floats: str, of_integers: str, other: "Value | float", element: str = "") -> "Value":
        return self._made(f"{of_floats if self.is_float else of_integers} {self}, {self.like(other).name}", element)

    def __add__(self, other: "Value | float") -> "Value":
        return self._with("fadd", "add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._with("fsub", "sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._with("fmul", "mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._with("fdiv", "sdiv", other)

    def __neg__(self) -> "Value":
        return self._made(f"fneg {self}") if self.is_float else self.like(0) - self

    def __and__(self, other: "Value | int") -> "Value":
        return self._with("", "and", other)

    def __or__(self, other: "Value") -> "Value":
        return self._with("", "or", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self._with("", "xor", other)

    def __lshift__(self, bits: int) -> "Value":
        return self._with("", "shl", bits)

    def __rshift__(self, bits: int) -> "Value":
        return self._with("", "ashr", bits)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._with("fcmp olt", "icmp slt", other, "i1")

    def __gt__(self, other: "Value | float") -> "Value":
        return self._with("fcmp ogt", "icmp sgt", other, "i1")

    def __le__(self, other: "Value | float") -> "Value":
        return self._with("fcmp ole", "icmp sle", other, "i1")

    def equals(self, other: "Value | float") -> "Value":
        return self._with("fcmp oeq", "icmp eq", other, "i1")

    def differs(self, other: "Value | float") -> "Value":
        return self._with("fcmp une", "icmp ne", other, "i1")

    def choose(self, then: "Value", otherwise: "Value | float") -> "Value":
        return then._made(f"select {self}, {then}, {then.like(otherwise)}")

    def cast(self, how: str, element: str) -> "Value":
        return self._made(f"{how} {self} to {Value(self.writer, '', element, self.lanes).type}", element)

    def intrinsic(self, name: str, *others: "Value | float") -> "Value":
        return self.writer.call(f"llvm.{name}.{self.suffix}", self, self, *map(self.like, others))

    def times_plus(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.intrinsic("fmuladd", factor, term)

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        vector = Value(self.writer, "poison", self.element, lanes)
        first = vector._made(f"insertelement {vector}, {self}, i32 0")
        return vector._made(f"shufflevector {first}, {vector}, <{lanes} x i32> zeroinitializer")

    def advanced(self, element: str, count: "Value") -> "Value":
        """Of a pointer."""
        return self.writer.value("ptr", count.lanes, f"getelementptr {element}, {self}, {count}")
