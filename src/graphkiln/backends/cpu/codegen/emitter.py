"""Writes LLVM IR as text, with operators for arithmetic and `with` blocks for control flow.

Text is several times quicker to produce than llvmlite's object model.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType, Scalar

_FLOAT_TYPES = {DType.F32: "float", DType.F64: "double"}


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    """Half-precision values travel as their bits: only casts compute on them."""
    element = _FLOAT_TYPES.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int) -> str:
    """How an overloaded intrinsic's name spells a type."""
    element = f"{'f' if dtype in _FLOAT_TYPES else 'i'}{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


@dataclass(frozen=True, slots=True)
class Register:
    """A scalar or vector value. Numbers and scalars mixed with a vector are spread over its lanes."""

    function: LlvmFunction
    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> Register:
        if isinstance(other, Register):
            return other
        return self.function.constant(other, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.is_constant:
            return Register(self.function, f"splat ({self})", self.dtype, lanes)
        single = f"<1 x {self.type}>"
        first = self.function.instruction(f"insertelement {single} poison, {self}, i32 0")
        text = f"shufflevector {single} {first}, {single} poison, <{lanes} x i32> zeroinitializer"
        return self.function.emit(text, self.dtype, lanes)

    def lane(self, index: int) -> Register:
        if self.lanes == 1:
            return self
        return self.function.emit(f"extractelement {self}, i32 {index}", self.dtype)

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        """Picks lanes from this vector followed by `other`."""
        mask = self.function.vector(picks, DType.I32)
        return self.function.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))

    def convert(self, instruction: str, dtype: DType) -> Register:
        text = f"{instruction} {self} to {llvm_type(dtype, self.lanes)}"
        return self.function.emit(text, dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Register:
        return self.convert("bitcast", dtype)

    def reinterpreted(self, dtype: DType) -> Register:
        """The same bytes, as lanes of another width."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        text = f"bitcast {self} to {llvm_type(dtype, lanes)}"
        return self if dtype is self.dtype else self.function.emit(text, dtype, lanes)

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> Register:
        left, right = same_lanes(self, self.like(other))
        return self.function.emit(f"{instruction} {left}, {right.name}", dtype or self.dtype, left.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Calls `llvm.<name>`, whose operands and result share one type."""
        operands = same_lanes(self, *map(self.like, others))
        lanes = operands[0].lanes
        return self.function.call(f"llvm.{name}.{type_suffix(self.dtype, lanes)}", operands, self.dtype, lanes)

    def fma(self, factor: Operand, addend: Operand) -> Register:
        """`self * factor + addend`, rounded once on CPUs that can."""
        return self.intrinsic("fmuladd", factor, addend)

    def select(self, if_true: Register, if_false: Operand) -> Register:
        condition, yes, no = same_lanes(self, if_true, if_true.like(if_false))
        return self.function.emit(f"select {condition}, {yes}, {no}", yes.dtype, yes.lanes)

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], DType.BOOL)

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return floating if self.dtype.is_float else signed if self.dtype.is_signed_integer else unsigned

    def __add__(self, other: Operand) -> Register:
        return self.binary("fadd" if self.dtype.is_float else "add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.binary("fsub" if self.dtype.is_float else "sub", other)

    def __rsub__(self, other: Scalar) -> Register:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Register:
        return self.binary("fmul" if self.dtype.is_float else "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Register:
        """The machine's division: integers round toward zero, and trap on a zero divisor."""
        return self.binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __rtruediv__(self, other: Scalar) -> Register:
        return self.like(other) / self

    def __neg__(self) -> Register:
        if self.dtype.is_float:
            return self.function.emit(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __abs__(self) -> Register:
        if self.dtype.is_float:
            return self.intrinsic("fabs")
        return self.intrinsic("smax", -self) if self.dtype.is_signed_integer else self

    def __and__(self, other: Operand) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.binary("ashr" if self.dtype.is_signed_integer else "lshr", other)

    def __lt__(self, other: Operand) -> Register:
        return self.binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other, DType.BOOL)

    def __le__(self, other: Operand) -> Register:
        return self.binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other, DType.BOOL)

    def __gt__(self, other: Operand) -> Register:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Register:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Register:
        return self.binary("fcmp oeq" if self.dtype.is_float else "icmp eq", other, DType.BOOL)

    def differs(self, other: Operand) -> Register:
        return self.binary("fcmp une" if self.dtype.is_float else "icmp ne", other, DType.BOOL)

    def is_nan(self) -> Register:
        return self.binary("fcmp uno", self, DType.BOOL)

    def at_least(self, bound: Operand) -> Register:
        """Keeps a NaN and ignores a NaN bound, which is what one x86 instruction does."""
        return (self < bound).select(self.like(bound), self)

    def at_most(self, bound: Operand) -> Register:
        return (self > bound).select(self.like(bound), self)


Operand = Register | Scalar


def same_lanes(*registers: Register) -> list[Register]:
    lanes = max(register.lanes for register in registers)
    return [register.splat(lanes) for register in registers]


@dataclass(frozen=True, slots=True)
class Pointer:
    function: LlvmFunction
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def offset(self, count: Register | int, dtype: DType) -> Pointer:
        index = count.name if isinstance(count, Register) else count
        text = f"getelementptr i{8 * dtype.itemsize}, {self}, i64 {index}"
        return Pointer(self.function, self.function.instruction(text))

    def load(self, dtype: DType, lanes: int = 1) -> Register:
        text = f"load {llvm_type(dtype, lanes)}, {self}, align {dtype.itemsize}"
        return self.function.emit(text, dtype, lanes)

    def load_pointer(self) -> Pointer:
        return Pointer(self.function, self.function.instruction(f"load ptr, {self}, align 8"))

    def store(self, value: Register) -> None:
        self.function.statement(f"store {value}, {self}, align {value.dtype.itemsize}")

    def prefetch(self, for_writing: bool) -> None:
        hints = [self.function.constant(hint, DType.I32) for hint in ((1, 3, 1) if for_writing else (0, 2, 1))]
        self.function.call_void("llvm.prefetch.p0", [self, *hints])


class Variable:
    """A register that can be assigned again. LLVM's SROA pass turns it into phi nodes."""

    def __init__(self, initial: Register) -> None:
        self._initial = initial
        self._slot = initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Register:
        return self._slot.load(self._initial.dtype, self._initial.lanes)

    def set(self, value: Operand) -> None:
        self._slot.store(self._initial.like(value).splat(self._initial.lanes))


class LlvmFunction:
    """One function that returns nothing, and the module text that holds it."""

    def __init__(self, name: str, cpu: Cpu) -> None:
        self.name, self.cpu = name, cpu
        self._parameters: list[str] = []
        self._declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def pointer_parameter(self) -> Pointer:
        pointer = Pointer(self, self._fresh("%p"))
        self._parameters.append(str(pointer))
        return pointer

    def integer_parameter(self) -> Register:
        register = Register(self, self._fresh("%n"), DType.I64)
        self._parameters.append(str(register))
        return register

    def constant(self, value: Scalar, dtype: DType = DType.I64, lanes: int = 1) -> Register:
        text = _literal(value, dtype)
        return Register(self, text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})", dtype, lanes)

    def vector(self, values: Sequence[Scalar], dtype: DType) -> Register:
        if len(values) == 1:
            return self.constant(values[0], dtype)
        elements = ", ".join(f"{llvm_type(dtype)} {_literal(value, dtype)}" for value in values)
        return Register(self, f"<{elements}>", dtype, len(values))

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str) -> str:
        name = self._fresh("%r")
        self._lines.append(f"{name} = {text}")
        return name

    def emit(self, text: str, dtype: DType, lanes: int = 1) -> Register:
        return Register(self, self.instruction(text), dtype, lanes)

    def allocate(self, type_text: str) -> Pointer:
        name = self._fresh("%s")
        self._allocations.append(f"{name} = alloca {type_text}, align 64")
        return Pointer(self, name)

    def zeros(self, nbytes: int) -> Pointer:
        name = f"@zeros{nbytes}"
        self._declarations[name] = f"{name} = private global [{nbytes} x i8] zeroinitializer, align 64"
        return Pointer(self, name)

    @cached_property
    def opaque_false(self) -> Register:
        """False, in a way that LLVM cannot see through."""
        slot, name = self.allocate("i1"), self._fresh("%r")
        self._allocations += [f"store volatile i1 0, {slot}", f"{name} = load volatile i1, {slot}"]
        return Register(self, name, DType.BOOL)

    def call(self, name: str, arguments: Sequence[object], dtype: DType, lanes: int = 1) -> Register:
        return self.emit(self._call_text(name, arguments, llvm_type(dtype, lanes)), dtype, lanes)

    def call_as(self, result_type: str, name: str, arguments: Sequence[object]) -> str:
        """For a result of a type that no register holds."""
        return self.instruction(self._call_text(name, arguments, result_type))

    def call_void(self, name: str, arguments: Sequence[object]) -> None:
        self.statement(self._call_text(name, arguments, "void"))

    def new_label(self) -> str:
        return self._fresh("b")

    def jump(self, label: str) -> None:
        self.statement(f"br label %{label}")

    def begin(self, label: str) -> None:
        self.statement(f"{label}:")

    def leave_if(self, condition: Register, label: str) -> None:
        stay = self.new_label()
        self.statement(f"br {condition}, label %{label}, label %{stay}")
        self.begin(stay)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        after = self.new_label()
        self.leave_if(~condition, after)
        yield
        self.jump(after)
        self.begin(after)

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. Yields the label to give `leave_if`."""
        top, after = self.new_label(), self.new_label()
        self.jump(top)
        self.begin(top)
        yield after
        self.jump(top)
        self.begin(after)

    @contextmanager
    def loop(self, start: Register | int, stop: Register | int, step: int = 1) -> Iterator[Register]:
        """`for index in range(start, stop, step)`, tested at the bottom as LLVM's back end prefers."""
        first = start if isinstance(start, Register) else self.constant(start)
        counter = Variable(first)
        with self.when(first < stop), self.repeat() as done:
            index = counter.get()
            yield index
            following = index.binary("add nsw", step)
            counter.set(following)
            self.leave_if(following >= stop, done)

    def module_text(self) -> str:
        width = 8 * self.cpu.vector_bytes
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        header = f"define void @{self.name}({', '.join(self._parameters)}) {attributes} {{"
        body = [*self._allocations, *self._lines, "ret void"]
        return "\n".join([*self._declarations.values(), header, *body, "}", ""])

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def _call_text(self, name: str, arguments: Sequence[object], result: str) -> str:
        """Each argument prints as its type, a space and its name."""
        if name not in self._declarations:
            types = (
                a.type if isinstance(a, Register) else str(a).rsplit(" ", 1)[0].split(" align")[0] for a in arguments
            )
            self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"


def _literal(value: Scalar, dtype: DType) -> str:
    value = dtype.scalar(value)
    if dtype.is_half:
        return str(int(dtype.numpy.type(value).view("uint16")))
    if dtype.is_float:
        return "0x" + struct.pack(">d", value).hex()
    return str(int(value))
