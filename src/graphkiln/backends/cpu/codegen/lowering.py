"""Lowers a tile program to `void kernel(ptr arguments, i64 first_unit, i64 stop_unit)` in LLVM IR."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from graphkiln.backends.cpu.codegen import casts, elementwise
from graphkiln.backends.cpu.codegen.access import Address
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.backends.cpu.codegen.indexing import Indices, Lanes, is_multiple
from graphkiln.backends.cpu.codegen.vector_width import choose_lanes
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.symbolic import Binary, Size, Symbol, atoms_of, hint_of, of_atom, substitute
from graphkiln.tile.program import (
    ALIGNMENT,
    AddressOf,
    Apply,
    Buffer,
    Check,
    Constant,
    FlushingCast,
    Index,
    Intrinsic,
    Load,
    Loop,
    Program,
    Rarely,
    Reduction,
    SoFar,
    Statement,
    Store,
    Value,
    When,
    free_indices,
    statements_below,
    values_below,
    values_used,
)

_STREAMED_BYTES = 1 << 18
_CLAIM_DISTANCE = 1024  # bytes
_READ_DISTANCE = 8192
_LONGEST_NARROW_SUM = 1024  # additions into one float32 accumulator


def lower(program: Program, name: str, cpu: Cpu, buffer_count: int, sizes: Sequence[Symbol]) -> str:
    """The arguments are the buffers, the sizes, this thread's scratch, and the address of the run's status."""
    lowering = _Lowering(LlvmFunction(name, cpu), buffer_count, sizes)
    lowering.kernel(program)
    return lowering.function.module_text()


def _positions(statement: Statement) -> list[Size]:
    if isinstance(statement, Intrinsic):
        return [*(position for _, position in statement.addresses), *statement.numbers]
    return (
        [statement.over.stop]
        if isinstance(statement, Loop)
        else [statement.position]
        if isinstance(statement, Store)
        else []
    )


def _is_zero_outside_mask(condition: Value, inside: Value, outside: Value) -> bool:
    """Such a selection is padding with zeros, which a masked load does by itself."""
    is_zero = isinstance(outside, Constant) and outside.number == 0 and math.copysign(1, outside.number) > 0
    return is_zero and isinstance(inside, Load) and inside.mask is condition


class _Lowering:
    def __init__(self, function: LlvmFunction, buffer_count: int, sizes: Sequence[Symbol]) -> None:
        self.function = function
        self._arguments = function.pointer_parameter()
        self._first_unit, self._stop_unit = function.integer_parameter(), function.integer_parameter()
        self._indices = Indices(function, self.value)
        self._claims_outputs, self._streams = True, set[Buffer]()
        self._tail_mask: Register | None = None
        self._tail_length: int | None = None  # if the mask is a constant
        self._bound: frozenset[Symbol] = frozenset()
        self._reloads: dict[Value, Load] = {}
        self._pointers = [self._argument(number).load_pointer() for number in range(buffer_count)]
        for number, size in enumerate(sizes, buffer_count):
            self._indices.scope[size] = self._argument(number).load(DType.I64)
        self._scratch = self._argument(buffer_count + len(sizes)).load_pointer()
        self._status = self._argument(buffer_count + len(sizes) + 1).load_pointer()

    def kernel(self, program: Program) -> None:
        self._claims_outputs, self._streams = not program.prefetches, program.streams
        self._hoist(program.body)
        units = self.function.loop(self._first_unit, self._stop_unit, program.together)
        with units as unit, self._scope(program.unit, program.count):
            self._indices.scope[program.unit] = unit
            self._indices.scope[program.count] = (self._stop_unit - unit).intrinsic("smin", program.together)
            self._block(program.body)

    def value(self, value: Value) -> Register:
        scope = self._indices.scope
        if value not in scope:
            scope[value] = self._compute(self._reloads.get(value, value))
        return scope[value]

    def _argument(self, number: int) -> Pointer:
        return self._arguments.offset(number, DType.I64)

    def _compute(self, value: Value) -> Register:
        match value:
            case Constant():
                return self.function.constant(value.number, value.dtype)
            case Index():
                return self._indices.number(value.positions[0], value.dtype)
            case AddressOf():
                start = self.function.emit(f"ptrtoint {self._address(value.buffer, 0).start} to i64", DType.I64)
                return start + self._indices.number(value.positions[0] * value.buffer.dtype.itemsize)
            case Load():
                address = self._address(value.buffer, value.position)
                mask = self.value(value.mask) if value.mask else None
                if self._tail_mask and address.lanes > 1:
                    mask = self._tail_mask & mask if mask else self._tail_mask
                if value.buffer in self._streams:
                    address.start.offset(_READ_DISTANCE, DType.U8).prefetch(for_writing=False)
                return address.load(mask)
            case FlushingCast():
                return casts.to_bfloat16_flushing(self.value(value.operands[0]))
            case SoFar():
                return self._indices.scope[SoFar, value.reduction]
            case Rarely():
                return self._rarely(*value.operands)
            case Reduction():
                self._loop(Loop(value.over, reductions=[value]))
                return self._indices.scope[value]
        assert isinstance(value, Apply)
        if value.op == "lt" and (for_all_lanes := self._uniform_comparison(*value.operands)):
            return for_all_lanes
        if value.op == "select" and _is_zero_outside_mask(*value.operands):
            return self.value(value.operands[1])
        operands = [self.value(operand) for operand in value.operands]
        if value.op == "cast":
            return casts.cast(operands[0], value.dtype)
        return operands[0].bitcast(value.dtype) if value.op == "bitcast" else elementwise.apply(value.op, operands)

    def _uniform_comparison(self, left: Value, right: Value) -> Register | None:
        """A bound that falls between vectors, as those of a concatenation's parts often do, needs no lane masks."""
        lanes = self._indices.lanes
        if not (lanes and isinstance(left, Index) and isinstance(right, Index) and left.dtype.bits == 64):
            return None
        (first, offsets), (bound, varying) = (self._indices.separate(side.positions[0]) for side in (left, right))
        if (offsets, varying) != (of_atom(lanes.lane), 0) or not all(
            is_multiple(x, lanes.count) for x in (first, bound)
        ):
            return None
        return casts.cast(self._indices.scalar(first), left.dtype) < casts.cast(self._indices.scalar(bound), left.dtype)

    def _rarely(self, condition: Value, rare: Value, usual: Value) -> Register:
        needed, lanes = self.value(condition), self._indices.lanes
        result = Variable(self.value(usual).splat(lanes.count if lanes else 1))
        with self.function.when((needed & self._tail_mask if self._tail_mask else needed).any()), self._scope():
            result.set(needed.select(self.value(rare), result.get()))
        return result.get()

    def _address(self, buffer: Buffer, position: Size) -> Address:
        if buffer.argument is None:
            base = self._scratch.offset(self._indices.scalar(buffer.offset), DType.U8)
        else:
            base = self._pointers[buffer.argument]
        shared, varying = self._indices.separate(position)
        start, lanes = base.offset(self._indices.scalar(shared), buffer.dtype), self._indices.lanes
        if varying == 0 or not lanes:
            return Address(start, buffer.dtype)
        step = substitute(varying, {lanes.lane: 1})
        is_regular = varying == step * of_atom(lanes.lane) and not free_indices(step)
        if is_regular and step == 1:
            return Address(start, buffer.dtype, lanes.count)
        stride = self._indices.scalar(step) if is_regular else None
        return Address(start, buffer.dtype, lanes.count, self._indices.vector(varying), stride)

    @contextmanager
    def _scope(self, *bound: Symbol) -> Iterator[None]:
        outer = self._indices.scope, self._bound, self._reloads
        self._indices.scope, self._bound = outer[0].new_child(), self._bound.union(bound)
        self._reloads = dict(self._reloads)
        yield
        self._indices.scope, self._bound, self._reloads = outer

    def _unsettled(self, statements: Sequence[Statement]) -> tuple[list[Value], list[Size]]:
        inner = statements_below(statements)
        roots, positions = values_used(inner), [position for statement in inner for position in _positions(statement)]

        def is_closed(value: Value) -> bool:
            return value.free <= self._bound or value in self._reloads

        return values_below(roots, is_closed, rare=False), positions

    def _hoist(self, statements: Sequence[Statement]) -> None:
        """Computes now whatever does not change inside the statements' loops."""
        values, positions = self._unsettled(statements)
        for value in values:
            if value.free <= self._bound:
                self.value(value)
            else:
                positions += value.positions
        for atom in (atom for position in dict.fromkeys(positions) for atom in atoms_of(position)):
            if isinstance(atom, Binary) and not self._indices.lanes and free_indices(of_atom(atom)) <= self._bound:
                self._indices.scalar(of_atom(atom))

    def _block(self, statements: Sequence[Statement]) -> None:
        for position, statement in enumerate(statements):
            match statement:
                case Store():
                    # An output may be the very memory that a later store's value comes from.
                    for later in statements[position:]:
                        if not isinstance(later, Store):
                            break
                        self.value(later.value)
                    self._store(statement)
                case Check():
                    self._check(statement)
                case Loop():
                    self._loop(statement)
                case When():
                    with self.function.when(self.value(statement.condition)), self._scope():
                        self._block(statement.body)
                case Intrinsic():
                    pointers = [self._address(*place).start for place in statement.addresses]
                    self.function.call_void(statement.name, [*pointers, *map(self._indices.scalar, statement.numbers)])

    def _store(self, store: Store) -> None:
        address = self._address(store.buffer, store.position)
        self._claim_ahead(store.buffer, address)
        address.store(self.value(store.value), self._tail_mask if self._must_mask(store) else None, self._tail_length)

    def _claim_ahead(self, buffer: Buffer, address: Address) -> None:
        """A store to a line that another core has read stalls until that copy is gone, unless it is claimed early."""
        nbytes = hint_of(buffer.length) * buffer.dtype.itemsize
        is_stream = self._claims_outputs and buffer.argument is not None and nbytes >= _STREAMED_BYTES
        if is_stream and address.lanes > 1 and not address.offsets:
            for line in range(0, address.lanes * buffer.dtype.itemsize, ALIGNMENT):
                address.start.offset(_CLAIM_DISTANCE + line, DType.U8).prefetch(for_writing=True)

    def _must_mask(self, store: Store) -> bool:
        """A tail in the middle of a loop has other elements after it, however the buffer is padded."""
        return not store.padded or bool(self._indices.lanes and self._indices.lanes.run)

    def _check(self, check: Check) -> None:
        failed = ~self.value(check.condition)
        with self.function.when((failed & self._tail_mask if self._tail_mask else failed).any()):
            code = self._argument(check.argument).load(DType.I64)
            self.function.instruction(f"atomicrmw max {self._status}, {code} monotonic")

    def _loop(self, loop: Loop) -> None:
        self._hoist([loop])
        values, stored_at = self._unsettled([loop])
        changing = [value for value in values if not value.free <= self._bound]
        lanes = choose_lanes(self.function.cpu, loop.over, changing, stored_at, len(loop.reductions))
        count, outer = lanes.count, self._indices.lanes
        assert not (outer and count > 1), "tiled loops do not nest"
        totals = [
            Variable(self._empty_total(reduction, count, outer.count if outer else count))
            for reduction in loop.reductions
        ]
        stop = self._indices.number(loop.over.stop)
        if count == 1:
            with self.function.loop(0, stop) as index, self._scope(loop.over.symbol):
                self._indices.scope[loop.over.symbol] = index
                self._step(loop, totals)
        elif lanes.run:
            with self.function.loop(0, stop / lanes.run) as stretch, self._scope():
                self._indices.scope[lanes.stretch] = stretch
                self._tiled_steps(loop, lanes, lanes.run, totals)
        else:
            self._tiled_steps(loop, lanes, loop.over.stop, totals)
        for reduction, total in zip(loop.reductions, totals, strict=True):
            result = total.get()
            while not outer and (half := result.lanes // 2):
                parts = [
                    result.shuffle(result, range(start, start + half)) if half > 1 else result.lane(start)
                    for start in (0, half)
                ]
                result = elementwise.apply(reduction.combiner, parts)
            self._indices.scope[reduction] = casts.cast(result, reduction.dtype)
        for store in statements_below(loop.body):
            if isinstance(store, Store) and store.reloaded:
                self._reloads[store.value] = Load(store.buffer, store.position)

    def _empty_total(self, reduction: Reduction, step: int, lanes: int) -> Register:
        dtype, limit = reduction.dtype, reduction.over.symbol.limit
        is_segment = bool(free_indices(reduction.over.stop))
        is_long = not isinstance(limit, int) or limit > step * _LONGEST_NARROW_SUM
        if dtype is DType.F32 and reduction.combiner == "add" and is_long and not is_segment:
            dtype = DType.F64
        return self.function.constant(identity_of(reduction.combiner, dtype), dtype, lanes)

    def _tiled_steps(self, loop: Loop, lanes: Lanes, length: Size, totals: list[Variable]) -> None:
        stop, limit = self._indices.scalar(length), lanes.length
        self._indices.lanes = lanes
        known = length if isinstance(length, int) else None
        whole = stop >> lanes.count.bit_length() - 1 if known is None else self.function.constant(known // lanes.count)
        if not isinstance(limit, int) or limit >= lanes.count:
            is_once = known is not None and known // lanes.count == 1  # LLVM would leave a loop of one trip.
            vectors = nullcontext(self.function.constant(0)) if is_once else self.function.loop(0, whole)
            with vectors as vector, self._scope(loop.over.symbol):
                self._indices.scope[lanes.vector] = vector
                self._step(loop, totals)
        if not is_multiple(length, lanes.count):
            left = casts.cast(stop & lanes.count - 1, DType.I32)
            with self.function.when(left.differs(0)), self._scope(loop.over.symbol):
                self._indices.scope[lanes.vector] = whole
                if known is None:
                    self._tail_mask = self.function.vector(range(lanes.count), DType.I32) < left
                else:
                    count = self._tail_length = known % lanes.count
                    self._tail_mask = self.function.vector([i < count for i in range(lanes.count)], DType.BOOL)
                self._step(loop, totals)
                self._tail_mask = self._tail_length = None
        self._indices.lanes = None

    def _step(self, loop: Loop, totals: list[Variable]) -> None:
        for reduction, total in zip(loop.reductions, totals, strict=True):
            so_far = total.get()
            value = casts.cast(self.value(reduction.operands[0]), so_far.dtype)
            combined = elementwise.apply(reduction.combiner, [so_far, value])
            total.set(self._tail_mask.select(combined, so_far) if self._tail_mask else combined)
            self._indices.scope[SoFar, reduction] = combined
        self._block(loop.body)
