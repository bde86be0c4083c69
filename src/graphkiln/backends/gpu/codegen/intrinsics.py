"""The device functions that generated kernels call as `lib`. `emulation` has them for Triton's interpreter."""

import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.jit import JITFunction

__all__ = ["libdevice"]


def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


def _max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


def _min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16)


def _from_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


def _leading_bits(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


def _parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Cut, not rounded, so that the largest numbers stay finite."""
    high = leading_bits(x)
    middle = leading_bits(x - high)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


def _dot_in_parts(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A float32 product on tensor cores. Three bfloat16 parts hold each operand exactly."""
    a_high, a_middle, a_low = parts(a)
    b_high, b_middle, b_low = parts(b)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, tl.dot(a_middle, b_middle)))
    small = tl.dot(a_high, b_middle, tl.dot(a_middle, b_high, small))
    # An infinity's lower parts are NaN. The running total stays outside, since tensor cores truncate their sums.
    return total + tl.dot(a_high, b_high, tl.where(small == small, small, 0.0))


def _exp2(x: tl.tensor) -> tl.tensor:
    """One instruction, since subnormal results are zero."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


def _await_earlier_kernels() -> None:
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


# Not `triton.jit`, which gives something that cannot be compiled while TRITON_INTERPRET is set.
add, mul, max, min = map(JITFunction, (_add, _mul, _max, _min))
to_bfloat16, from_bfloat16 = map(JITFunction, (_to_bfloat16, _from_bfloat16))
leading_bits, parts, dot_in_parts = map(JITFunction, (_leading_bits, _parts, _dot_in_parts))
exp2, await_earlier_kernels = map(JITFunction, (_exp2, _await_earlier_kernels))
reduce, scan, dot = tl.reduce, tl.associative_scan, tl.dot
