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


def _await_earlier_kernels() -> None:
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


# Not `triton.jit`, which gives something that cannot be compiled while TRITON_INTERPRET is set.
add, mul, max, min = map(JITFunction, (_add, _mul, _max, _min))
to_bfloat16, from_bfloat16 = map(JITFunction, (_to_bfloat16, _from_bfloat16))
await_earlier_kernels = JITFunction(_await_earlier_kernels)
reduce, scan, dot = tl.reduce, tl.associative_scan, tl.dot
