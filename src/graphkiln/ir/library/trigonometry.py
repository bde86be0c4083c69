"""Inverse trigonometric and hyperbolic functions, in forms that neither cancel near zero nor overflow early."""

import math

from graphkiln.ir import Node, ops
from graphkiln.ir.library.arithmetic import copy_sign

_LARGE = 2.0**27  # From here on, one is nothing beside the square.


def _apply(name: str, x: Node) -> Node:
    return ops.elementwise(name, x)


def _other_side(x: Node) -> Node:
    return _apply("sqrt", (1 - x) * (1 + x))


def asin(x: Node) -> Node:
    return ops.elementwise("atan2", x, _other_side(x))


def acos(x: Node) -> Node:
    return ops.elementwise("atan2", _other_side(x), x)


def _half_exp(x: Node) -> Node:
    """Only where the exponential might overflow is it a square, which doubles its error."""
    is_large = x > 88
    grown = _apply("exp", ops.select(is_large, x * 0.5, x))
    return grown * 0.5 * ops.select(is_large, grown, 1)


def sinh(x: Node) -> Node:
    size = _apply("abs", x)
    grown = _apply("expm1", size)
    return copy_sign(ops.select(size > 20, _half_exp(size), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Node) -> Node:
    half = _half_exp(_apply("abs", x))
    return half + 0.25 / half


def _log_of_sum(x: Node, excess: Node) -> Node:
    """`log(1 + excess)`, where that sum is `x` and a root that is nearly `x`."""
    return ops.select(x > _LARGE, _apply("log", x) + math.log(2), _apply("log1p", excess))


def asinh(x: Node) -> Node:
    size, square = _apply("abs", x), x * x
    return copy_sign(_log_of_sum(size, size + square / (1 + _apply("sqrt", 1 + square))), x)


def acosh(x: Node) -> Node:
    return _log_of_sum(x, (x - 1) + _apply("sqrt", x - 1) * _apply("sqrt", x + 1))


def atanh(x: Node) -> Node:
    size = _apply("abs", x)
    return copy_sign(0.5 * _apply("log1p", 2 * size / (1 - size)), x)


def hypot(x: Node, y: Node) -> Node:
    x, y = _apply("abs", x), _apply("abs", y)
    longer = ops.elementwise("max", x, y)
    ratio = ops.select(longer.equals(0), 0, ops.elementwise("min", x, y) / longer)
    return ops.select(x.equals(math.inf) | y.equals(math.inf), math.inf, longer * _apply("sqrt", 1 + ratio * ratio))
