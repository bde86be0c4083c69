"""The tile IR: the loop-level program that each target lowers to machine code.

A program is a grid of independent units, each a nest of sequential loops. A tiled loop is vectorised: the target
chooses its step, and masks its tail. Values are pure expressions over loop indices. The target hoists each to the
outermost loop that its `free` indices allow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.graph import OPS, reachable
from graphkiln.ir.symbolic import Binary, Size, Symbol, at_most, atoms_of, ceil_divide, of_atom, substitute, symbols_of

ALIGNMENT = 64


@dataclass(frozen=True)
class Buffer:
    """A flat array: the kernel's argument of this number, or with None, scratch at a byte offset."""

    dtype: DType
    length: Size
    argument: int | None
    offset: Size = 0


@dataclass(frozen=True)
class Indirect(Symbol):
    """An index that is computed at run time from a value, as in a gather."""

    value: Value | None = None
    __hash__ = Symbol.__hash__


@dataclass(frozen=True)
class Bounded(Symbol):
    """Stands for an index expression known to lie below `limit` while views simplify, and is then replaced by it."""

    definition: Size = 0
    __hash__ = Symbol.__hash__


def bounded(position: Size, limit: Size) -> Size:
    if at_most(0, position) and at_most(position, limit - 1):
        return position
    return of_atom(Bounded(f"({position})", limit=limit, definition=position))


def _spelled_out(position: Size) -> Size:
    return substitute(position, {atom: atom.definition for atom in symbols_of(position) if isinstance(atom, Bounded)})


def free_indices(*positions: Size) -> frozenset[Symbol]:
    free: set[Symbol] = set()
    for symbol in (symbol for position in positions for symbol in symbols_of(_spelled_out(position))):
        if isinstance(symbol, Indirect) and symbol.value:
            free |= symbol.value.free
        elif symbol.limit is not None:
            free.add(symbol)
    return frozenset(free)


def divisors_of(index: Symbol, positions: Iterable[Size]) -> list[Size]:
    """What the positions divide the index by."""
    calls = (atom for position in positions for atom in atoms_of(position) if isinstance(atom, Binary))
    return [call.right for call in calls if call.function == "//" and index in symbols_of(call.left)]


class Value:
    """A pure scalar expression, which a tiled loop evaluates as a vector."""

    cost: float = 0
    free: frozenset[Symbol]  # the loop indices that it depends on

    def __init__(self, dtype: DType, operands: Iterable[Value] = (), positions: Iterable[Size] = ()) -> None:
        self.dtype, self.positions = dtype, tuple(map(_spelled_out, positions))
        indirect = {atom for position in self.positions for atom in symbols_of(position) if isinstance(atom, Indirect)}
        self.operands = tuple(operands)
        # Everything that has to be computed first.
        self.needs = (*self.operands, *(symbol.value for symbol in sorted(indirect, key=str) if symbol.value))
        self.free = free_indices(*self.positions).union(*(operand.free for operand in self.operands))

    def _with(self, op: str, other: Value | Scalar, dtype: DType | None = None) -> Value:
        return Apply(op, [self, other if isinstance(other, Value) else Constant(other, self.dtype)], dtype)

    def __add__(self, other: Value | Scalar) -> Value:
        return self._with("add", other)

    def __mul__(self, other: Value | Scalar) -> Value:
        return self._with("mul", other)

    def __and__(self, other: Value) -> Value:
        return self._with("and", other)

    def __or__(self, other: Value) -> Value:
        return self._with("or", other)

    def __lshift__(self, other: int) -> Value:
        return self._with("shl", other) if other else self

    def __xor__(self, other: Value) -> Value:
        return self._with("xor", other)

    def __rshift__(self, other: int) -> Value:
        return self._with("shr", other)

    def __le__(self, other: Value | Scalar) -> Value:
        return self._with("le", other, DType.BOOL)

    def __lt__(self, other: Value | Scalar) -> Value:
        return self._with("lt", other, DType.BOOL)

    def equals(self, other: Value | Scalar) -> Value:
        return self._with("eq", other, DType.BOOL)

    def select(self, if_true: Value, if_false: Value) -> Value:
        return Apply("select", [self, if_true, if_false], if_true.dtype)

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else Apply("cast", [self], dtype)


