"""The exact floating-point remainder."""

import math

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math import libm
from graphkiln.ir.dtypes import DType

# Below this, a quotient of float32 values truncates rightly in float64, and multiplies back exactly.
_EXACT_QUOTIENTS = 2.0**28


def fmod(dividend: Register, divisor: Register) -> Register:
    if dividend.dtype is DType.F64:
        return libm.call_per_lane("fmod", dividend, divisor)
    x, y = cast(dividend, DType.F64), cast(divisor, DType.F64)
    quotient = (x / y).intrinsic("trunc")
    remainder = cast((-quotient).fma(y, x), DType.F32).intrinsic("copysign", dividend)
    inexact = (abs(quotient) >= _EXACT_QUOTIENTS) | abs(y).equals(math.inf)
    return libm.call_where(inexact, remainder, "fmod", dividend, divisor)
