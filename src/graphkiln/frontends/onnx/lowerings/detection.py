"""Object detection ops: non-maximum suppression and RoI align."""

import functools
import math

from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.indexing import checked
from graphkiln.frontends.onnx.lowerings.registry import chosen, clamp, flat, lowers, moved, scalar
from graphkiln.frontends.onnx.lowerings.resampling import Tap, neighbours, sampled
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import compaction, indexing, statistics
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.symbolic import Size

_smaller, _larger = (functools.partial(ops.elementwise, name) for name in ("min", "max"))


def _area(sides: Node) -> Node:
    return ops.reduce("mul", _larger(sides, 0), [sides.rank - 1])


@lowers("NonMaxSuppression")
def _suppress(
    context: Context,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    threshold: Node | None = None,
    center_point_box: int = 0,
) -> Node:
    """Each trip takes the best box that is left, for every image and class at once."""
    batch, classes, count = scores.shape
    boxes = ops.reshape(context.fit(boxes, (batch, count, 4)), (batch, 1, count, 4))
    first, second = (ops.narrow(boxes, 3, start, 2) for start in (0, 2))
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    low, high = _smaller(first, second), _larger(first, second)

    def is_running(taken: Node, left: Node) -> Node:
        return (taken < (scalar(most) if most else 0)) & ops.reduce("max", left, range(3))

    def take_best(taken: Node, left: Node) -> tuple[list[Node], list[Node]]:
        is_best = left & scores.equals(ops.reduce("max", ops.select(left, scores, -math.inf), [2], keep_axes=True))
        is_any, best = statistics.arg_extreme(is_best, "max", 2)
        picks: list[Node | int] = [0, ops.constant(0, DType.I64), indexing.along(best, 0, 4), 3]
        best_low, best_high = (ops.gather(corner, picks, (batch, classes, 1, 2)) for corner in (low, high))
        shared = _area(_smaller(high, best_high) - _larger(low, best_low))
        union = _area(high - low) + _area(best_high - best_low) - shared
        left &= ~(shared / union > (scalar(overlap) if overlap else 0)) & ops.iota(left.shape, 2).differs(best)
        return [taken + 1, left], [flat(ops.select(is_any, best, -1))]

    eligible = scores > scalar(threshold) if threshold else scores.equals(scores)
    _, (rounds,) = context.builder.stacking_while_loop(is_running, take_best, ops.constant(0, DType.I64), eligible)
    winners = ops.reshape(moved(rounds, 0, 1), (batch, classes, rounds.shape[0]))
    kept = compaction.true_positions(context.builder, winners >= 0)
    columns = [*compaction.coordinates(kept, winners.shape)[:2], indexing.take(flat(winners), kept, 0)]
    return ops.concat([indexing.along(column, 0, 2) for column in columns], 1)


@lowers("RoiAlign", widens=True)
def _align(
    context: Context,
    x: Node,
    boxes: Node,
    images: Node,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Node:
    """The work has the axes box, channel, cell row, cell column, sample row and sample column."""
    shifts = {"half_pixel": 0.5 * (context.version >= 16), "output_half_pixel": 0}
    shift, count = chosen(coordinate_transformation_mode, shifts), boxes.shape[0]
    corners = context.fit(boxes, (count, 4)) * spatial_scale - shift

    def samples_along(axis: int, cells: int) -> tuple[list[Tap], Node, Size]:
        start, stop = (indexing.along(ops.narrow(corners, 1, position - axis, 1), 0, 6) for position in (3, 5))
        cell = (stop - start if shift else _larger(stop - start, 1)) / cells
        wanted = ops.constant(sampling_ratio, x.dtype) if sampling_ratio > 0 else ops.elementwise("ceil", cell)
        (most,) = context.sizes(
            ops.cast(_larger(ops.reduce("max", wanted, range(wanted.rank)), 1), DType.I64), "samples"
        )
        number, sample = (
            ops.cast(indexing.along(ops.iota([n]), at, 6), x.dtype) for n, at in ((cells, axis), (most, axis + 2))
        )
        at, size = start + number * cell + (sample + 0.5) * cell / wanted, size_as(x.shape[axis], x.dtype)
        counts = (sample < wanted) & (at >= -1) & (at <= size)
        taps = [(place, ops.select(counts, weight, 0)) for place, weight in neighbours(clamp(at, 0, size - 1))]
        return taps, sample < wanted, most

    rows, columns = samples_along(2, output_height), samples_along(3, output_width)
    shape = (count, x.shape[1], output_height, output_width, rows[2], columns[2])
    images = indexing.along(checked(context, context.fit(images, [count]), x.shape[0], wraps=False), 0, 6)
    terms, exists = sampled(x, [images, 1], [rows[0], columns[0]], shape), ops.broadcast(rows[1] & columns[1], shape)
    if chosen(mode, {"avg": False, "max": True}):
        peaks = ops.reduce("max", ops.select(exists, functools.reduce(_larger, terms), -math.inf), [4, 5])
        return ops.select(ops.reduce("max", exists, [4, 5]), peaks, 0)
    return ops.reduce("add", sum(terms[1:], terms[0]), [4, 5]) / _larger(
        ops.reduce("add", ops.cast(exists, x.dtype), [4, 5]), 1
    )
