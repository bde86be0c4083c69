"""The natural logarithm, from x = 2^n (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""

import math

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math.exponentials import LN2_PARTS
from graphkiln.backends.cpu.codegen.vector_math.float_bits import EXPONENT_BIAS, FRACTION_BITS, bits_of
from graphkiln.backends.cpu.codegen.vector_math.polynomials import Polynomial, evaluate
from graphkiln.ir.dtypes import DType

# (2 atanh(s) / s - 2) / z in z = s^2, for |s| <= 3 - 2 sqrt(2)
_ATANH: Polynomial = {
    DType.F32: (0.66666776, 0.39977568, 0.2987146),
    DType.F64: (
        0.6666666666666735,
        0.3999999999940932,
        0.28571428743698385,
        0.22222198427368,
        0.18183572458318104,
        0.15313829012392433,
        0.1479829544738504,
    ),
}


def log(x: Register) -> Register:
    shift = FRACTION_BITS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])
    n, f = _split(is_subnormal.select(x * 2.0**shift, x))
    return _with_special_values(x, _combine(is_subnormal.select(n - shift, n), f, x.like(0)))


def log1p(x: Register) -> Register:
    total = x + 1
    rounded_away = x - (total - 1)
    result = _combine(*_split(total), rounded_away / total)
    return x.equals(0).select(x, _with_special_values(total, result))


def _split(x: Register) -> tuple[Register, Register]:
    """Gives n and f for a positive normal number."""
    dtype, shift = x.dtype, FRACTION_BITS[x.dtype]
    bias, start = EXPONENT_BIAS[dtype], bits_of(x.like(math.sqrt(0.5)))
    # The offset makes the exponent step at sqrt(2) instead of at 2.
    moved = bits_of(x) + ((bias << shift) - start)
    n = cast(cast(moved >> shift, DType.I32) - bias, dtype)
    return n, ((moved & ((1 << shift) - 1)) + start).bitcast(dtype) - 1


def _combine(n: Register, f: Register, correction: Register) -> Register:
    """n ln 2 + log(1 + f) + `correction`, summed from the smallest term up."""
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f, which leaves the exact f as the leading term.
    s = f / (f + 2)
    z = s * s
    high, low = LN2_PARTS[f.dtype]
    tail = s.fma(z.fma(evaluate(_ATANH, z), -f), n.fma(low, correction))
    return n.fma(high, f + tail)


def _with_special_values(x: Register, result: Register) -> Register:
    not_positive = x.equals(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(result, x), not_positive)
