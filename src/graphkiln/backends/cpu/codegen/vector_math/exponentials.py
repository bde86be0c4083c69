"""The exponential function, from x = n ln 2 + r with |r| <= ln 2 / 2."""

import math

from graphkiln.backends.cpu.codegen import avx512
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math.float_bits import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    power_of_two,
    round_product,
)
from graphkiln.backends.cpu.codegen.vector_math.polynomials import Polynomial, evaluate
from graphkiln.ir.dtypes import DType

_LN2 = math.log(2)

# The first part is short enough that its product with any exponent is exact, also with no fused multiply-add.
LN2_PARTS = {
    DType.F32: (0.693145751953125, 1.4286068203094173e-06),
    DType.F64: (0.6931471805601177, -1.7239444525614835e-13),
}

# (exp(r) - 1) / r for |r| <= ln 2 / 2
_EXP: Polynomial = {
    DType.F32: (0.99999946, 0.49999136, 0.16668114, 0.041899472, 0.008265902),
    DType.F64: (
        1.0,
        0.5000000000000012,
        0.16666666666665886,
        0.04166666666651592,
        0.00833333333367028,
        0.0013888888946938427,
        0.00019841269248076232,
        2.4801489972049294e-05,
        2.75577601438003e-06,
        2.763128571256247e-07,
        2.4956370124023008e-08,
    ),
}

# (exp(r) - 1 - r) / r^2 for |r| <= ln 2 / 2
_EXPM1: Polynomial = {
    DType.F32: (0.49999997, 0.16666543, 0.0416672, 0.008366579, 0.0013882493),
    DType.F64: (
        0.5000000000000006,
        0.1666666666666659,
        0.04166666666657598,
        0.008333333333389313,
        0.001388888893183052,
        0.00019841269719479297,
        2.480150494257098e-05,
        2.755740701971762e-06,
        2.762617389211315e-07,
        2.5054001936995788e-08,
    ),
}

_OVERFLOWS = {DType.F32: 89.0, DType.F64: 710.0}
_VANISHES = {DType.F32: -104.0, DType.F64: -746.0}


def exp(x: Register) -> Register:
    dtype, bias = x.dtype, EXPONENT_BIAS[x.dtype]
    if avx512.applies_to(x):
        r, n, _ = _reduce(x.at_most(_OVERFLOWS[dtype]), 0)
        return avx512.scaled(evaluate(_EXP, r).fma(r, 1), n, ~(x < _VANISHES[dtype]))
    # Both scales below are exactly zero at this argument, so nothing underflows, which would be slow.
    zero_scales = x.like(-2 * bias * _LN2)
    bounded = (x < _VANISHES[dtype]).select(zero_scales, x.at_most(_OVERFLOWS[dtype]))
    r, _, exponent_sum = _reduce(bounded, 2 * bias)
    # 2^n comes as two factors, since the largest and the subnormal results lie beyond any one.
    half = exponent_sum >> 1
    return evaluate(_EXP, r).fma(r, 1) * power_of_two(half, dtype) * power_of_two(exponent_sum - half, dtype)


def expm1(x: Register) -> Register:
    dtype = x.dtype
    precision = FRACTION_BITS[dtype] + 2
    bounded = x.at_least(-precision).at_most(_OVERFLOWS[dtype])
    # Half of the result is formed first, since 2^n may overflow where the result does not.
    r, _, exponent = _reduce(bounded, EXPONENT_BIAS[dtype] - 1)
    scale = power_of_two(exponent, dtype)
    half = scale.fma(_expm1_near_zero(r), scale - 0.5)
    return (abs(x) < 2.0**-precision).select(x, half + half)


def expm1_of_moderate(x: Register) -> Register:
    """A shorter `expm1` for |x| < 80. Its error grows with x > 0, and it drops the sign of zero."""
    n, exponent = round_product(x, 1 / _LN2, EXPONENT_BIAS[x.dtype])
    scale = power_of_two(exponent, x.dtype)
    return scale.fma(_expm1_near_zero(n.fma(-_LN2, x)), scale - 1)


def _reduce(x: Register, offset: int) -> tuple[Register, Register, Register]:
    """Gives r, n, and an integer whose low bits hold n + `offset`."""
    n, exponent = round_product(x, 1 / _LN2, offset)
    high, low = LN2_PARTS[x.dtype]
    return n.fma(-low, n.fma(-high, x)), n, exponent


def _expm1_near_zero(r: Register) -> Register:
    return (r * r).fma(evaluate(_EXPM1, r), r)
