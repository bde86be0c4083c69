"""Stable sorting and searching along the last axis. The two zeros compare equal, and NaN is the largest value."""

import math

from graphkiln.ir import Builder, DType, Node, ops
from graphkiln.ir.library.indexing import take, take_along_rows
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, product

_DIGIT_BITS = 8
_LONGEST_COUNTED = 64  # Up to here, comparing all pairs is quicker than a radix sort.
_MOST_ROUNDS = 8


def _sort_keys(x: Node) -> Node:
    """Unsigned integers in the order of the values."""
    if x.dtype is DType.BOOL:
        return ops.cast(x, DType.U8)
    unsigned, sign = DType(f"uint{x.dtype.bits}"), 1 << x.dtype.bits - 1
    bits = ops.bitcast(x, unsigned)
    if not x.dtype.is_float:
        return bits ^ sign if x.dtype.is_signed_integer else bits
    return ops.select(x.differs(x), unsigned.highest, ops.select(x < 0, ~bits, bits | sign))


def sorting_order(builder: Builder, x: Node, descending: bool = False, count: Size | None = None) -> Node:
    """The positions that sort each row, or only the first `count` of them."""
    count = x.shape[-1] if count is None else count
    if x.numel == 0 or count == 0 or x.shape[-1] == 1:
        return ops.constant(0, DType.I64, (*x.shape[:-1], count))
    keys = _sort_keys(x)
    return _smallest(builder, ~keys if descending else keys, count)


def _smallest(builder: Builder, keys: Node, count: Size) -> Node:
    length = keys.shape[-1]
    if isinstance(count, int):
        width = math.isqrt(length // count) if isinstance(length, int) and count > 1 else 0
        if width >= (8 if count <= _MOST_ROUNDS else 3):  # Narrow chunks save too little beside a few rounds.
            return _through_chunks(builder, keys, count, width)
        if count <= _MOST_ROUNDS and count != length:
            return _one_by_one(keys, count)
    if at_most(length, _LONGEST_COUNTED):
        return _by_counting(keys, count)
    return ops.narrow(_by_digits(builder, keys), -1, 0, count)


def _through_chunks(builder: Builder, keys: Node, count: int, width: int) -> Node:
    """The `count` smallest keys lie in the `count` chunks whose own smallest come first."""
    *rows, length = keys.shape
    chunks, untouched = ceil_divide(length, width), [0] * len(rows)
    keys = ops.pad(keys, [*untouched, 0], [*untouched, chunks * width - length], keys.dtype.highest)
    chosen = _smallest(builder, ops.reduce("min", ops.reshape(keys, (*rows, chunks, width)), [-1]), count)
    chosen = take_along_rows(chosen, sorting_order(builder, ops.cast(chosen, DType.I32)))
    members = ops.reshape(chosen * width, (*rows, count, 1)) + ops.iota([width])
    candidates = ops.reshape(members, (*rows, count * width))
    return take_along_rows(candidates, _smallest(builder, take_along_rows(keys, candidates), count))


def _one_by_one(keys: Node, count: int) -> Node:
    at, found = ops.iota(keys.shape, -1), []
    is_left = ops.constant(True, DType.BOOL)
    for _ in range(count):
        least = ops.reduce("min", ops.select(is_left, keys, keys.dtype.highest), [-1], keep_axes=True)
        is_least = keys.equals(least)
        found.append(ops.reduce("min", ops.select(is_left & is_least, at, DType.I64.highest), [-1], keep_axes=True))
        is_left = (keys > least) | (is_least & (at > found[-1]))
    return ops.concat(found, -1)


def _by_counting(keys: Node, count: Size) -> Node:
    """An element's place is the number of those that come before it."""
    *rows, length = keys.shape

    def numbers(*shape: Size) -> Node:
        return ops.reshape(ops.cast(ops.iota([product(shape)]), DType.I32), shape)

    other, own = ops.reshape(keys, (*rows, length, 1)), ops.reshape(keys, (*rows, 1, length))
    comes_before = (other < own) | (other.equals(own) & (numbers(length, 1) < numbers(length)))
    places = ops.reshape(ops.reduce("add", ops.cast(comes_before, DType.I32), [-2]), other.shape)
    return ops.cast(
        ops.reduce("add", ops.select(places.equals(numbers(count)), numbers(length, 1), 0), [-2]), DType.I64
    )


def _by_digits(builder: Builder, keys: Node) -> Node:
    """A radix sort of all rows at once, with one trip for each byte and a last pass that parts the rows."""
    flat, length, rows = ops.reshape(keys, [keys.numel]), ops.size_value(keys.shape[-1]), product(keys.shape[:-1])

    def regrouped(order: Node, groups: Node, count: Size) -> Node:
        return take(order, ops.narrow(ops.bucket(groups, count), 0, count + 1, keys.numel), 0)

    def by_next_digit(order: Node, shift: Node) -> tuple[list[Node], list[Node]]:
        digits = ops.elementwise("shr", take(flat, order, 0), shift) & (1 << _DIGIT_BITS) - 1
        return [regrouped(order, ops.cast(digits, DType.I64), 1 << _DIGIT_BITS), shift + _DIGIT_BITS], []

    start = [ops.iota(flat.shape), ops.constant(0, keys.dtype)]
    order = builder.scan(by_next_digit, start, trips=keys.dtype.bits // _DIGIT_BITS)[0][0]
    if rows != 1:
        order = ops.elementwise("rem", regrouped(order, order / length, rows), length)
    return ops.reshape(order, keys.shape)


def insertion_points(builder: Builder, rows: Node, values: Node, after_equals: bool) -> Node:
    """A binary search. `rows` is a vector, or has the leading axes of `values`."""

    def halved(start: Node, end: Node) -> list[Node]:
        middle = ops.elementwise("shr", start + end, 1)
        element = take(rows, middle, 0) if rows.rank == 1 else take_along_rows(rows, middle)
        goes_left = (element > values if after_equals else element >= values) | start.equals(end)
        return [ops.select(goes_left, start, middle + 1), ops.select(goes_left, middle, end)]

    def is_open(start: Node, end: Node) -> Node:
        return ops.reduce("max", start < end, range(values.rank))

    length = rows.shape[-1]
    bounds = [ops.broadcast(ops.size_value(bound), values.shape) for bound in (0, length)]
    if not isinstance(length, int):
        return builder.while_loop(is_open, halved, *bounds)[0]
    for _ in range(length.bit_length()):
        bounds = halved(*bounds)
    return bounds[0]
