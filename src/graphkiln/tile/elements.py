"""Lowers the nodes of a kernel's body to expressions for one element. Views become index arithmetic and masks."""

from collections.abc import Callable

from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.maps import CAST, COPY
from graphkiln.ir.ops.quantized import DECODE, DEQUANTIZE, NIBBLES
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, REDUCE, REPAIR, SEGMENT_REDUCE, identity_of, row_length
from graphkiln.ir.ops.sources import CONSTANT, IOTA, PARAMETER, RANDOM, SIZE, random_word
from graphkiln.ir.ops.updates import STORED_ROWS, UPDATED, stored_count
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, axis_symbol, flatten, source_index, unflatten, with_axis
from graphkiln.ir.symbolic import Shape, Size, at_most, maximum, substitute
from graphkiln.tile.program import (
    Apply,
    Buffer,
    Check,
    Constant,
    Index,
    Load,
    Program,
    Range,
    Rarely,
    Reduction,
    Statement,
    Store,
    Value,
)

Mask = Value | None
_TRUE = Constant(True, DType.BOOL)


def loop_extent(output: Node) -> Size:
    """How many positions a loop visits to make this output."""
    if output.op is STORED_ROWS:
        return stored_count(output)
    return output.inputs[0].numel if output.op in (CHECK, BLOCK_REDUCE) else output.numel


def _both(*conditions: Mask) -> Mask:
    joined = None
    for condition in filter(None, conditions):
        joined = joined & condition if joined else condition
    return joined


def _within(index: Size, count: Size) -> Mask:
    if at_most(0, index) and at_most(index, count - 1):
        return None
    return Index(index, DType.U64) < Index(count, DType.U64)  # Unsigned, a negative index is too large.