class Constant(Value):
    def __init__(self, number: Scalar, dtype: DType) -> None:
        super().__init__(dtype)
        self.number = number


class Index(Value):
    """An index expression as a number, wrapped to `dtype`."""

    cost = 1

    def __init__(self, position: Size, dtype: DType = DType.I64) -> None:
        super().__init__(dtype, positions=[position])


class AddressOf(Value):
    def __init__(self, buffer: Buffer, position: Size) -> None:
        super().__init__(DType.I64, positions=[position])
        self.buffer = buffer


class Apply(Value):
    """One of the IR's map ops."""

    def __init__(self, op: str, operands: list[Value], dtype: DType | None = None) -> None:
        super().__init__(dtype or operands[0].dtype, operands)
        self.op, self.cost = op, OPS[op].cost


class FlushingCast(Apply):
    """A cast to bfloat16 that may turn subnormal numbers into zero, as the instruction that reads it will."""

    def __init__(self, operand: Value) -> None:
        super().__init__("cast", [operand], DType.BF16)


class Load(Value):
    """A masked load. `after` names the indices of loops that write the buffer, which it is not hoisted out of."""

    cost = 1

    def __init__(self, buffer: Buffer, position: Size, mask: Value | None = None, after: Size = 0) -> None:
        super().__init__(buffer.dtype, [mask] if mask else [], [position])
        self.buffer, self.position, self.mask = buffer, self.positions[0], mask
        self.free |= free_indices(after)


@dataclass(frozen=True)
class Range:
    """A loop's iteration space: `symbol` runs from zero up to `stop`."""

    symbol: Symbol
    stop: Size
    tiled: bool = False

    @property
    def index(self) -> Size:
        return of_atom(self.symbol)


class Reduction(Value):
    """The operand, combined over a range in an accumulator that the loop carries."""

    cost = 1

    def __init__(self, combiner: str, operand: Value, over: Range, after: Size = 0) -> None:
        super().__init__(operand.dtype, [operand], [over.stop])
        self.combiner, self.over = combiner, over
        self.free = (self.free - {over.symbol}) | free_indices(after)


class SoFar(Value):
    """The running value of a reduction after the current iteration, as a scan needs it."""

    def __init__(self, reduction: Reduction) -> None:
        super().__init__(reduction.dtype)
        self.reduction, self.free = reduction, reduction.free | {reduction.over.symbol}


class Rarely(Value):
    """A select with an unlikely side. A tile in which the condition never holds skips the computation of `rare`."""

    cost = 2

    def __init__(self, condition: Value, rare: Value, usual: Value) -> None:
        super().__init__(usual.dtype, [condition, rare, usual])


@dataclass
class Store:
    """All stores in one loop body read their values before any of them writes."""

    buffer: Buffer
    position: Size
    value: Value
    padded: bool = False  # The buffer has room for a whole tile, so the tail needs no mask.
    reloaded: bool = False  # Later loops over the same range read the value back, and do not compute it again.

    def __post_init__(self) -> None:
        self.position = _spelled_out(self.position)


@dataclass
class Check:
    """A run-time assertion. If the condition is ever false, the argument of this number becomes the run's status."""

    condition: Value
    argument: int


@dataclass
class Loop:
    """A sequential loop, with the reductions whose accumulators it carries."""

    over: Range
    body: list[Statement] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)  # over the same range, and so in the same pass


@dataclass
class When:
    """Statements that run only if the condition holds."""

    condition: Value
    body: list[Statement] = field(default_factory=list)


