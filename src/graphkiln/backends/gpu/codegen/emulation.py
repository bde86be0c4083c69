"""`intrinsics` for Triton's interpreter, which lacks libdevice and mishandles bfloat16."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

add, mul, max, min = np.add, np.multiply, np.maximum, np.minimum


def _array(x: Any) -> Any:
    return x.handle.data.view(ml_dtypes.bfloat16) if x.dtype == tl.bfloat16 else x.handle.data


def _tensor(array: Any, dtype: Any, is_scalar: bool = False) -> Any:
    return tl.tensor(TensorHandle(array, dtype), dtype if is_scalar else tl.block_type(dtype, list(array.shape)))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        arrays = list(map(_array, operands))
        is_scalar = not any(operand.type.is_block() for operand in operands)
        return _tensor(function(*arrays).astype(arrays[0].dtype), operands[0].dtype, is_scalar)

    return call


_NAMES = "fmod", "pow", "atan2", "floor", "ceil", "trunc", "rint", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"
libdevice = SimpleNamespace(
    **{name: _elementwise(getattr(np, name)) for name in (*_NAMES, "tan")},
    erf=_elementwise(np.vectorize(math.erf, otypes=[float])),
)
exp2 = _elementwise(np.exp2)


def to_bfloat16(x: Any) -> Any:
    return _tensor(_array(x).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16, not x.type.is_block())


def from_bfloat16(x: Any) -> Any:
    return _tensor(_array(x).astype(np.float32), tl.float32, not x.type.is_block())


def await_earlier_kernels() -> None:
    """Kernels run one at a time here."""


def reduce(x: Any, axis: int, combiner: np.ufunc, keep_dims: bool = False) -> Any:
    array = np.ascontiguousarray(np.moveaxis(_array(x), axis, -1))  # NumPy sums pairwise only along memory.
    result = np.asarray(combiner.reduce(array, -1, array.dtype))
    if keep_dims:
        return _tensor(np.expand_dims(result, axis), x.dtype)
    return _tensor(np.atleast_1d(result), x.dtype, not result.ndim)


def scan(x: Any, axis: int, combiner: np.ufunc) -> Any:
    return _tensor(combiner.accumulate(_array(x), axis, _array(x).dtype), x.dtype)


def dot(a: Any, b: Any, total: Any, input_precision: str | None = None) -> Any:
    return _tensor(_array(total) + _array(a).astype(np.float32) @ _array(b).astype(np.float32), tl.float32)


dot_in_parts = dot
