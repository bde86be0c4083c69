"""Elementwise functions that are a few primitives each.

Like the rest of the library, they compute in their operands' dtype. Callers widen half-precision values first.
"""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.symbolic import Size


def size_as(size: Size, dtype: DType) -> Node:
    return ops.constant(size, dtype) if isinstance(size, int) else ops.cast(ops.size_value(size), dtype)


def is_nan(x: Node) -> Node:
    return x.differs(x)


def rsqrt(x: Node) -> Node:
    return 1 / ops.elementwise("sqrt", x)


def sign(x: Node) -> Node:
    """Zero for NaN."""
    return x if x.dtype is DType.BOOL else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


def sign_bit(x: Node) -> Node:
    return (ops.bitcast(x, DType(f"int{x.dtype.bits}")) if x.dtype.is_float else x) < 0


def copy_sign(magnitude: Node, signed: Node) -> Node:
    positive = ops.elementwise("abs", magnitude)
    return ops.select(sign_bit(signed), -positive, positive)


def _rounds_up(truncated_remainder: Node, divisor: Node) -> Node:
    """Where rounding a quotient toward zero differs from rounding it down."""
    return truncated_remainder.differs(0) & (truncated_remainder < 0).differs(divisor < 0)


def remainder(x: Node, y: Node) -> Node:
    """Takes the divisor's sign."""
    rest = ops.elementwise("rem", x, y)
    return ops.select(_rounds_up(rest, y), rest + y, rest)


def floor_divide(x: Node, y: Node) -> Node:
    """As Python's `//`. Flooring `x / y` would not do: `1.0 / 0.1` rounds up to 10."""
    rest = ops.elementwise("rem", x, y)
    excess = ops.cast(_rounds_up(rest, y), x.dtype)
    if not x.dtype.is_float:
        return x / y - excess
    nearly_whole = (x - rest) / y - excess
    floor = ops.elementwise("floor", nearly_whole)
    whole = ops.select(nearly_whole - floor > 0.5, floor + 1, floor)
    return ops.select(y.equals(0), x / y, ops.select(nearly_whole.equals(0), copy_sign(whole, x / y), whole))


def power(x: Node, exponent: float) -> Node:
    """The common exponents multiply or take a root, as PyTorch's do."""
    if exponent in (0, 1, 2, 3):
        return (ops.constant(1, x.dtype, x.shape), x, x * x, x * x * x)[int(exponent)]
    if x.dtype.is_float and exponent == 0.5:
        return ops.elementwise("sqrt", x)
    if x.dtype.is_float and exponent in (-0.5, -1, -2):
        return 1 / power(x, -exponent)
    return ops.elementwise("pow", x, exponent)
