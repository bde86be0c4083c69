"""Pattern matching for layers that exporters decompose: GELU, normalisation, log-softmax and attention.

Each function takes the IR that a layer's last op has just made, and gives the equivalent composite, or None. The values
agree up to rounding. The matched nodes stay for as long as anything else uses them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.frontends.model import Premise
from graphkiln.frontends.onnx.context import Context
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import activations, arithmetic, statistics
from graphkiln.ir.library import attention as library
from graphkiln.ir.library.masks import hides_later_keys
from graphkiln.ir.ops.maps import (
    ADD,
    ATAN2,
    CAST,
    COPY,
    DIV,
    EQ,
    ERF,
    EXP,
    LE,
    LOG,
    LT,
    MUL,
    NE,
    NOT,
    SELECT,
    SQRT,
    SUB,
    TANH,
)
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.regions import ITEM, is_composite
from graphkiln.ir.ops.views import BROADCAST, RESHAPE, TRANSPOSE, view_chain, without_broadcast

_MOST_FACTORS = 8
_LARGEST_FACTOR = 2**12  # Moving a more extreme one could cause an overflow, or hide one.


def swapped(x: Node) -> Node:
    return ops.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _number(context: Context, x: Node) -> float | None:
    while x.op in (BROADCAST, RESHAPE):
        x = x.inputs[0]
    number: float | None = context.number(x)
    return number


def _movable_factor(context: Context, x: Node) -> float | None:
    number = _number(context, x)
    return number if number and 1 / _LARGEST_FACTOR <= abs(number) <= _LARGEST_FACTOR else None


def _factors(context: Context, x: Node) -> tuple[float, list[Node]]:
    """A product, as its constant factor and the others."""
    constant, others, pending = 1.0, list[Node](), [x]
    for node in pending:
        if number := _movable_factor(context, node):
            constant *= number
        elif len(pending) < _MOST_FACTORS and node.op is MUL:
            pending += node.inputs
        elif len(pending) < _MOST_FACTORS and node.op is DIV and (divisor := _movable_factor(context, node.inputs[1])):
            constant /= divisor
            pending.append(node.inputs[0])
        else:
            others.append(node)
    return constant, others


def _is_close(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=2e-7)


def _other_term(total: Node, is_term: Callable[[Node], bool]) -> Node | None:
    if total.op is not ADD:
        return None
    return next((other for term, other in (total.inputs, total.inputs[::-1]) if is_term(term)), None)


def gelu(context: Context, product: Node) -> Node | None:
    """`x * 0.5 * (1 + gate)` in any order, where the gate is GELU's `erf` or `tanh`."""
    half, factors = _factors(context, product) if product.dtype is DType.F32 else (0, [])
    if half != 0.5 or len(factors) != 2:
        return None
    for x, rest in (factors, factors[::-1]):
        if not (gate := _other_term(rest, lambda term: _number(context, term) == 1)) or gate.op not in (ERF, TANH):
            continue
        slope, inside = _factors(context, gate.inputs[0])
        if gate.op is ERF:
            fits = inside == [x] and _is_close(slope, math.sqrt(0.5))
        else:
            term = _other_term(inside[0], functools.partial(operator.is_, x)) if len(inside) == 1 else None
            weight, cube = _factors(context, term) if term else (0, [])
            fits = cube == [x] * 3 and _is_close(weight, 0.044715) and _is_close(slope, math.sqrt(2 / math.pi))
        if fits and x.shape == product.shape:
            return activations.gelu(x, gate.op is TANH)
    return None


def normalization(context: Context, quotient: Node) -> Node | None:
    """`x / sqrt(mean(x * x) + epsilon)`, as in layer, group and RMS norm. The whole ops take the reciprocal too."""
    x, divisor = quotient.inputs
    if quotient.dtype.is_half or divisor.op is not BROADCAST or (root := divisor.inputs[0]).op is not SQRT:
        return None
    mean = _other_term(root.inputs[0], lambda term: (_number(context, term) or 0) > 0)
    if not mean or mean.op is not DIV or not (summed := _reduced(mean.inputs[0], "add")):
        return None
    squares = summed.inputs[0]
    return x * (1 / root) if squares.op is MUL and all(_is_repeat(factor, x) for factor in squares.inputs) else None


