"""The gamma and error functions' families.

Most work in float64, with as many terms as the operand's dtype needs, so a float32 result is rounded only once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal, localcontext
from statistics import NormalDist

import numpy as np

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.arithmetic import copy_sign

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798  # B2, B4, ...
_STIRLING_FROM = 8
_TAIL_CENTRE = 4
_ROOT_SCALE, _ROOT_SHIFT = 106 / 24.5, 28.5 / 24.5
_ROOT_PI = math.sqrt(math.pi)
_abs, _erf, _exp, _log, _log1p, _round, _sqrt = (
    functools.partial(ops.elementwise, name) for name in ("abs", "erf", "exp", "log", "log1p", "round", "sqrt")
)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """From the constant term up. A long one is split into two chains, which a processor can overlap."""
    if len(coefficients) > 8:
        square = x * x
        return _polynomial(square, coefficients[::2]) + _polynomial(square, coefficients[1::2]) * x
    highest = ops.constant(coefficients[-1], x.dtype)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients[-2::-1], highest)


@functools.cache
def _interpolated(function: Callable[[float], float], degree: int) -> list[float]:
    """The coefficients of the polynomial that meets a function at Chebyshev's points between -1 and 1."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    series = np.linalg.solve(np.polynomial.chebyshev.chebvander(points, degree), [function(x) for x in points])
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)]


def _zeta_minus_one(power: int, start: int = 30) -> float:
    """By the Euler-Maclaurin formula."""
    terms = [n**-power for n in range(2, start)] + [start ** (1 - power) / (power - 1), start**-power / 2]
    for k, number in enumerate(_BERNOULLI, 1):
        terms.append(number * math.comb(power + 2 * k - 2, power - 1) / (2 * k) * start ** (1 - power - 2 * k))
    return math.fsum(terms)


@functools.cache
def _log_gamma_near_two(terms: int) -> list[float]:
    return [0, 1 - np.euler_gamma, *((-1) ** k * _zeta_minus_one(k) / k for k in range(2, terms))]


def log_gamma(given: Node) -> Node:
    x, is_double = ops.cast(given, DType.F64), given.dtype is DType.F64
    size = _abs(x)
    whole = _round(size)
    offset = size - whole
    # Small arguments step to 2 + offset, where a series keeps the zeros at 1 and 2 exact.
    steps = [ops.select(whole > step, offset + step, 1) for step in range(2, _STIRLING_FROM)]
    factor = ops.select(whole < 2, ops.select(whole < 1, size * (1 + size), size), math.prod(steps[1:], start=steps[0]))
    logarithm = _log(ops.select(whole > _STIRLING_FROM, size, factor))
    small = _polynomial(offset, _log_gamma_near_two(28 if is_double else 14)) + ops.select(
        whole < 2, -logarithm, logarithm
    )
    series = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI[: 9 if is_double else 3], 1)]
    inverse = 1 / size
    large = (size - 0.5) * (logarithm - 1) + (
        _polynomial(inverse * inverse, series) * inverse + math.log(2 * math.pi / math.e) / 2
    )
    positive = ops.select(whole > _STIRLING_FROM, large, small)
    # Near zero the quotient is one, and its factors could underflow.
    sine = ops.elementwise("sin", _abs(offset) * math.pi)
    reflected = ops.select(size < 1e-100, positive, -_log(sine * (size / math.pi)) - positive)
    is_pole = size.equals(math.inf) | ((x < 0) & offset.equals(0))
    return ops.cast(ops.select(is_pole, math.inf, ops.select(x < 0, reflected, positive)), given.dtype)


def digamma(given: Node) -> Node:
    x, shift = ops.cast(given, DType.F64), 10 if given.dtype is DType.F64 else 5
    positive = ops.select(x < 0, 1 - x, x)
    far = positive + shift
    series = [0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI[:7], 1))]
    result = _log(far) - 0.5 / far - _polynomial(1 / (far * far), series)
    for step in reversed(range(shift)):
        result -= 1 / (positive if step == 0 else positive + step)
    offset = x - _round(x)
    reflected = ops.select(offset.equals(0), math.nan, result - math.pi / ops.elementwise("tan", offset * math.pi))
    return ops.cast(ops.select(x < 0, reflected, result), given.dtype)


def trigamma(x: Node) -> Node:
    """With eager's number of terms and in its precision, which decide the last digits and the values at the poles."""
    positive = ops.select(x < 0.5, 1 - x, x)
    inverse = 1 / (positive + 6)
    result = (_polynomial(inverse * inverse, [1, *_BERNOULLI[:3]]) + 0.5 * inverse) * inverse
    for step in reversed(range(6)):
        result += 1 / ((positive + step) * (positive + step))
    sine = ops.elementwise("sin", x * math.pi)
    return ops.select(x < 0.5, math.pi**2 / (sine * sine) - result, result)


