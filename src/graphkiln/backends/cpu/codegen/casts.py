"""Conversions between element types, with the results that PyTorch gives on x86."""

from graphkiln.backends.cpu.codegen import avx512
from graphkiln.backends.cpu.codegen.emitter import Register, llvm_type
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType

_BF16_NAN = 0x7FC0
_F16_NAN = 0x7E00
_F16_INFINITY = 0x7C00
_F16_SIGN = 0x8000
_F16_SMALLEST_NORMAL = 0x0400
_F32_INFINITY = 0x7F800000
_F16_DROPPED_BITS = 23 - 10
_F16_BIAS_GAP = (127 - 15) << 23


def cast(value: Register, dtype: DType) -> Register:
    source = value.dtype
    if source is dtype:
        return value
    if source.is_half:
        return cast(_from_bfloat16(value) if source is DType.BF16 else _from_float16(value), dtype)
    if dtype.is_half:
        single = cast(value, DType.F32)
        return _to_bfloat16(single) if dtype is DType.BF16 else _to_float16(single)
    if dtype is DType.BOOL:
        return value.differs(0)
    if source.is_float and dtype.is_float:
        return value.convert("fpext" if dtype.bits > source.bits else "fptrunc", dtype)
    if source.is_float:
        return _float_to_integer(value, dtype)
    if dtype.is_float:
        return value.convert("sitofp" if source.is_signed_integer else "uitofp", dtype)
    if dtype.bits > source.bits:
        return value.convert("sext" if source.is_signed_integer else "zext", dtype)
    return value.convert("trunc" if dtype.bits < source.bits else "bitcast", dtype)


def _float_to_integer(value: Register, dtype: DType) -> Register:
    """Wraps from a 32-bit or 64-bit integer, whose lowest value stands for NaN and for all out of range."""
    # A float32 beyond 32 bits has a zero low byte, so for uint8 the quicker conversion gives the same.
    needs_64_bits = dtype.highest > DType.I32.highest or (dtype is DType.U8 and value.dtype is DType.F64)
    carrier = DType.I64 if needs_64_bits else DType.I32
    if carrier is DType.I32 and avx512.applies_to(value):
        return cast(avx512.truncated(value), dtype)
    fits = abs(value) < -carrier.lowest
    result = cast(fits.select(value.convert("fptosi", carrier), carrier.lowest), dtype)
    if dtype is DType.U64:
        in_upper_half = (value >= 2.0**63) & (value < 2.0**64)
        return in_upper_half.select(value.convert("fptoui", dtype), result)
    return result


def _from_bfloat16(value: Register) -> Register:
    return (value.convert("zext", DType.U32) << 16).bitcast(DType.F32)


def _to_bfloat16(value: Register) -> Register:
    """The shift comes last, so that LLVM merges it with that of a widening."""
    carried = _carried_to_nearest_even(value.bitcast(DType.U32), 16)
    return (value.is_nan().select(carried.like(_BF16_NAN << 16), carried) >> 16).convert("trunc", DType.BF16)


def to_bfloat16_flushing(value: Register) -> Register:
    """One instruction, but subnormal numbers become zero."""
    if value.lanes not in (8, 16, 32) or not value.function.cpu.has("avx512bf16"):
        return _to_bfloat16(value)
    function, rounded = value.function, f"<{value.lanes} x bfloat>"
    if value.lanes == 32:
        halves = [value.shuffle(value, range(first, first + 16)) for first in (16, 0)]
        name = function.call_as(rounded, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves)
    else:
        name = function.call_as(rounded, f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * value.lanes}", [value])
    return function.emit(f"bitcast {rounded} {name} to {llvm_type(DType.BF16, value.lanes)}", DType.BF16, value.lanes)


def _from_float16(value: Register) -> Register:
    function = value.function
    if _converts_float16(function.cpu):
        half = _half_type(value.lanes)
        name = function.instruction(f"bitcast {value} to {half}")
        single = llvm_type(DType.F32, value.lanes)
        return function.emit(f"fpext {half} {name} to {single}", DType.F32, value.lanes)
    bits = value.convert("zext", DType.I32)
    magnitude = bits & (_F16_SIGN - 1)
    aligned = magnitude << _F16_DROPPED_BITS
    normal = (magnitude < _F16_INFINITY).select(aligned + _F16_BIAS_GAP, aligned | _F32_INFINITY)
    subnormal = (cast(magnitude, DType.F32) * 2.0**-24).bitcast(DType.I32)
    unsigned = (magnitude < _F16_SMALLEST_NORMAL).select(subnormal, normal)
    return (unsigned | ((bits & _F16_SIGN) << 16)).bitcast(DType.F32)


def _to_float16(value: Register) -> Register:
    function = value.function
    if _converts_float16(function.cpu):
        half = _half_type(value.lanes)
        name = function.instruction(f"fptrunc {value} to {half}")
        bits = llvm_type(DType.F16, value.lanes)
        return function.emit(f"bitcast {half} {name} to {bits}", DType.F16, value.lanes)
    magnitude = abs(value)
    rebiased = magnitude.bitcast(DType.U32) - _F16_BIAS_GAP
    normal = (_carried_to_nearest_even(rebiased, _F16_DROPPED_BITS) >> _F16_DROPPED_BITS).at_most(_F16_INFINITY)
    # Float32 values just above 0.5 lie as far apart as float16 subnormals, so the sum does the rounding.
    subnormal = (magnitude + 0.5).bitcast(DType.U32)
    number = (magnitude < 2.0**-14).select(subnormal, normal)
    unsigned = value.is_nan().select(number.like(_F16_NAN), number)
    return (unsigned | ((value.bitcast(DType.U32) >> 16) & _F16_SIGN)).convert("trunc", DType.F16)


def _carried_to_nearest_even(bits: Register, count: int) -> Register:
    """Dropping the low `count` bits of the result rounds."""
    just_under_half = (1 << (count - 1)) - 1
    return bits + just_under_half + ((bits >> count) & 1)


def _converts_float16(cpu: Cpu) -> bool:
    """Elsewhere LLVM would call compiler-rt, which is not there to link."""
    return cpu.has("f16c") or cpu.is_arm


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"
