"""The layout of IEEE 754 numbers, and tricks that rest on it."""

from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.ir.dtypes import DType

FRACTION_BITS = {DType.F32: 23, DType.F64: 52}
EXPONENT_BIAS = {DType.F32: 127, DType.F64: 1023}
_UNSIGNED = {DType.F32: DType.U32, DType.F64: DType.U64}


def bits_of(x: Register) -> Register:
    return x.bitcast(_UNSIGNED[x.dtype])


def has_sign_bit(x: Register) -> Register:
    return bits_of(x) >= 1 << (x.dtype.bits - 1)


def flip_sign(x: Register, bits: Register) -> Register:
    """Negates `x` where the top bit of `bits` is set."""
    return (bits_of(x) ^ (bits & (1 << (x.dtype.bits - 1)))).bitcast(x.dtype)


def round_product(x: Register, factor: float, offset: int = 0) -> tuple[Register, Register]:
    """The integer n nearest to `x * factor` as a float, and an integer whose low bits hold n + `offset`."""
    # Floats of this size lie 1 apart, so the addition rounds, and no conversion can overflow.
    shifter = 1.5 * 2 ** FRACTION_BITS[x.dtype] + offset
    shifted = x.fma(factor, shifter)
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased_exponent: Register, dtype: DType) -> Register:
    """Reads only the low bits of the exponent. A biased exponent of zero gives zero."""
    return (biased_exponent << FRACTION_BITS[dtype]).bitcast(dtype)
