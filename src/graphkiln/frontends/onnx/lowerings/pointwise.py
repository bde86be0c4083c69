"""Elementwise ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.registry import chosen, lowers, scalar
from graphkiln.frontends.onnx.reader import dtype_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic, trigonometry


def _primitive(name: str) -> Callable[..., Node]:
    return functools.partial(ops.elementwise, name)


def _applied(function: Callable[..., Node], context: Context, *operands: Node) -> Node:
    return function(*context.broadcast(*operands))


def _combined(name: str, context: Context, *operands: Node) -> Node:
    return functools.reduce(_primitive(name), context.broadcast(*operands))


# Each is exact in its operands' dtype, or one primitive that rounds once.
_PLAIN: dict[str, Callable[..., Node]] = {
    **{name: _primitive(name.lower()) for name in ("Add", "Sub", "Abs", "Neg", "Floor", "Ceil", "Round")},
    **{name: _primitive(name.lower()) for name in ("Exp", "Expm1", "Log1p", "Erf", "Sin", "Cos", "Tan")},
    **{f"{name} Bitwise{name}": _primitive(name.lower()) for name in ("And", "Or", "Xor", "Not")},
    "Log": lambda x: patterns.log_softmax(x) or ops.elementwise("log", x),
    "Equal": Node.equals,
    "Less": Node.__lt__,
    "LessOrEqual": Node.__le__,
    "Greater": Node.__gt__,
    "GreaterOrEqual": Node.__ge__,
    "IsNaN": arithmetic.is_nan,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: ops.select(arithmetic.is_nan(x), x, arithmetic.sign(x)),
}
_WIDENED: dict[str, Callable[..., Node]] = {
    "Atan": lambda x: ops.elementwise("atan2", x, 1),
    "Asin": trigonometry.asin,
    "Acos": trigonometry.acos,
    "Sinh": trigonometry.sinh,
    "Cosh": trigonometry.cosh,
    "Asinh": trigonometry.asinh,
    "Acosh": trigonometry.acosh,
    "Atanh": trigonometry.atanh,
}
for _names, _function in (_PLAIN | _WIDENED).items():
    lowers(_names, widens=_names in _WIDENED)(functools.partial(_applied, _function))
lowers("Max")(functools.partial(_combined, "max"))
lowers("Min")(functools.partial(_combined, "min"))
lowers("Sum", widens=True)(functools.partial(_combined, "add"))


@lowers("Mean", widens=True)
def _mean(context: Context, *operands: Node) -> Node:
    return _combined("add", context, *operands) / len(operands)


@lowers("Sqrt")
def _square_root(context: Context, x: Node) -> Node:
    return context.rounded(ops.elementwise("sqrt", patterns.mean_square(context, x) or x), x.dtype)


@lowers("Where")
def _where(context: Context, *operands: Node) -> Node:
    choice = ops.select(*context.broadcast(*operands))
    return patterns.atan2(context, choice) or choice


@lowers("Mul")
def _multiply(context: Context, x: Node, y: Node) -> Node:
    product = _combined("mul", context, x, y)
    return patterns.gelu(context, product) or product


def _checked_divisor(context: Context, divisor: Node) -> Node:
    if not divisor.dtype.is_float:
        context.check(divisor.differs(0), ZeroDivisionError, "an integer is divided by zero")
    return divisor


@lowers("Div")
def _divide(context: Context, x: Node, y: Node) -> Node:
    quotient = _combined("div", context, x, _checked_divisor(context, y))
    return patterns.normalization(context, quotient) or patterns.logarithm(context, quotient) or quotient


@lowers("Mod", widens=True)
def _modulo(context: Context, x: Node, y: Node, fmod: int = 0) -> Node:
    x, y = context.broadcast(x, _checked_divisor(context, y))
    if fmod:
        return ops.elementwise("rem", x, y)
    rest = arithmetic.remainder(x, y)
    return arithmetic.copy_sign(rest, y) if x.dtype.is_float else rest


@lowers("Pow", widens=True)
def _power(context: Context, x: Node, exponent: Node) -> Node:
    whole = context.number(exponent)
    x, exponent = context.broadcast(x, exponent)
    if whole in (1, 2, 3):
        return ops.broadcast(arithmetic.power(x, whole), ops.broadcast_shapes(x.shape, exponent.shape))
    dtype = x.dtype if x.dtype is exponent.dtype else DType.F64 if x.dtype.is_float or exponent.dtype.is_float else None
    base, exponent = (ops.cast(operand, dtype or DType.I64) for operand in (x, exponent))
    return ops.cast(ops.elementwise("pow", base, exponent), x.dtype)


@lowers("BitShift")
def _shift(context: Context, x: Node, y: Node, direction: str) -> Node:
    return _combined(chosen(direction, {"LEFT": "shl", "RIGHT": "shr"}), context, x, y)


@lowers("IsInf")
def _is_infinite(context: Context, x: Node, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    return (x.equals(-math.inf) & bool(detect_negative)) | (x.equals(math.inf) & bool(detect_positive))


@lowers("Clip", since=6)
def _clip(context: Context, x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    if x.dtype.is_float:  # A bound that is left out is the largest finite number, so infinities are clipped too.
        largest = float(ml_dtypes.finfo(x.dtype.numpy).max)  # type: ignore[no-untyped-call]
        min, max = -largest if min is None else min, largest if max is None else max
    for name, bound in (("max", min), ("min", max)):
        if bound is not None:
            x = ops.elementwise(name, x, scalar(bound) if isinstance(bound, Node) else bound)
    return x


@lowers("Cast", since=6)
def _cast(context: Context, x: Node, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """The other attributes concern only 8-bit floats."""
    return ops.cast(x, dtype_of(to))


@lowers("CastLike")
def _cast_like(context: Context, x: Node, like: Node, saturate: int = 1, round_mode: str = "up") -> Node:
    return ops.cast(x, like.dtype)


@lowers("BitCast")
def _bitcast(context: Context, x: Node, to: int) -> Node:
    if (dtype := dtype_of(to)) is DType.BOOL and x.dtype.itemsize == 1:
        return ops.cast(x, dtype)
    return ops.bitcast(ops.cast(x, DType.U8) if x.dtype is DType.BOOL else x, dtype)


@lowers("Identity")
def _identity(context: Context, x: Any) -> list[Any]:
    return [x]
