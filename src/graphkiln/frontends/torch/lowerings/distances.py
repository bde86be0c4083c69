"""Distances between all pairs of rows."""

import math
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, fit, is_static, lowers, wide
from graphkiln.ir import Node, ops
from graphkiln.ir.library import arithmetic
from graphkiln.ir.symbolic import Shape


def _differences(x: Node, y: Node, pairs: Shape) -> Node:
    shape = (*pairs, x.shape[-1])
    rows = ops.reshape(wide(x), (*x.shape[:-1], 1, x.shape[-1]))
    return fit(rows, shape) - fit(ops.reshape(wide(y), (*y.shape[:-2], 1, *y.shape[-2:])), shape)


def _is_lowered(x: Node, y: Node, p: Any) -> bool:
    return x.dtype is y.dtype and not x.dtype.is_half and is_static(p)


@lowers("_cdist_forward")
def _distances(context: Context, x: Node, y: Node, p: float, _: Any) -> Any:
    if not _is_lowered(x, y, p):
        return NotImplemented
    if x.shape[-1] == 0:
        return None
    sizes = ops.elementwise("abs", _differences(x, y, context.shape))
    if p == math.inf:
        return ops.reduce("max", sizes, [-1])
    if p == 0:
        return ops.reduce("add", ops.elementwise("min", ops.elementwise("ceil", sizes), 1), [-1])
    return arithmetic.power(ops.reduce("add", arithmetic.power(sizes, p), [-1]), 1 / p)


@lowers("_cdist_backward")
def _distances_backward(context: Context, grad: Node, x: Node, y: Node, p: float, distances: Node) -> Any:
    if not _is_lowered(x, y, p):
        return NotImplemented
    if p == 0 or 0 in grad.shape:
        return None
    differences = _differences(x, y, grad.shape)
    grad, distances = (ops.reshape(value, (*grad.shape, 1)) for value in (grad, distances))
    sizes, signs = ops.elementwise("abs", differences), arithmetic.sign(differences)
    if p == math.inf:
        terms = ops.select(sizes.equals(distances), signs, 0) * grad
    else:
        factors = ops.select(distances.equals(0), 0, grad / arithmetic.power(distances, p - 1))
        slopes = differences if p == 2 else ops.select(sizes.equals(0), 0, signs * arithmetic.power(sizes, p - 1))
        terms = slopes * factors
    return ops.reshape(ops.reduce("add", terms, [-2]), context.shape)