def mean_square(context: Context, x: Node) -> Node | None:
    """A half-precision sum or mean of squares, perhaps plus an epsilon, in float32, where the squares cannot overflow.

    ONNX Runtime's CPU kernels for these ops are float32, and it does not round between them.
    """
    epsilon = next((term for term in x.inputs if x.op is ADD and _number(context, term) is not None), None)
    if not (mean := context.before_rounding.get(x.inputs[x.inputs[0] is epsilon] if epsilon else x)):
        return None
    if not (summed := _reduced(mean.inputs[0] if mean.op is DIV else mean, "add")):
        return None
    squares = _uncast(summed.inputs[0])
    if (squares := context.before_rounding.get(squares, squares)).op is not MUL or not _is_repeat(*squares.inputs):
        return None
    root = ops.cast(squares.inputs[0], DType.F32)
    total = ops.reduce("add", root * root, summed.attrs["axes"], keep_axes=True)
    total = total / mean.inputs[1] if mean.op is DIV else total
    return total + ops.cast(epsilon, DType.F32) if epsilon else total


def logarithm(context: Context, quotient: Node) -> Node | None:
    """`log(x) / log(base)`, rounded once, so that a whole power of the base gives its whole exponent."""
    dividend, divisor = quotient.inputs
    if dividend.op is not LOG or quotient.dtype is not DType.F32 or (_number(context, divisor) or 0) <= 0:
        return None
    unit = _number(context, divisor) or 0
    base = round(math.exp(min(unit, 10)))
    if base < 2 or not _is_close(unit, math.log(base)):
        return None
    return ops.cast(ops.elementwise("log", ops.cast(dividend.inputs[0], DType.F64)) / math.log(base), DType.F32)


def atan2(context: Context, choice: Node) -> Node | None:
    """PyTorch's `atan2(y, x)` is exported as `atan(y / x)`, moved by pi where `x < 0`. It is zero at the origin."""
    is_left, moved, angle = choice.inputs
    if angle.op is not ATAN2 or (ratio := angle.inputs[0]).op is not DIV or is_left.op is not LT:
        return None
    y, x = ratio.inputs
    if is_left.inputs[0] is not x or _number(context, is_left.inputs[1]) != 0 or moved.op is not SELECT:
        return None
    turns = [turn for turn in moved.inputs[1:] if turn.op in (ADD, SUB) and turn.inputs[0] is angle]
    if [_is_close(_number(context, turn.inputs[1]) or 0, math.pi) for turn in turns] != [True, True]:
        return None
    *views, source = view_chain(y)
    if source in context.spectra:
        # The export gives -pi where y is zero. For a real signal's first bin, PyTorch and ONNX Runtime both give pi.
        bins = ops.iota(source.shape, source.rank - 2)
        bins = functools.reduce(lambda seen, view: view.op(seen, **view.attrs), reversed(views), bins)
        choice = ops.select(y.equals(0) & is_left & bins.equals(0), math.pi, choice)
    return ops.select(y.equals(0) & x.equals(0), 0, choice)


def flag_test(context: Context, condition: Node) -> Premise | None:
    """A condition that is an input of one integer or bool, or compares such an input with a constant."""

    def bare(x: Node) -> Node:
        while x.inputs[:1] and x.inputs[0].numel == 1 and (x.op.source_index or (x.op is CAST and _keeps_values(x))):
            x = x.inputs[0]
        return x

    if (test := bare(condition)).op is NOT and test.dtype is DType.BOOL:
        found = flag_test(context, test.inputs[0])
        return found and found._replace(is_inside=not found.is_inside)
    x, (low, high), is_inside = test, (0, 0), False
    if test.op is CAST:
        x = bare(test.inputs[0])
    elif test.op in (EQ, NE, LT, LE):
        side = int(_number(context, test.inputs[0]) is not None)
        x, number = bare(test.inputs[side]), _number(context, test.inputs[1 - side])
        if number is None or x.dtype.is_float:
            return None
        if test.op in (EQ, NE):
            low, high, is_inside = int(number), int(number), test.op is EQ
        else:  # as `x <= high`, or its opposite
            low, high, is_inside = int(x.dtype.lowest), int(number) - ((test.op is LT) != side), not side
    is_flag = x in context.inputs and x.numel == 1 and not x.dtype.is_float
    return Premise(context.inputs.index(x), low, high, is_inside) if is_flag else None


def _keeps_values(cast: Node) -> bool:
    return not cast.dtype.is_float and bool(np.can_cast(cast.inputs[0].dtype.numpy, cast.dtype.numpy))


def _is_repeat(a: Node, b: Node) -> bool:
    """Some exports subtract the mean twice."""
    sources = [list(map(without_broadcast, node.inputs)) for node in (a, b)]
    return a is b or (a.op is b.op is SUB and a.shape == b.shape and sources[0] == sources[1])


