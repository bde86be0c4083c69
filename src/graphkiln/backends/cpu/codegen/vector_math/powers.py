"""The floating-point power function."""

import math

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math import libm
from graphkiln.backends.cpu.codegen.vector_math.exponentials import exp
from graphkiln.backends.cpu.codegen.vector_math.float_bits import has_sign_bit
from graphkiln.backends.cpu.codegen.vector_math.logarithms import log
from graphkiln.ir.dtypes import DType


def power(base: Register, exponent: Register) -> Register:
    """C's `pow`. The logarithm needs more bits than the result, and only float32 has a wider type."""
    if base.dtype is DType.F64:
        return libm.call_per_lane("pow", base, exponent)
    size = abs(base)
    magnitude = cast(exp(cast(exponent, DType.F64) * log(cast(size, DType.F64))), DType.F32)
    is_one = exponent.equals(0) | base.equals(1) | (size.equals(1) & abs(exponent).equals(math.inf))
    is_whole = _is_whole(exponent)
    is_negative = has_sign_bit(base) & is_whole & ~_is_whole(exponent * 0.5)
    is_complex = (base < 0) & (size < math.inf) & ~is_whole
    real = is_one.select(base.like(1), is_negative.select(-magnitude, magnitude))
    return is_complex.select(base.like(math.nan), real)


def _is_whole(x: Register) -> Register:
    return x.intrinsic("trunc").equals(x)
