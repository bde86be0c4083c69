"""Pooling over channels-first tensors, computed channels-last."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.dtypes import Scalar
from graphkiln.ir.library.indexing import flat_positions
from graphkiln.ir.library.spatial.windows import Window, channels_first, channels_last, windows
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, divides, maximum, product

Windows = tuple[Window, ...]


def _patches(x: Node, axes: Windows, fill: Scalar = 0) -> Node:
    """With `ceil_mode`, a window may be far larger than its image."""
    return windows(x, [axis.trimmed(size)[0] for axis, size in zip(axes, x.shape[1:-1], strict=True)], fill)


def _over_taps(combiner: str, patches: Node, keep_axes: bool = False) -> Node:
    return ops.reduce(combiner, patches, range(patches.rank // 2, patches.rank - 1), keep_axes)


def _positions(sizes: Shape) -> Node:
    """Each pixel's row-major number, as `[1, *sizes, 1]`."""
    dtype = DType.I32 if at_most(product(sizes), int(DType.I32.highest)) else DType.I64
    return ops.reshape(ops.cast(ops.iota([product(sizes)]), dtype), (1, *sizes, 1))


def _covering(y: Node, axes: Windows, sizes: Shape) -> Node:
    """For each input pixel, the results of all windows whose span may hold it: `[batch, *sizes, *windows, channels]`.

    Candidate `j` of pixel `h` is window `(h - start) // step - j`. Windows that do not exist give zero.
    """
    counts = [ceil_divide(axis.tap_step * (axis.taps - 1) + 1, axis.step) for axis in axes]
    before = [count - 1 for count in counts]
    after = [
        maximum(0, (size - 1 - axis.start) // axis.step + 1 - axis.places)
        for axis, size in zip(axes, sizes, strict=True)
    ]

    def index_map(*at: Size) -> list[Size]:
        places = zip(axes, before, at[1:], at[1 + len(axes) :], strict=False)
        return [at[0], *(low + (h - axis.start) // axis.step - j for axis, low, h, j in places), at[-1]]

    padded = ops.pad(y, (0, *before, 0), (0, *after, 0))
    return ops.remap(padded, (y.shape[0], *sizes, *counts, y.shape[-1]), index_map)


@ops.composite
def max_pool(x: Node, axes: Windows) -> tuple[Node, Node]:
    """The maxima, and the pixel number of each: the first among equals, and the last NaN."""
    numbers = _positions(x.shape[2:])
    return _peaks(_patches(channels_last(x), axes, x.dtype.lowest), _patches(numbers, axes, numbers.dtype.highest))


def _peaks(patches: Node, numbers: Node) -> tuple[Node, Node]:
    peaks = _over_taps("max", patches, keep_axes=True)
    among_equals = ops.select(patches.equals(peaks), numbers, numbers.dtype.highest)
    chosen = ops.elementwise("abs", _over_taps("min", ops.select(patches.differs(patches), -numbers, among_equals)))
    return channels_first(ops.reshape(peaks, chosen.shape)), channels_first(ops.cast(chosen, DType.I64))


@ops.composite
def max_pool_gradient(dy: Node, chosen: Node, axes: Windows, sizes: Shape) -> Node:
    numbers = _positions(sizes)
    chosen = _covering(ops.cast(channels_last(chosen), numbers.dtype), axes, sizes)
    own = ops.reshape(numbers, (1, *sizes, *[1] * len(axes), 1))
    return channels_first(
        _over_taps("add", ops.select(chosen.equals(own), _covering(channels_last(dy), axes, sizes), 0))
    )


def _divisors(axes: Windows, sizes: Shape, dtype: DType, counts_padding: bool) -> Node:
    if counts_padding:
        sizes = tuple(size - 2 * axis.start for axis, size in zip(axes, sizes, strict=True))
        axes = tuple(axis._replace(start=0) for axis in axes)
    return _over_taps("add", _patches(ops.constant(1, dtype, (1, *sizes, 1)), axes))


@ops.composite
def average_pool(x: Node, axes: Windows, counts_padding: bool, divisor: int | None) -> Node:
    totals = _over_taps("add", _patches(channels_last(x), axes))
    return channels_first(totals / (divisor or _divisors(axes, x.shape[2:], x.dtype, counts_padding)))


@ops.composite
def average_pool_gradient(dy: Node, axes: Windows, sizes: Shape, counts_padding: bool, divisor: int | None) -> Node:
    shares = _covering(channels_last(dy) / (divisor or _divisors(axes, sizes, dy.dtype, counts_padding)), axes, sizes)
    for number, axis in enumerate(axes, 1):
        if not isinstance(axis.taps, int) or axis.taps % axis.step:
            pixel, candidate = (ops.iota(shares.shape, axis) for axis in (number, number + len(axes)))
            tap = ops.elementwise("rem", pixel - ops.size_value(axis.start), axis.step) + candidate * axis.step
            shares = ops.select(tap < ops.size_value(axis.taps), shares, 0)
    return channels_first(_over_taps("add", shares))


def _spans(count: Size, total: Size) -> tuple[Node, Node]:
    """Cell `i` of `count` overlaps cells `first[i]` to `stop[i]` of `total`, when both divide one axis."""
    cell = ops.iota([count, 1])
    first = cell * ops.size_value(total) / ops.size_value(count)
    return first, ((cell + 1) * ops.size_value(total) + ops.size_value(count - 1)) / ops.size_value(count)


def _summed_overlaps(x: Node, axis: int, count: Size) -> Node:
    """Divides an axis into `count` cells, and gives each the sum of the elements that it overlaps."""
    first, stop = _spans(count, x.shape[axis])
    most = ceil_divide(x.shape[axis], count) + 1
    members = first + ops.iota([count, most], 1)
    trailing = (count, most, *[1] * (x.rank - axis - 1))
    picks = [*range(axis), ops.reshape(members, trailing), *range(axis + 2, x.rank + 1)]
    taken = ops.gather(x, picks, with_axis(x.shape, axis, count, most))
    return ops.reduce("add", ops.select(ops.reshape(members < stop, trailing), taken, 0), [axis + 1])


def _per_member(x: Node, axis: int, total: Size) -> Node:
    first, stop = _spans(x.shape[axis], total)
    return x / ops.reshape(ops.cast(stop - first, x.dtype), (x.shape[axis], *[1] * (x.rank - axis - 1)))


@ops.composite
def adaptive_average_pool(x: Node, counts: Shape) -> Node:
    for axis, count in enumerate(counts, x.rank - len(counts)):
        if count != x.shape[axis]:
            x = _per_member(_summed_overlaps(x, axis, count), axis, x.shape[axis])
    return x


@ops.composite
def adaptive_average_pool_gradient(dy: Node, sizes: Shape) -> Node:
    """Overlap is mutual, so the gradient is the same sum in the other direction."""
    for axis, size in enumerate(sizes, dy.rank - len(sizes)):
        if size != dy.shape[axis]:
            dy = _summed_overlaps(_per_member(dy, axis, size), axis, size)
    return dy


def adaptive_max_pool(x: Node, counts: Shape) -> tuple[Node, Node]:
    """As `max_pool`. A window that is shorter than the longest repeats its last element."""
    rank, sizes, indices = len(counts), x.shape[2:], []
    for axis, (count, size) in enumerate(zip(counts, sizes, strict=True)):
        first, stop = _spans(count, size)
        most = size // count if divides(count, size) else ceil_divide(size, count) + 1
        members = ops.elementwise("min", first + ops.iota([count, most], 1), stop - 1)
        indices.append(ops.reshape(members, (*[1] * (1 + axis), count, *[1] * (rank - 1), most, *[1] * (rank - axis))))
    numbers = flat_positions(indices, sizes)
    patches = ops.gather(channels_last(x), [0, *indices, 2 * rank + 1], (x.shape[0], *numbers.shape[1:-1], x.shape[1]))
    return _peaks(patches, numbers)
