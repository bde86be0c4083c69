"""The Triton text of each elementwise primitive, constant and cast."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.ir.dtypes import DType, Scalar


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype.value}"


def constant(number: Scalar, dtype: DType, shape: Sequence[int] = ()) -> str:
    is_plain = not dtype.is_half and math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)
    if not dtype.is_float or is_plain:
        return f"tl.full({list(shape)}, {float(number) if dtype.is_float else int(number)}, {triton_type(dtype)})"
    bits = DType(f"uint{dtype.bits}")  # Triton would drop the sign of a zero.
    pattern = constant(int(np.array(number, dtype.numpy).view(bits.numpy)), bits, shape)
    return f"{pattern}.to({triton_type(dtype)}, bitcast=True)"


def cast(x: str, source: DType, dtype: DType) -> str:
    if source is dtype:
        return x
    if source.is_half:
        return cast(f"lib.from_bfloat16({x})" if source is DType.BF16 else f"{x}.to(tl.float32)", DType.F32, dtype)
    if dtype.is_half:
        single = cast(x, source, DType.F32)
        return f"lib.to_bfloat16({single})" if dtype is DType.BF16 else f"{single}.to(tl.float16)"
    if dtype is DType.BOOL:
        return f"({x} != 0)"
    if source.is_float and dtype.is_integer and dtype.bits < 64 and dtype is not DType.I32:
        x = f"{x}.to(tl.int64)"  # A narrow integer wraps.
    return f"{x}.to({triton_type(dtype)})"


def apply(op: str, operands: Sequence[str], dtype: DType) -> str:
    """`dtype` is the operands', and they are names."""
    table = _ON_FLOATS if dtype.is_float else _ON_INTEGERS if dtype.is_integer else _ON_BOOLEANS
    special = _ON_SINGLES if dtype is DType.F32 else _ON_SIGNED if dtype.is_signed_integer else {}
    template = special.get(op) or table[op]
    return template.format(*operands, bits=dtype.bits, type=triton_type(dtype), unsigned=f"tl.uint{dtype.bits}")


_SELECT = {"select": "tl.where({0}, {1}, {2})"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_ON_NUMBERS = {**_SELECT, **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()}, "abs": "tl.abs({0})"}
_ON_FLOATS = {
    **_ON_NUMBERS,
    "neg": "{0} * -1",  # Triton's own subtracts from zero.
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "rem": "lib.libdevice.fmod({0}, {1})",
    "pow": "lib.libdevice.pow({0}, {1})",
    "atan2": "lib.libdevice.atan2({0}, {1})",
    "round": "lib.libdevice.rint({0})",
    **{
        name: f"lib.libdevice.{name}({{0}})"
        for name in ("floor", "ceil", "trunc", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan")
    },
}
_ON_SINGLES = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}  # The plain forms are approximate.
_SHIFT_FITS = "{1}.to({unsigned}) < {bits}"
_ON_INTEGERS = {
    **_ON_NUMBERS,
    **_BITWISE,
    "neg": "0 - {0}",
    "not": "{0} ^ tl.full([], (1 << {bits}) - 1, {unsigned}).to({type})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "div": "tl.where({1} == 0, 0, {0} // tl.where({1} == 0, 1, {1}))",
    "rem": "tl.where({1} == 0, 0, {0} % tl.where({1} == 0, 1, {1}))",
    "pow": "integer_power({0}, {1}, {bits})",
    "shl": f"tl.where({_SHIFT_FITS}, {{0}} << ({{1}} & {{bits}} - 1), 0)",
    "shr": f"tl.where({_SHIFT_FITS}, {{0}} >> ({{1}} & {{bits}} - 1), 0)",
}
# Triton's analysis of `//` and `%` takes a run of consecutive dividends to be positive, so they get magnitudes.
_MAGNITUDES = "tl.abs({0}).to({unsigned}) %s tl.maximum(tl.abs({1}).to({unsigned}), tl.full([], 1, {unsigned}))"
_ON_SIGNED = {
    "div": f"tl.where({{1}} == 0, 0, ({_MAGNITUDES % '//'}).to({{type}}) * ((({{0}} ^ {{1}}) >> {{bits}} - 1) | 1))",
    "rem": f"({_MAGNITUDES % '%'}).to({{type}}) * (({{0}} >> {{bits}} - 1) | 1)",
    "shr": f"{{0}} >> tl.where({_SHIFT_FITS}, {{1}}, {{bits}} - 1)",
}
_ON_BOOLEANS = {
    **_SELECT,
    **_BITWISE,
    **dict.fromkeys(("add", "max"), _BITWISE["or"]),
    **dict.fromkeys(("mul", "min"), _BITWISE["and"]),
    "not": "~{0}",
    "eq": "~({0} ^ {1})",
    "ne": "{0} ^ {1}",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
}

# Under a negative exponent only 1 and -1 stay nonzero, and only its parity counts.
INTEGER_POWER = """\
@jit
def integer_power(base, exponent, BITS: tl.constexpr):
    square = base + exponent * 0
    left = tl.where(exponent < 0, exponent & 1, exponent) + base * 0
    result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
    for _ in range(BITS):
        result = tl.where((left & 1) != 0, result * square, result)
        square = square * square
        left = left >> 1
    return result
"""