def log_of_exponentials(shifted: Node, axes: Sequence[int]) -> Node:
    """`log(sum(exp(shifted)))` for a largest element of zero. Its one stays apart, or small terms would vanish."""
    is_largest = shifted.equals(0)
    others = statistics.total(ops.select(is_largest, 0, ops.elementwise("exp", shifted)), axes)
    return ops.elementwise("log1p", others + (statistics.total(ops.cast(is_largest, shifted.dtype), axes) - 1))


def _reduced(x: Node, combiner: str) -> Node | None:
    """The reduction behind a value that has kept its axes, and may be broadcast along them."""
    x = without_broadcast(x)
    x = x.inputs[0] if x.op is CAST and x.dtype.is_half else x
    if x.op is not RESHAPE or (reduction := x.inputs[0]).op is not REDUCE or reduction.attrs["combiner"] != combiner:
        return None
    kept = tuple(1 if axis in reduction.attrs["axes"] else n for axis, n in enumerate(reduction.inputs[0].shape))
    return reduction if x.shape == kept else None


def _uncast(x: Node) -> Node:
    return x.inputs[0] if x.op is CAST and x.inputs[0].dtype.is_half and x.dtype is DType.F32 else x


def log_softmax(total: Node) -> Node | None:
    """The logarithm of a softmax's denominator."""
    if not (summed := _reduced(total, "add")) or (weights := _uncast(summed.inputs[0])).op is not EXP:
        return None
    if (shifted := weights.inputs[0]).op is not SUB or not (largest := _reduced(shifted.inputs[1], "max")):
        return None
    if total.op is BROADCAST or total.dtype is not shifted.dtype:
        return None
    if _uncast(largest.inputs[0]) is not shifted.inputs[0] or largest.attrs["axes"] != summed.attrs["axes"]:
        return None
    return ops.cast(log_of_exponentials(ops.cast(shifted, shifted.dtype.widened), summed.attrs["axes"]), total.dtype)


def _scaled(context: Context, x: Node) -> tuple[float, Node]:
    constant, others = _factors(context, x)
    return (constant, others[0]) if len(others) == 1 and others[0].shape == x.shape else (1, x)


def _matrix_operands(x: Node) -> tuple[Node, ...]:
    """Those of `MatMul`, if this is one of four axes."""
    is_product = x.op is CONTRACT and (x.attrs["left"], x.attrs["right"], x.attrs["result"]) == ("abmk", "abkn", "abmn")
    return x.inputs if is_product else ()


def _keys(turned: Node) -> Node:
    """PyTorch joins the batch and the heads just to transpose the keys."""
    if turned.op is RESHAPE and (middle := turned.inputs[0]).op is TRANSPOSE and middle.attrs["order"] == (0, 2, 1):
        (joined,) = middle.inputs
        if joined.shape[1:] == turned.shape[:1:-1]:
            return ops.reshape(joined, swapped(turned).shape)
    return swapped(turned)


def _softmax_operand(x: Node) -> Node | None:
    is_softmax = x.op is ITEM and is_composite(call := x.inputs[0], "softmax")
    return call.inputs[0] if is_softmax and call.attrs["settings"][1] == x.rank - 1 else None


def attention(context: Context, result: Node) -> Node | None:
    """`softmax(query @ key * scale + mask) @ value`. The softmax's NaNs may be replaced by zeros."""
    if not (operands := _matrix_operands(result)):
        return None
    weights, value = operands
    if drops_nan := weights.op is SELECT:
        is_nan, zero, weights = weights.inputs
        if is_nan.op is not NE or is_nan.inputs != (weights, weights) or _number(context, zero) != 0:
            return None
    if not (scores := _softmax_operand(weights)):
        return None
    mask = _other_term(scores, lambda term: bool(_matrix_operands(_scaled(context, term)[1])))
    scale, product = _scaled(context, scores.inputs[scores.inputs[0] is mask] if mask else scores)
    if not (operands := _matrix_operands(product)):
        return None
    (query_scale, query), (key_scale, turned) = (_scaled(context, operand) for operand in operands)
    mask = mask and ops.broadcast(mask, scores.shape)
    options = library.Options(mask_is_causal=bool(mask and hides_later_keys(mask)))
    factor = ops.constant(scale * query_scale * key_scale, result.dtype)
    output, _, reciprocal = library.attention(query, _keys(turned), value, mask, factor, None, options)
    # The library gives NaN for a row with a NaN score, and zeros for one that sees no key.
    if drops_nan:
        return ops.select(arithmetic.is_nan(output), statistics.total(value * 0, [2]), output)
    unseen = ops.select(ops.size_value(value.shape[2]) > 0, ops.constant(math.nan, output.dtype), 0)
    # Stored head by head, the result can read the rows' statistics while the scores are still in scratch.
    return COPY(ops.select(reciprocal.equals(0), unseen, output))