@dataclass
class Intrinsic:
    """A target's own operation, such as a dot on packed tiles. Addresses come as a buffer and a position."""

    name: str
    addresses: list[tuple[Buffer, Size]]
    numbers: list[Size] = field(default_factory=list)


Statement = Store | Check | Loop | When | Intrinsic


def statements_below(statements: Iterable[Statement]) -> list[Statement]:
    """At any depth, in the order in which they start."""
    found: list[Statement] = []
    for statement in statements:
        found += [statement, *statements_below(statement.body if isinstance(statement, Loop | When) else ())]
    return found


def values_used(statements: Iterable[Statement]) -> list[Value]:
    """What these statements, but not those inside them, evaluate."""
    values: list[Value] = []
    for statement in statements:
        if isinstance(statement, Store):
            values.append(statement.value)
        elif isinstance(statement, Check | When):
            values.append(statement.condition)
        elif isinstance(statement, Loop):
            values += [reduction.operands[0] for reduction in statement.reductions]
    return values


def values_below(
    roots: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False, rare: bool = True
) -> list[Value]:
    """Each value that the roots need, once. Those that `stop` accepts are listed, but not opened."""

    def needs(value: Value) -> tuple[Value, ...]:
        return () if stop(value) else value.needs[::2] if isinstance(value, Rarely) and not rare else value.needs

    return reachable(roots, needs)


class Program:
    """One kernel's grid, statements and scratch memory. Its methods append statements to the innermost open block."""

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.scratch_bytes: Size = 0
        self.unit = Symbol("unit", limit=1)
        self.prefetches = False  # It fetches its own outputs ahead of their stores.
        self.streams: set[Buffer] = set()  # inputs that it reads in order from main memory
        self.together = 1  # The body runs for up to so many units at once, from `unit` on.
        self.count = Symbol("units", limit=2)  # how many it then runs for
        self.cycles: Size = 0  # a rough total, which decides how many threads are worth waking
        self._open = [self.body]
        self._names = 0

    @property
    def units(self) -> Size:
        assert self.unit.limit is not None
        return self.unit.limit

    def grid(self, units: Size) -> Size:
        self.unit = Symbol("unit", limit=units)
        return of_atom(self.unit)

    def take_together(self, most: int) -> Range:
        """Makes the body run for several consecutive units. Gives their offsets from the first."""
        self.together, self.count = most, Symbol("units", limit=most + 1)
        return self.range(of_atom(self.count), most)

    def range(self, stop: Size, limit: Size | None = None, tiled: bool = False) -> Range:
        """`limit` bounds a stop that depends on other indices."""
        return Range(Symbol(self._name("i"), limit=stop if limit is None else limit), stop, tiled)

    def indirect(self, value: Value, limit: Size) -> Size:
        return of_atom(Indirect(self._name("j"), limit=limit, value=value))

    def named(self, position: Size, limit: Size) -> Size:
        """The position as one index below `limit`, which keeps the expressions built on it short."""
        return self.indirect(Index(position), limit) if divisors_of(self.unit, [position]) else position

    def computed_once(self, size: Size, most: Size) -> Size:
        """A size of at most `most` as one index, unless it is constant."""
        return size if isinstance(size, int) else self.indirect(Index(size), most + 1)

    def scratch(self, dtype: DType, length: Size) -> Buffer:
        buffer = Buffer(dtype, length, None, self.scratch_bytes)
        self.scratch_bytes += ceil_divide(length * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return buffer

    def add(self, statement: Statement) -> None:
        self._open[-1].append(statement)

    @contextmanager
    def inside(self, block: Loop | When) -> Iterator[None]:
        self.add(block)
        self._open.append(block.body)
        yield
        self._open.pop()

    @contextmanager
    def loop(self, stop: Size, limit: Size | None = None, tiled: bool = False) -> Iterator[Size]:
        over = self.range(stop, limit, tiled)
        with self.inside(Loop(over)):
            yield over.index

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"
