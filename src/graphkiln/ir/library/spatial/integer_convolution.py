"""Exact convolution of 8-bit integers with zero points."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library.indexing import along
from graphkiln.ir.library.quantized import BYTES, centred, rebased
from graphkiln.ir.library.spatial.convolution import Geometry, convolution
from graphkiln.ir.symbolic import Shape


@ops.composite
def integer_convolution(
    x: Node, weight: Node, x_zero: Node, weight_zero: Node | None, geometry: Geometry, counts: Shape
) -> Node:
    """`convolution(x - x_zero, weight - weight_zero)` in int32, exactly. The weights may have a zero for each output.

    The bytes are multiplied as they are, with `x_zero` for padding, and the zeros are corrected for afterwards.
    """
    require({x.dtype, weight.dtype} <= BYTES and not x_zero.rank, "takes uint8 or int8 operands, and one zero for x")
    require(x_zero.dtype is x.dtype and (weight_zero or weight).dtype is weight.dtype, "a zero differs in dtype")
    if weight.dtype is DType.U8:
        weight_zero = rebased(weight_zero or ops.constant(0, DType.U8), DType.I8)
    x, x_zero, weight = rebased(x, DType.U8), rebased(x_zero, DType.U8), rebased(weight, DType.I8)
    axes = geometry.windows(counts, weight.shape[2:])
    before, after = zip(*(axis.overhang(size) for axis, size in zip(axes, x.shape[2:], strict=True)), strict=True)
    shape = *x.shape[:2], *map(sum, zip(before, x.shape[2:], after, strict=True))
    padded = ops.cast(ops.place(ops.broadcast(x_zero, shape), x, (0, 0, *before)), DType.I32)
    inside = geometry._replace(padding=tuple(low - added for low, added in zip(geometry.padding, before, strict=True)))
    totals = convolution(padded, ops.cast(weight, DType.I32), inside, counts)
    if weight_zero:
        weight_zero = ops.broadcast(weight_zero, weight.shape[:1])
        ones = ops.constant(1, DType.I32, (geometry.groups, *weight.shape[1:]))
        outputs = weight.shape[0] // geometry.groups
        sums = ops.remap(
            convolution(padded, ones, inside, counts), totals.shape, lambda n, o, *at: (n, o // outputs, *at)
        )
        totals -= sums * along(ops.cast(weight_zero, DType.I32), 1, x.rank)
    weight_sums = ops.reduce("add", centred(weight, weight_zero and along(weight_zero, 0, x.rank)), range(1, x.rank))
    return totals - along(weight_sums * ops.cast(x_zero, DType.I32), 1, x.rank)
