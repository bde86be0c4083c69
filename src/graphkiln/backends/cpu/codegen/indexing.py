"""Index expressions in registers, and how they vary across the lanes of a vector."""

import operator
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from graphkiln.backends.cpu.codegen import casts
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Register
from graphkiln.ir.dtypes import DType
from graphkiln.ir.symbolic import (
    Atom,
    Binary,
    Expr,
    Size,
    Symbol,
    at_most,
    ceil_divide,
    divides,
    of_atom,
    product,
    substitute,
    symbols_of,
    terms_of,
)
from graphkiln.tile.program import Indirect, Range, Value


@dataclass(frozen=True)
class Lanes:
    """A vectorised loop's index, split as `run * stretch + count * vector + lane`.

    `count` is the number of SIMD lanes. With a `run`, the loop is cut into stretches of that length, and no vector
    crosses from one into the next.
    """

    over: Range
    count: int
    run: int | None = None

    @property
    def length(self) -> Size:
        assert self.over.symbol.limit is not None
        return self.run or self.over.symbol.limit

    @property
    def lane(self) -> Symbol:
        return Symbol("lane", limit=self.count)

    @property
    def vector(self) -> Symbol:
        return Symbol(f"{self.over.symbol.name}v", limit=ceil_divide(self.length, self.count))

    @property
    def stretch(self) -> Symbol:
        assert self.over.symbol.limit is not None
        return Symbol(f"{self.over.symbol.name}s", limit=ceil_divide(self.over.symbol.limit, self.length))

    def split(self, position: Size) -> Size:
        index = self.over.symbol
        if self.run:
            index = Symbol("within", limit=self.run)
            position = substitute(position, {self.over.symbol: self.run * of_atom(self.stretch) + of_atom(index)})
        return substitute(position, {index: self.count * of_atom(self.vector) + of_atom(self.lane)})

    def stride(self, position: Size) -> Size | None:
        """The distance between neighbouring lanes, if it is the same throughout."""
        split = self.split(position)
        first = substitute(split, {self.lane: 0})
        stride = substitute(split, {self.lane: 1}) - first
        return stride if split == first + stride * of_atom(self.lane) else None


def is_multiple(size: Size, factor: int) -> bool:
    match terms_of(size):
        case (((Binary("min" | "max", left, right),), 1),):
            return is_multiple(left, factor) and is_multiple(right, factor)
    return divides(factor, size)


def _magnitude(size: Size) -> float:
    """A bound on every intermediate value of the expression, masked lanes included."""

    def of(atom: Atom) -> float:
        if isinstance(atom, Binary):
            left, right = _magnitude(atom.left), _magnitude(atom.right)
            fits = max(left, right) < 1 << 31
            return left / right + 1 if fits and atom.function == "//" and isinstance(atom.right, int) else left + right
        return atom.limit if isinstance(atom.limit, int) else float("inf")

    return sum(reduce(operator.mul, map(of, atoms), abs(factor)) for atoms, factor in terms_of(size))


class Indices:
    """Emits index expressions. `scope` holds what is already in registers."""

    def __init__(self, function: LlvmFunction, emit_value: Callable[[Value], Register]) -> None:
        self.scope: ChainMap[object, Register] = ChainMap()
        self.lanes: Lanes | None = None
        self._function, self._emit_value = function, emit_value

    def separate(self, position: Size) -> tuple[Size, Size]:
        """The position as a part that all lanes share, plus a part that differs."""
        if not self.lanes:
            return position, 0
        position = self.lanes.split(position)
        varying: Size = sum(
            factor * product(map(of_atom, atoms))
            for atoms, factor in terms_of(position)
            if any(self._varies(symbol) for atom in atoms for symbol in symbols_of(of_atom(atom)))
        )
        return position - varying, varying

    def number(self, position: Size, dtype: DType = DType.I64) -> Register:
        shared, varying = self.separate(position)
        result = casts.cast(self.scalar(shared), dtype)
        return result if varying == 0 else result + casts.cast(self.vector(varying), dtype)

    def scalar(self, size: Size) -> Register:
        return self._polynomial(size, DType.I64)

    def vector(self, size: Size) -> Register:
        """In 32 bits where that is enough: 64-bit vectors multiply and divide slowly."""
        return self._polynomial(size, DType.I32 if _magnitude(size) < 1 << 31 else DType.I64)

    def _varies(self, symbol: Symbol) -> bool:
        if isinstance(symbol, Indirect) and symbol.value:
            return self._emit_value(symbol.value).lanes > 1
        return self.lanes is not None and symbol == self.lanes.lane

    def _polynomial(self, size: Size, dtype: DType) -> Register:
        if not isinstance(size, Expr):
            return self._function.constant(size, dtype)
        if (size, dtype) not in self.scope:
            terms = []
            for atoms, factor in size.terms:
                parts = [self._atom(atom, dtype) for atom in atoms]
                scale = [self._function.constant(factor, dtype)] if factor != 1 or not parts else []
                terms.append(reduce(operator.mul, parts + scale))
            self.scope[size, dtype] = reduce(operator.add, sorted(terms, key=lambda term: term.lanes))
        return self.scope[size, dtype]

    def _atom(self, atom: Atom, dtype: DType) -> Register:
        if isinstance(atom, Indirect) and atom.value:
            return casts.cast(self._emit_value(atom.value), dtype)
        if self.lanes and atom == self.lanes.lane:
            return self._function.vector(range(self.lanes.count), dtype)
        if isinstance(atom, Symbol):
            return casts.cast(self.scope[atom], dtype)
        if (atom, DType.I64) in self.scope and self.scope[atom, DType.I64].lanes == 1:
            return casts.cast(self.scope[atom, DType.I64], dtype)
        if (atom, dtype) not in self.scope:
            self.scope[atom, dtype] = self._call(atom, dtype)
        return self.scope[atom, dtype]

    def _call(self, call: Binary, dtype: DType) -> Register:
        left, right = self._polynomial(call.left, dtype), self._polynomial(call.right, dtype)
        if call.function != "//":
            return left.intrinsic(f"s{call.function}", right)
        if isinstance(call.right, int) and call.right.bit_count() == 1:
            return left >> call.right.bit_length() - 1
        if not at_most(1, call.right):
            right = right.intrinsic("smax", 1)  # Hoisted code runs even when a tensor is empty.
        if at_most(0, call.left):
            return left.binary("udiv", right)
        sign = left >> dtype.bits - 1  # For a negative x, x // d is ~(~x // d).
        return (left ^ sign).binary("udiv", right) ^ sign
