"""Products of 8-bit integers."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require


def _centred(x: Node, zero: Node | None) -> Node:
    wide = ops.cast(x, DType.I32)
    return wide - ops.cast(zero, DType.I32) if zero else wide


@ops.composite
def integer_matmul(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """`(a - a_zero) @ (b - b_zero)` in int32, exactly, for uint8 or int8 operands.

    `a` is `[*batch, m, k]`, and `b` is `[k, n]` or `[*batch, k, n]`. A zero point broadcasts to its operand, and is
    the same all along `k`: a scalar, `[..., m, 1]` for `a`, or `[n]` or `[..., 1, n]` for `b`.
    """
    require({a.dtype, b.dtype} <= {DType.U8, DType.I8}, "takes uint8 or int8 operands")
    batch = "abcdefghij"[: a.rank - 2]
    return ops.contract(f"{batch}mk,{batch * (b.rank > 2)}kn->{batch}mn", _centred(a, a_zero), _centred(b, b_zero))