class Elements:
    """Builds and memoises the expression for each node at each index.

    Arguments are numbered as the runtime passes them: the body's parameters, then its outputs.
    """

    def __init__(self, body: Graph, program: Program) -> None:
        self.body, self.program = body, program
        self._inputs = {node: Buffer(node.dtype, node.numel, i) for i, node in enumerate(body.parameters)}
        self._known: dict[tuple[Node, Size, Mask], Value] = {}
        self._given: dict[Node, Value] = {}
        self._row: tuple[Size, Range] | None = None

    def output_buffer(self, number: int) -> Buffer:
        node = self.body.outputs[number]
        return Buffer(node.dtype, node.numel, len(self.body.parameters) + number)

    def give(self, node: Node, value: Value) -> None:
        """Sets a node that fusion lets the body read only at the loop's own position."""
        self._given[node] = value

    def enter_row(self, row: Size, columns: Range) -> None:
        self._row = row, columns

    def flat(self, node: Node, position: Size) -> Value:
        return self.at(node, unflatten(position, node.shape))

    def at(self, node: Node, index: Shape, mask: Mask = None) -> Value:
        if node in self._given:
            return self._given[node]
        key = node, flatten(index, node.shape), mask
        if key not in self._known:
            self._known[key] = self._compute(node, index, key[1], mask)
        return self._known[key]

    def write(self, number: int, position: Size, row: Size = 0, column: Size = 0) -> Statement:
        """Produces an output at a flat position, which is also given as a row and column of the loop."""
        node = self.body.outputs[number]
        if not isinstance(node.type, Tensor):
            return Check(self.flat(node.inputs[0], position), len(self.body.parameters) + number)
        buffer = self.output_buffer(number)
        if node.op is STORED_ROWS:
            return self._store_row(node, buffer, position)
        if node.op is not BLOCK_REDUCE:
            return Store(buffer, position, self.flat(node, position))
        combiner, block = node.attrs["combiner"], node.attrs["block"]
        target = flatten((row // block, column), node.shape)
        fresh = Constant(identity_of(combiner, node.dtype), node.dtype)
        so_far = Index(row % block).equals(0).select(fresh, Load(buffer, target, after=row))
        return Store(buffer, target, Apply(combiner, [so_far, self.flat(node.inputs[0], position)]))

    def _store_row(self, node: Node, buffer: Buffer, position: Size) -> Store:
        old, rows, winners, targets = node.inputs
        number, *rest = unflatten(position, rows.shape)
        index = self._clamped(self.at(targets, (number,)), winners.numel), *rest
        place = substitute(node.attrs["position"], {axis_symbol(axis): at for axis, at in enumerate(index)})
        return Store(buffer, place, self._new_row_or(Load(self._inputs[old], place), node, index, None))

    def _clamped(self, index: Value, size: Size) -> Size:
        below = Apply("min", [index, Index(size - 1)])
        return self.program.indirect(Apply("max", [below, Constant(0, DType.I64)]), maximum(size, 1))

    def _new_row_or(self, old: Value, node: Node, index: Shape, mask: Mask) -> Value:
        rows, winners = node.inputs[1:3]
        winner = self.at(winners, index[:1], mask)
        new = self.at(rows, (self._clamped(winner, rows.shape[0]), *index[1:]), _both(mask, _within(0, rows.numel)))
        return (winner < 0).select(old, new)

    def _updated(self, node: Node, index: Shape, mask: Mask) -> Value:
        return self._new_row_or(self.at(node.inputs[0], index, mask), node, index, mask)

    def _compute(self, node: Node, index: Shape, position: Size, mask: Mask) -> Value:
        if node.op is PARAMETER:
            return Load(self._inputs[node], 0) if node.numel == 1 else Load(self._inputs[node], position, mask)
        if node.op.source_index:
            return self.at(node.inputs[0], source_index(node, index), mask)
        if special := _SPECIAL.get(node.op):
            return special(self, node, index, mask)
        if (
            node.op is CAST
            and node.dtype.is_integer
            and isinstance(whole := self.at(node.inputs[0], index, mask), Index)
        ):
            return Index(whole.positions[0], node.dtype) if whole.dtype is DType.I64 else whole.cast(node.dtype)
        operands = [self.at(operand, index, mask) if operand.rank else self.at(operand, ()) for operand in node.inputs]
        return operands[0] if node.op is COPY else Apply(node.op.name, operands, node.dtype)

    def _random(self, node: Node, index: Shape, mask: Mask) -> Value:
        position = flatten(index, node.shape)
        is_short = at_most(node.numel, 1 << 32)
        halves = Index(position, DType.U32), Index(0 if is_short else position // (1 << 32), DType.U32)
        seed, stream = self.at(node.inputs[0], ()).cast(DType.U64), Index(node.attrs["stream"], DType.U64)
        word: Value = random_word(seed, stream, halves, lambda value: value.cast(DType.U32))
        return word

    def _place(self, node: Node, index: Shape, mask: Mask) -> Value:
        base, x = node.inputs
        inner, conditions = [], []
        for at, start, step, size in zip(index, node.attrs["starts"], node.attrs["steps"], x.shape, strict=True):
            inner.append((at - start) // step)
            covered = step == 1 and at_most(start, 0) and at_most(node.shape[len(inner) - 1], start + size)
            conditions += [None if covered else _within(inner[-1], size), _within((at - start) % step, 1)]
        inside = _both(*conditions)
        placed = self.at(x, tuple(inner), _both(mask, inside))
        return inside.select(placed, self.at(base, index, mask)) if inside else placed

    def _concat(self, node: Node, index: Shape, mask: Mask) -> Value:
        axis, start = node.attrs["axis"], 0 * node.numel
        result = None
        for part in node.inputs:
            inside = _within(index[axis] - start, part.shape[axis])
            value = self.at(part, with_axis(index, axis, index[axis] - start), _both(mask, inside))
            result = (inside or _TRUE).select(value, result) if result else value
            start += part.shape[axis]
        assert result
        return result

    def _gather(self, node: Node, index: Shape, mask: Mask) -> Value:
        x, *indices = node.inputs
        given = iter(indices)
        picks = []
        for axis, size in zip(node.attrs["axes"], x.shape, strict=True):
            if axis is None:
                picks.append(self._clamped(self.at(next(given), index, mask), size))
            else:
                picks.append(index[axis])
        return self.at(x, tuple(picks), _both(mask, _within(0, x.numel)))

    def _nibbles(self, node: Node, index: Shape, mask: Mask) -> Value:
        axis = node.attrs["axis"]
        pair = self.at(node.inputs[0], with_axis(index, axis, index[axis] // 2), mask)
        return Index(index[axis] % 2).equals(0).select(pair & Constant(15, DType.U8), pair >> 4)

    def _dequantize(self, node: Node, index: Shape, mask: Mask) -> Value:
        code = self.at(node.inputs[0], index, mask).cast(node.dtype)
        scale = self.at(node.inputs[1], (*index[:-1], index[-1] // node.attrs["block"]), mask).cast(node.dtype)
        return (code + -int(node.attrs["zero"])) * scale

    def _decode(self, node: Node, index: Shape, mask: Mask) -> Value:
        (codes, scales, *zeros), (row, column), bits = node.inputs, index, node.attrs["bits"]
        byte = self.at(codes, (row // (8 // bits), column), mask).cast(DType.I32)
        code = Apply("shr", [byte, Index(row % (8 // bits) * bits, DType.I32)]) & Constant(2**bits - 1, DType.I32)
        block = row // (node.shape[0] // scales.shape[0]), column
        # A tree of selects is quicker than a gather from so small a table.
        values: list[Value] = [Constant(level, node.dtype) for level in node.attrs["levels"]]
        for bit in range(0 if zeros else bits):
            is_clear = (code & Constant(1 << bit, DType.I32)).equals(0)
            values = [is_clear.select(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
        for zero in zeros:
            offset = self.at(zero, block, mask) if zero.rank else self.at(zero, ())
            values = [Apply("sub", [code.cast(node.dtype), offset.cast(node.dtype)])]
        return values[0] * self.at(scales, block, mask).cast(node.dtype)

    def _reduce(self, node: Node, index: Shape, mask: Mask) -> Value:
        (x,), combiner = node.inputs, node.attrs["combiner"]
        if (width := row_length(node)) is not None:
            assert self._row
            row, columns = self._row
            operand = self.flat(x, row * width + columns.index)
            self.give(node, Reduction(combiner, operand, columns, after=row))
            return self._given[node]
        ranges = {axis: self.program.range(x.shape[axis]) for axis in node.attrs["axes"]}
        kept = iter(index)
        value = self.at(x, tuple(ranges[axis].index if axis in ranges else next(kept) for axis in range(x.rank)))
        for over in reversed(ranges.values()):
            value = Reduction(combiner, value, over)
        return value

    def _repair(self, node: Node, index: Shape, mask: Mask) -> Value:
        quick, sides = self.at(node.inputs[0], index, mask), (node.attrs["left"], node.attrs["right"])
        sizes = zip(sides[0], node.inputs[1].shape, strict=True)
        ranges = {letter: self.program.range(size) for letter, size in sizes if letter not in node.attrs["result"]}
        at = dict(zip(node.attrs["result"], index, strict=True)) | {name: over.index for name, over in ranges.items()}
        a, b = (
            self.at(x, tuple(map(at.__getitem__, side)), mask) for x, side in zip(node.inputs[1:], sides, strict=True)
        )
        total = a * b
        for over in reversed(ranges.values()):
            total = Reduction("add", total, over, after=flatten(index, node.shape))
        is_finite = Apply("abs", [quick]) < node.dtype.highest
        return Rarely(Apply("not", [is_finite]), total, quick)

    def _segment_reduce(self, node: Node, index: Shape, mask: Mask) -> Value:
        values, buckets = node.inputs
        total = values.shape[0]
        start, stop = (self.program.indirect(self.at(buckets, (index[0] + end,)), total + 1) for end in (0, 1))
        members = self.program.range(stop - start, limit=total)
        source = self.at(buckets, (node.shape[0] + 1 + start + members.index,))
        value = self.at(values, (self.program.indirect(source, total), *index[1:]))
        return Reduction(node.attrs["combiner"], value, members)


_SPECIAL: dict[object, Callable[[Elements, Node, Shape, Mask], Value]] = {
    CONSTANT: lambda self, node, index, mask: Constant(node.attrs["value"], node.dtype),
    SIZE: lambda self, node, index, mask: Index(node.attrs["size"]),
    IOTA: lambda self, node, index, mask: Index(index[node.attrs["axis"]]),
    RANDOM: Elements._random,
    PLACE: Elements._place,
    CONCAT: Elements._concat,
    GATHER: Elements._gather,
    UPDATED: Elements._updated,
    NIBBLES: Elements._nibbles,
    DEQUANTIZE: Elements._dequantize,
    DECODE: Elements._decode,
    REDUCE: Elements._reduce,
    REPAIR: Elements._repair,
    SEGMENT_REDUCE: Elements._segment_reduce,
}
