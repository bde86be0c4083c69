"""Circular functions, from |x| = n pi/2 + r with |r| <= pi/4, and the arc tangent."""

import math

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math import libm
from graphkiln.backends.cpu.codegen.vector_math.float_bits import bits_of, flip_sign, has_sign_bit, round_product
from graphkiln.backends.cpu.codegen.vector_math.polynomials import Polynomial, evaluate
from graphkiln.ir.dtypes import DType

# Both precisions reduce in float64. Up to the limit, n times a leading part (33 bits) is exact.
_REDUCTION_LIMIT = 2.0**20
_HALF_PI_PARTS = {
    DType.F32: (1.5707963267341256, 6.077100506506192e-11),
    DType.F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}

# (sin(r) / r - 1) / z in z = r^2, for |r| <= pi/4
_SIN: Polynomial = {
    DType.F32: (-0.16666655, 0.00833219, -0.00019518405),
    DType.F64: (
        -0.16666666666666632,
        0.008333333333322457,
        -0.00019841269829815806,
        2.7557313688670225e-06,
        -2.505075691985487e-08,
        1.589669537657907e-10,
    ),
}

# (cos(r) - 1) / z in z = r^2, for |r| <= pi/4
_COS: Polynomial = {
    DType.F32: (-0.5, 0.041666646, -0.0013887301, 2.4430656e-05),
    DType.F64: (
        -0.5,
        0.0416666666666666,
        -0.0013888888888874441,
        2.4801587289636473e-05,
        -2.755731438757473e-07,
        2.087572708111932e-09,
        -1.135980398611435e-11,
    ),
}

# (atan(t) / t - 1) / z in z = t^2, for |t| <= 1
_ATAN: Polynomial = {
    DType.F32: (
        -0.33333153,
        0.19993767,
        -0.14211008,
        0.10665822,
        -0.07551839,
        0.043207604,
        -0.016365409,
        0.002920085,
    ),
    DType.F64: (
        -0.3333333333333307,
        0.19999999999951756,
        -0.14285714282588588,
        0.11111111007356854,
        -0.09090907008050796,
        0.07692279891716375,
        -0.06666404445238838,
        0.058805299338970635,
        -0.05253527328447853,
        0.047223501985750746,
        -0.04219248382363386,
        0.03664325838375607,
        -0.029905904917194255,
        0.02198727325433571,
        -0.013902762874454678,
        0.00719801582562054,
        -0.002885675928363149,
        0.0008315827518016184,
        -0.0001522161066181196,
        1.3230493818679228e-05,
    ),
}


def sin(x: Register) -> Register:
    return _for_any_size("sin", x, flip_sign(_sine_in_quadrant(*_reduce(x)), bits_of(x)))


def cos(x: Register) -> Register:
    r, quadrant = _reduce(x)
    return _for_any_size("cos", x, _sine_in_quadrant(r, quadrant + 1))


def tan(x: Register) -> Register:
    r, quadrant = _reduce(x)
    sine, cosine = _sine_and_cosine(r)
    odd = _is_odd(quadrant)
    ratio = odd.select(-cosine, sine) / odd.select(sine, cosine)
    return _for_any_size("tan", x, flip_sign(ratio, bits_of(x)))


def atan2(y: Register, x: Register) -> Register:
    height, width = abs(y), abs(x)
    steep = height > width
    # Two zeros and two infinities have no quotient, yet they have an angle.
    diagonal = cast(height > 0, x.dtype)
    slope = height.equals(width).select(diagonal, steep.select(width, height) / steep.select(height, width))
    angle = _odd_series(_ATAN, slope, slope * slope)
    angle = steep.select(math.pi / 2 - angle, angle)
    return has_sign_bit(x).select(math.pi - angle, angle).intrinsic("copysign", y)


def _reduce(x: Register) -> tuple[Register, Register]:
    """Gives r, and an integer as wide as `x` whose low bits hold n."""
    r = cast(abs(x), DType.F64)
    n, quadrant = round_product(r, 2 / math.pi)
    for part in _HALF_PI_PARTS[x.dtype]:
        r = n.fma(-part, r)
    return cast(r, x.dtype), cast(quadrant, bits_of(x).dtype)


def _sine_in_quadrant(r: Register, quadrant: Register) -> Register:
    sine, cosine = _sine_and_cosine(r)
    return flip_sign(_is_odd(quadrant).select(cosine, sine), quadrant << (r.dtype.bits - 2))


def _sine_and_cosine(r: Register) -> tuple[Register, Register]:
    z = r * r
    return _odd_series(_SIN, r, z), z.fma(evaluate(_COS, z), 1)


def _odd_series(polynomial: Polynomial, x: Register, square: Register) -> Register:
    return (x * square).fma(evaluate(polynomial, square), x)


def _is_odd(quadrant: Register) -> Register:
    return (quadrant & 1).differs(0)


def _for_any_size(name: str, x: Register, result: Register) -> Register:
    return libm.call_where(abs(x) > _REDUCTION_LIMIT, result, name, x)
