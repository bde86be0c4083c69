"""Lowers a tile program to the body of a Triton function.

Every value is a scalar or a matrix. A tiled range lies along one of the two axes, and values broadcast along the
axes that they do not depend on. Indices have the type `INDEX`, which is chosen when the text is compiled.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphkiln.backends.gpu.codegen import arithmetic
from graphkiln.backends.gpu.codegen.arithmetic import cast, constant, triton_type
from graphkiln.ir.dtypes import DType
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.symbolic import Atom, Binary, Size, Symbol, at_most, divides, hint_of, terms_of
from graphkiln.tile.program import (
    Apply,
    Buffer,
    Check,
    Constant,
    Index,
    Indirect,
    Load,
    Loop,
    Range,
    Rarely,
    Reduction,
    Statement,
    Store,
    Value,
    free_indices,
    statements_below,
    values_below,
    values_used,
)

_LONGEST_NARROW_SUM = 512  # additions into one float32 accumulator
_LARGEST_NARROW_INDEX = (1 << 31) - 1
Extents = tuple[int, int]


class Tile(NamedTuple):
    axis: int
    size: int

    @property
    def extents(self) -> Extents:
        return (self.size, 1) if self.axis == 0 else (1, self.size)


@dataclass
class Accumulate(Store):
    """Adds to memory atomically. The runtime zeroes it first."""


class Named(Value):
    """A value that a kernel has already computed by itself, as the variable of this name."""

    def __init__(self, name: str, dtype: DType, over: Iterable[Size]) -> None:
        super().__init__(dtype)
        self.name, self.free = name, free_indices(*over)


class _Bound(NamedTuple):
    """An index inside its range."""

    name: str
    mask: str | None = None
    extents: Extents = (1, 1)  # of its mask too, which varies along whatever the range's end does


def _joined(extents: Iterable[Extents]) -> Extents:
    rows, columns = zip((1, 1), *extents, strict=True)
    return max(rows), max(columns)


class Emitter:
    """Pointers are named `p0`, `p1`, ... by argument, and sizes by their symbols, as int64."""

    def __init__(self, tiles: dict[Symbol, Tile], spare_rows: int = 1) -> None:
        """`spare_rows` is for kernels that use only axis 1: a reduction then takes that many steps at a time."""
        self.lines: list[str] = []
        self.tiles, self._spare_rows = tiles, spare_rows
        self._scope: ChainMap[Any, Any] = ChainMap()
        self._depth = self._names = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, text: str) -> str:
        return text if text.isidentifier() else self.variable(text)

    def variable(self, text: str) -> str:
        self._names += 1
        self.line(f"v{self._names} = {text}")
        return f"v{self._names}"

    def bind_scalar(self, symbol: Symbol, text: str) -> None:
        self._scope[symbol] = _Bound(self.let(text))

    def bind_tile(self, over: Range, tile: Tile, start: str | None = None, is_inside: bool = False) -> None:
        """The indices from `start` on. With `is_inside`, they are known to lie in the range."""
        indices = f"tl.arange(0, {tile.size}).to(INDEX)[{':, None' if tile.axis == 0 else 'None, :'}]"
        name = self.let(f"{start} + {indices}" if start else indices)
        exact = is_inside or (divides(tile.size, over.stop) if start else over.stop == tile.size)
        mask = None if exact else self.let(f"{name} < {self.index(over.stop)}")
        self._scope[over.symbol] = _Bound(name, mask, _joined([tile.extents, self.extents(free_indices(over.stop))]))

    @contextmanager
    def counted(self, start: str, stop: str, step: int = 1, flatten: bool = False) -> Iterator[str]:
        self._names += 1
        counter = f"c{self._names}"
        bounds = f"{start}, {stop}, {step}"
        self.line(f"for {counter} in {f'tl.range({bounds}, flatten=True)' if flatten else f'range({bounds})'}:")
        outer, self._scope, self._depth = self._scope, self._scope.new_child(), self._depth + 1
        yield self.let(f"tl.cast({counter}, INDEX)")
        self._scope, self._depth = outer, self._depth - 1

    def extents(self, free: Iterable[Symbol]) -> Extents:
        return _joined(self._scope[index].extents for index in free)

    def _is_matrix(self, free: Iterable[Symbol]) -> bool:
        return any(index in self.tiles for index in free) or self.extents(free) != (1, 1)

    def mask(self, free: Iterable[Symbol], *more: str | None) -> str | None:
        masks = [*sorted(filter(None, (self._scope[index].mask for index in free))), *filter(None, more)]
        return self._cached(" & ".join(masks)) if masks else None

    def index(self, position: Size, wide: bool = False) -> str:
        """A name, or an integer's digits."""
        if isinstance(position, int):
            return str(position)
        terms = []
        for monomial, factor in terms_of(position):
            is_wide = wide or abs(factor) > _LARGEST_NARROW_INDEX
            factors = [self._atom(atom, is_wide) for atom in monomial] + [str(factor)] * (factor != 1 or not monomial)
            terms.append(" * ".join(factors))
        return self._cached(" + ".join(terms))

    def _cached(self, text: str) -> str:
        if text not in self._scope:
            self._scope[text] = self.let(text)
        name: str = self._scope[text]
        return name

    def _atom(self, atom: Atom, wide: bool) -> str:
        if isinstance(atom, Binary):
            wide = wide or any(isinstance(x, int) and abs(x) > _LARGEST_NARROW_INDEX for x in (atom.left, atom.right))
            left, right = self.index(atom.left, wide), self.index(atom.right, wide)
            if atom.function != "//":
                return self._cached(f"tl.{atom.function}imum({left}, {right})")
            if not at_most(1, atom.right):
                right = self._cached(f"tl.maximum({right}, 1)")  # A zero divisor means an empty tensor.
            if not at_most(0, atom.left):
                rounded = f"{left} - tl.where({left} < 0, {right} - 1, 0)"
                left = self._cached(f"{left} - {right} + 1" if isinstance(atom.left, int) else rounded)
            return self._cached(f"{left} // {right}")
        if isinstance(atom, Indirect) and atom.value:
            name = self.value(atom.value)
        else:
            name = self._scope[atom].name if atom.limit is not None else atom.name
        if atom.limit is not None and not isinstance(atom, Indirect) and not wide:
            return name
        return self._cached(f"{name}.to({'tl.int64' if wide else 'INDEX'})")

    def value(self, value: Value) -> str:
        if value not in self._scope:
            text = self._compute(value)
            if value.dtype is DType.BOOL and not isinstance(value, Constant) and self.extents(value.free) == (1, 1):
                # Triton's interpreter broadcasts a scalar comparison in its operands' type.
                text = f"tl.where({text}, {constant(True, DType.BOOL)}, {constant(False, DType.BOOL)})"
            self._scope[value] = self.let(text)
        name: str = self._scope[value]
        return name

    def spread(self, value: Value, extents: Extents, free: Iterable[Symbol] = (), fill: Any = 0) -> str:
        """The value at a tile's full size, with `fill` beyond the ends of the ranges in `free`."""
        name = self.value(value)
        if mask := self.mask(free):
            name = f"tl.where({mask}, {name}, {constant(fill, value.dtype)})"
        return self.let(f"tl.broadcast_to({name}, {list(extents)})")

    def _compute(self, value: Value) -> str:
        match value:
            case Constant():
                return constant(value.number, value.dtype)
            case Index() if isinstance(number := value.positions[0], int):
                return constant(value.dtype.scalar(number), value.dtype)
            case Index():
                return f"{self.index(value.positions[0], wide=not value.free)}.to({triton_type(value.dtype)})"
            case Load():
                return self._load(value)
            case Named():
                return value.name
            case Rarely():
                return arithmetic.apply("select", list(map(self.value, value.operands)), value.dtype)
            case Reduction():
                self._loop(Loop(value.over, reductions=[value]))
                return self.value(value)
        assert isinstance(value, Apply), f"Triton has no {type(value).__name__}"
        operands, source = list(map(self.value, value.operands)), value.operands[-1].dtype
        if value.op == "cast":
            return cast(operands[0], source, value.dtype)
        if value.op == "bitcast":
            return f"{operands[0]}.to({triton_type(value.dtype)}, bitcast=True)"
        return arithmetic.apply(value.op, operands, source)

    def _pointers(self, buffer: Buffer, position: Size, free: Iterable[Symbol]) -> str:
        pointers = f"p{buffer.argument} + {self.index(position)}"
        return f"tl.broadcast_to({pointers}, {list(self.extents(free))})" if self._is_matrix(free) else pointers

    def _load(self, load: Load) -> str:
        mask = self.mask(load.free, self.value(load.mask) if load.mask else None)
        other = constant(0, DType.U8 if load.dtype is DType.BOOL else load.dtype)
        text = f"tl.load({self._pointers(load.buffer, load.position, load.free)}{f', {mask}, {other}' if mask else ''})"
        return f"{text} != 0" if load.dtype is DType.BOOL else text

    def store(self, buffer: Buffer, position: Size, text: str, free: frozenset[Symbol], atomic: bool = False) -> None:
        pointers, mask = self._pointers(buffer, position, free), self.mask(free)
        text = f"{text}.to(tl.uint8)" if buffer.dtype is DType.BOOL else text
        if atomic:
            text = f"tl.broadcast_to({text}, {list(self.extents(free))})"
            self.line(f"tl.atomic_add({pointers}, {text}, {mask}, sem='relaxed')")
        else:
            self.line(f"tl.store({pointers}, {text}, {mask})")

    def hoist(self, roots: Iterable[Value]) -> None:
        """Computes now whatever needs no index that is still unbound."""

        def is_closed(value: Value) -> bool:
            return all(index in self._scope for index in value.free)

        for value in values_below(roots, is_closed):
            if is_closed(value) and not isinstance(value, Constant):
                self.value(value)

    def statements(self, statements: Sequence[Statement]) -> None:
        stores: list[Store] = []
        for statement in statements:
            if isinstance(statement, Store):
                stores.append(statement)
                continue
            self._stores(stores)
            stores = []
            if isinstance(statement, Check):
                self._check(statement)
            else:
                assert isinstance(statement, Loop), f"Triton has no {type(statement).__name__}"
                self._loop(statement)
        self._stores(stores)

    def _stores(self, stores: Sequence[Store]) -> None:
        names = [self.value(store.value) for store in stores]
        if stores:
            # An output may be an input's memory, and one thread may store an element that another reads.
            self.line("tl.debug_barrier()")
        for store, name in zip(stores, names, strict=True):
            free = free_indices(store.position) | store.value.free
            self.store(store.buffer, store.position, name, free, isinstance(store, Accumulate))

    def _check(self, check: Check) -> None:
        free = check.condition.free
        failed, extents = self.mask(free, self.let(f"~{self.value(check.condition)}")), list(self.extents(free))
        status, code, mask = (f"tl.broadcast_to({x}, {extents})" for x in ("table", f"p{check.argument}", failed))
        self.line(f"tl.atomic_max({status}, {code}, {mask}, sem='relaxed')")

    def _tile_for(self, over: Range) -> Tile | None:
        rows_are_taken = any(tile.axis == 0 and index in self._scope for index, tile in self.tiles.items())
        if over.symbol not in self.tiles and self._spare_rows > 1 and not rows_are_taken:
            assert over.symbol.limit is not None
            if hint_of(over.symbol.limit) * 2 > self._spare_rows:
                self.tiles[over.symbol] = Tile(0, self._spare_rows)
        return self.tiles.get(over.symbol)

    def _loop(self, loop: Loop) -> None:
        over, tile = loop.over, self._tile_for(loop.over)
        assert over.symbol.limit is not None
        if tile and at_most(over.symbol.limit, tile.size) and over.tiled:
            # No loop is needed, and later passes over the range find their values still in registers.
            if over.symbol not in self._scope:
                self.bind_tile(over, tile)
            for reduction in loop.reductions:
                term = self._term(reduction, reduction.dtype)
                self._scope[reduction] = self._folded(reduction, term, reduction.dtype, tile)
            self.statements(loop.body)
            return
        assert over.symbol not in self._scope, "a reduction is needed inside its own pass"
        self.hoist(values_used(statements_below([loop])))
        totals = {reduction: self._empty_total(reduction, tile) for reduction in loop.reductions}
        stop, varies = self.index(over.stop), self.extents(free_indices(over.stop))
        is_ragged = any(index in self.tiles for index in free_indices(over.stop))
        with self.counted("0", self._longest(over) if is_ragged else stop, tile.size if tile else 1) as counter:
            if tile:
                self.bind_tile(over, tile, counter)
            else:
                mask = self.let(f"{counter} < {stop}") if is_ragged else None
                self._scope[over.symbol] = _Bound(counter, mask, varies)
            for reduction, (name, dtype) in totals.items():
                combined = arithmetic.apply(reduction.combiner, [name, self._term(reduction, dtype)], dtype)
                self.line(f"{name} = {combined}")
            self.statements(loop.body)
        for reduction, (name, dtype) in totals.items():
            self._scope[reduction] = self._folded(reduction, name, dtype, tile)

    def _longest(self, over: Range) -> str:
        free = free_indices(over.stop)
        stops = self.spread(Index(over.stop), self.extents(free), free)
        return self.let(f"lib.reduce(lib.reduce({stops}, 1, lib.max), 0, lib.max).to(INDEX)")

    def _total_extents(self, reduction: Reduction, tile: Tile | None) -> Extents:
        return _joined([self.extents(reduction.free), tile.extents if tile else (1, 1)])

    def _empty_total(self, reduction: Reduction, tile: Tile | None) -> tuple[str, DType]:
        dtype, over = reduction.dtype, reduction.over
        assert over.symbol.limit is not None
        is_long = hint_of(over.symbol.limit) > _LONGEST_NARROW_SUM * (tile.size if tile else 1)
        if dtype is DType.F32 and reduction.combiner == "add" and is_long and not free_indices(over.stop):
            dtype = DType.F64
        extents = self._total_extents(reduction, tile)
        return self.variable(constant(identity_of(reduction.combiner, dtype), dtype, extents)), dtype

    def _term(self, reduction: Reduction, dtype: DType) -> str:
        extents = self._total_extents(reduction, self.tiles.get(reduction.over.symbol))
        identity = identity_of(reduction.combiner, reduction.dtype)
        term = self.spread(reduction.operands[0], extents, [reduction.over.symbol], identity)
        return self.let(cast(term, reduction.dtype, dtype))

    def _folded(self, reduction: Reduction, total: str, dtype: DType, tile: Tile | None) -> str:
        if tile:
            total = self.folded("reduce", reduction.combiner, total, dtype, tile.axis)
            if reduction.combiner == "add" and dtype.is_float:
                total = f"({total} + {constant(0, dtype)})"  # A sum starts from +0.0.
        total = cast(total, dtype, reduction.dtype)
        if not self._is_matrix(reduction.free):
            total = self.folded("scalar", "max", self.let(total), reduction.dtype, 0)
        return self.let(total)

    def folded(self, how: str, combiner: str, tile: str, dtype: DType, axis: int) -> str:
        """`how` is "reduce" or "scan" along an axis, or "scalar" for the one element of a matrix."""
        if dtype is DType.BOOL:
            numbers = self.let(f"{tile}.to(tl.int32)")
            return (
                f"({self.folded(how, 'max' if combiner in ('add', 'max') else 'min', numbers, DType.I32, axis)} != 0)"
            )
        if how == "scalar":
            return f"lib.reduce(lib.reduce({tile}, 1, lib.max), 0, lib.max)"
        return f"lib.{how}({tile}, {axis}, lib.{combiner}{', keep_dims=True' if how == 'reduce' else ''})"
