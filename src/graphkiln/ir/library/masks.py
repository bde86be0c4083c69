"""Proves that an attention mask is causal, by symbolic evaluation of the arithmetic that builds it."""

import functools
import math

from graphkiln.ir import DType, Node
from graphkiln.ir.ops.maps import ADD, AND, CAST, LE, LT, NOT, OR, SELECT, SUB
from graphkiln.ir.ops.sources import CONSTANT, IOTA, SIZE
from graphkiln.ir.ops.views import GATHER, source_index, view_chain
from graphkiln.ir.symbolic import Shape, Size, Symbol, at_most, of_atom, substitute, symbol

_DEEPEST = 32


def hides_later_keys(mask: Node) -> bool:
    """Whether a `[..., queries, keys]` mask is provably false, or minus infinity, wherever key > query."""
    axes = [Symbol(f"axis{number}", limit=size) for number, size in enumerate(mask.shape)]
    later = {axes[-1]: of_atom(axes[-2]) + 1 + symbol("distance")}

    def number(node: Node, at: Shape, depth: int) -> Size | None:
        node, at = _element_shown(node, at)
        if node.dtype is not DType.I64 or depth > _DEEPEST:
            return None
        if node.op is SELECT:
            condition, *choices = node.inputs
            sides = zip((True, False), choices, strict=True)
            return next(
                (number(x, at, depth + 2) for side, x in sides if is_always(side, condition, at, depth + 2)), None
            )
        if node.op is GATHER:
            source, given = node.inputs[0], iter(node.inputs[1:])
            picks = [number(next(given), at, depth + 2) if axis is None else at[axis] for axis in node.attrs["axes"]]
            bounded = zip(picks, source.shape, strict=True)
            inside = [i for i, n in bounded if i is not None and at_most(0, i) and at_most(i, n - 1)]
            return number(source, tuple(inside), depth + 2) if len(inside) == source.rank else None
        if node.op in (ADD, SUB):
            left, right = (number(operand, at, depth + 2) for operand in node.inputs)
            return None if left is None or right is None else left + right if node.op is ADD else left - right
        found: Size | None = at[node.attrs["axis"]] if node.op is IOTA else None
        return node.attrs["value"] if node.op is CONSTANT else node.attrs["size"] if node.op is SIZE else found

    def is_always(wanted: float, node: Node, at: Shape, depth: int) -> bool:
        node, at = _element_shown(node, at)
        if node.op is CONSTANT or depth > _DEEPEST:
            return node.op is CONSTANT and node.attrs["value"] == wanted
        if node.op in (LE, LT):
            left, right = (number(operand, at, depth) for operand in node.inputs)
            if left is None or right is None:
                return False
            excesses = [difference + (node.op is LT) for difference in (left - right, substitute(left - right, later))]
            return any(at_most(excess, 0) if wanted else at_most(1, excess) for excess in excesses)
        if node.op is SELECT:
            condition, *choices = node.inputs
            sides = zip((True, False), choices, strict=True)
            return any(
                is_always(side, condition, at, depth + 4) and is_always(wanted, x, at, depth + 4) for side, x in sides
            )
        is_logical = node.dtype is DType.BOOL
        if is_logical and node.op is (OR if wanted else AND):
            return any(is_always(wanted, operand, at, depth + 2) for operand in node.inputs)
        if is_logical and node.op is NOT:
            return is_always(not wanted, node.inputs[0], at, depth + 1)
        is_float_cast = node.op is CAST and node.dtype.is_float and node.inputs[0].dtype.is_float
        return is_float_cast and is_always(wanted, node.inputs[0], at, depth + 1)

    index = tuple(0 if axis.limit == 1 else of_atom(axis) for axis in axes)
    return is_always(False if mask.dtype is DType.BOOL else -math.inf, mask, index, 0)


def _element_shown(node: Node, at: Shape) -> tuple[Node, Shape]:
    *views, source = view_chain(node)
    return source, functools.reduce(lambda index, view: source_index(view, index), views, at if node.rank else ())
