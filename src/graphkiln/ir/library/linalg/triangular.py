"""Small batched triangular solves, as a product with the inverse, which is formed in float64 by block doubling."""

from graphkiln.ir import DType, Node, ops

LARGEST_ORDER = 128  # The inverse costs the cube of it, however few columns there are to solve for.


def _product(a: Node, b: Node) -> Node:
    return ops.contract("bjmk,bjkn->bjmn", a, b)


def _doubled(matrices: Node, inverses: Node) -> Node:
    """From the inverses of the diagonal blocks, `[batch, blocks, size, size]`, those of blocks twice as large."""
    batch, blocks, size, _ = inverses.shape
    shape = batch, blocks // 2, size, size
    upper = ops.remap(inverses, shape, lambda b, j, row, column: (b, 2 * j, row, column))
    lower = ops.remap(inverses, shape, lambda b, j, row, column: (b, 2 * j + 1, row, column))
    corner = ops.remap(matrices, shape, lambda b, j, row, column: (b, (2 * j + 1) * size + row, 2 * j * size + column))
    bottom = ops.concat([-_product(lower, _product(corner, upper)), lower], 3)
    return ops.concat([ops.pad(upper, [0] * 4, [0, 0, 0, size]), bottom], 2)


def _inverse(matrices: Node, order: int) -> Node:
    padded = 1 << (order - 1).bit_length()
    diagonal = ops.remap(matrices, (matrices.shape[0], order, 1, 1), lambda b, j, *_: (b, j, j))
    inverses = ops.pad(1 / diagonal, [0] * 4, [0, padded - order, 0, 0], 1)
    matrices = ops.pad(matrices, [0] * 3, [0, padded - order, padded - order])
    while inverses.shape[1] != 1:
        inverses = _doubled(matrices, inverses)
    return ops.remap(inverses, (matrices.shape[0], order, order), lambda b, row, column: (b, 0, row, column))


def _flipped(x: Node, axis: int) -> Node:
    return ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def solve(matrices: Node, sides: Node, upper: bool, unit: bool) -> Node:
    """`[batch, order, order]` and `[batch, order, columns]` give the solutions. The other triangle is not read."""
    order = matrices.shape[1]
    assert isinstance(order, int)
    if upper:
        return _flipped(solve(_flipped(_flipped(matrices, 1), 2), _flipped(sides, 1), False, unit), 1)
    row, column = (ops.iota(matrices.shape, axis) for axis in (1, 2))
    identity = ops.cast(row.equals(column), matrices.dtype)
    matrices = ops.select(row > column if unit else row >= column, matrices, identity)
    inverse = ops.cast(_inverse(ops.cast(matrices, DType.F64), order), sides.dtype)
    solutions = ops.contract("bmk,bkn->bmn", inverse, sides)
    if sides.dtype is not DType.F64:
        return solutions
    # There is no wider type for the inverse, so one step of refinement stands in.
    return solutions + ops.contract("bmk,bkn->bmn", inverse, sides - ops.contract("bmk,bkn->bmn", matrices, solutions))