def _exact_scaled_tail(x: float) -> Decimal:
    """`sqrt(pi) * exp(x * x) * erfc(x)`, by a continued fraction, or near zero by a series."""
    with localcontext(prec=40):
        at = Decimal(x)
        if x > 2:
            return 1 / functools.reduce(lambda rest, k: at + k / (2 * rest), range(150, 0, -1), at)
        term = total = 2 * at
        for k in range(1, 60):
            total += (term := term * 2 * at * at / (2 * k + 1))
        return Decimal("1.772453850905516027298167483341145182798") * (at * at).exp() - total


def _flattened_tail(squeezed: float) -> float:
    """`(1 + 2x) * exp(x * x) * erfc(x)`, which hardly varies, where `squeezed` is `(x - 4) / (x + 4)`."""
    x = _TAIL_CENTRE * (1 + squeezed) / (1 - squeezed)
    return float(_exact_scaled_tail(x) * (1 + 2 * Decimal(x))) / _ROOT_PI


def _scaled_tail(size: Node, dtype: DType) -> Node:
    """`exp(size * size) * erfc(size)`, for a size that is not negative."""
    squeezed = 1 - 2 * _TAIL_CENTRE / (size + _TAIL_CENTRE)
    return 0.5 * _polynomial(squeezed, _interpolated(_flattened_tail, 24 if dtype is DType.F64 else 12)) / (size + 0.5)


def _exp_of_square(size: Node, sign: int, dtype: DType) -> Node:
    """`exp(sign * size * size)`. A float64's square is not exact, and the exponential would magnify its error."""
    if dtype is not DType.F64:
        return _exp(size * size * sign)
    size = ops.elementwise("min", size, 30)
    head = ops.cast(ops.cast(size, DType.F32), DType.F64)
    return _exp(head * head * sign) * _exp((size - head) * (size + head) * sign)


def _with_centre(x: Node, outer: Node, central: Node, dtype: DType) -> Node:
    """Near zero, a form on `erf` is a few bits better than the tail's. Only float64 has those bits."""
    return ops.select(_abs(x) < 0.5, central, outer) if dtype is DType.F64 else ops.cast(outer, dtype)


def erfc(given: Node) -> Node:
    x = ops.cast(given, DType.F64)
    tail = _scaled_tail(_abs(x), given.dtype) * _exp_of_square(_abs(x), -1, given.dtype)
    return _with_centre(x, ops.select(x < 0, 2 - tail, tail), 1 - _erf(x), given.dtype)


def scaled_erfc(given: Node) -> Node:
    x = ops.cast(given, DType.F64)
    tail = _scaled_tail(_abs(x), given.dtype)
    outer = ops.select(x < 0, 2 * _exp_of_square(-x, 1, given.dtype) - tail, tail)
    return _with_centre(x, outer, _exp(x * x) * (1 - _erf(x)), given.dtype)


def log_normal_cdf(given: Node) -> Node:
    x = ops.cast(given, DType.F64)
    half_tail, exponent = 0.5 * _scaled_tail(_abs(x) * math.sqrt(0.5), given.dtype), x * -0.5 * x
    outer = ops.select(x < 0, _log(half_tail) + exponent, _log1p(-half_tail * _exp(exponent)))
    scaled = x * math.sqrt(0.5)
    return _with_centre(scaled, outer, _log1p(0.5 * _erf(scaled) - 0.5), given.dtype)


def _flattened_root(squeezed: float) -> float:
    """`erfinv(y) / y / reach`, where `reach` is `sqrt(4 - log(1 - y * y))`. Reaches of 26.5 to 2 become -1 to 1."""
    reach = _ROOT_SCALE / (squeezed + _ROOT_SHIFT)
    y = math.sqrt(-math.expm1(4 - reach * reach))
    return -NormalDist().inv_cdf(math.exp(4 - reach * reach) / (1 + y) / 2) * math.sqrt(0.5) / y / reach


def _erf_root(target: Node, rest: Node, dtype: DType) -> Node:
    """Where `erf` reaches a target that is not negative. `rest` is `1 - target`, without its rounding."""
    reach = _sqrt(4 - _log(rest * (1 + target)))
    x = target * reach * _polynomial(_ROOT_SCALE / reach - _ROOT_SHIFT, _interpolated(_flattened_root, 22))
    for _ in range(2 * (dtype is DType.F64)):  # Newton's method, which in the tail works on the logarithm.
        scaled = _scaled_tail(x, dtype)
        central = (target - _erf(x)) * _exp(x * x)
        x += ops.select(target < 0.5, central, (_log(scaled) - x * x - _log(rest)) * scaled) * (_ROOT_PI / 2)
    return ops.select(rest.equals(0), math.inf, x)


def inverse_erf(given: Node) -> Node:
    y = ops.cast(given, DType.F64)
    return ops.cast(copy_sign(_erf_root(_abs(y), 1 - _abs(y), given.dtype), y), given.dtype)


def inverse_normal_cdf(given: Node) -> Node:
    p = ops.cast(given, DType.F64)
    root = _erf_root(_abs(2 * p - 1), 2 * ops.elementwise("min", p, 1 - p), given.dtype)
    return ops.cast(copy_sign(root * math.sqrt(2), p - 0.5), given.dtype)
