"""Element types."""

import math
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

Scalar = bool | int | float


class DType(Enum):
    """An element type. Each value is its name in both NumPy and PyTorch."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    __hash__ = object.__hash__  # Enum's own hash runs Python code, and types are hashed constantly.

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:  # It names the type for NumPy, and takes longer to import than all of graphkiln.
            import ml_dtypes  # noqa: F401
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """For arrays that only generated code reads. It needs no import."""
        return np.dtype(np.uint16) if self is DType.BF16 else self.numpy

    @cached_property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @cached_property
    def bits(self) -> int:
        return 1 if self is DType.BOOL else 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_signed_integer(self) -> bool:
        return self.value.startswith("int")

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.itemsize == 2

    @cached_property
    def widened(self) -> "DType":
        """The type that arithmetic on this one runs in."""
        return DType.F32 if self.is_half else self

    @cached_property
    def lowest(self) -> Scalar:
        if self.is_integer:
            return int(np.iinfo(self.numpy).min)
        return -np.inf if self.is_float else False

    @cached_property
    def highest(self) -> Scalar:
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return np.inf if self.is_float else True

    def scalar(self, value: Scalar) -> Scalar:
        """Rounds or wraps a Python number to one that this type holds."""
        if self is DType.BOOL:
            return bool(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(self.widened.numpy.type(value)))
        lowest = int(self.lowest)
        return (int(value) - lowest) % (1 << self.bits) + lowest

    def holds(self, value: Scalar) -> bool:
        """Whether the number survives a cast to this type, with the sign of a zero."""
        if not self.is_float and not math.isfinite(value):
            return False
        return (held := self.scalar(value)) == value and math.copysign(1, held) == math.copysign(1, value)

    def __repr__(self) -> str:
        return self.value
