"""Converts PyTorch's dtypes and strided layouts to the IR's, and rejects tensors that it cannot represent."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from graphkiln.compat.tensors import is_zero_tensor
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.ir import DType, Tensor
from graphkiln.ir.ops.views import strides_of
from graphkiln.ir.symbolic import Shape, Size, dot, evaluate, hint_of, minimum, product

DEVICE_TYPES = "cpu", "cuda"
TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} tensors are not supported")
    return _DTYPES[dtype]


def is_addressable(tensor: torch.Tensor) -> bool:
    return (tensor.is_cpu or _is_nvidia(tensor)) and tensor.layout is torch.strided


def _is_nvidia(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a real tensor's address and strides tell where its values are."""
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return not is_subclass and is_addressable(tensor) and not is_zero_tensor(tensor)


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor's memory, with a last axis for the real and imaginary parts. Any other stays as it is."""
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor


def require_supported(tensor: torch.Tensor, takes_complex: bool = False) -> None:
    """Refuses a tensor that is not a strided array of numbers in CPU or NVIDIA GPU memory."""
    dtype_of(tensor.dtype.to_real() if takes_complex and tensor.dtype is not torch.complex32 else tensor.dtype)
    if not (tensor.is_cpu or _is_nvidia(tensor)):
        raise Unsupported(f"tensors on {tensor.device} are not supported")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("sparse, nested and lazily negated tensors are not supported")


def geometry_of(tensor: torch.Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The shape and strides that it has `as_pairs`."""
    if tensor.is_complex():
        return (*tensor.shape, 2), (*(2 * stride for stride in tensor.stride()), 1)
    return tuple(tensor.shape), tensor.stride()


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, counted in elements. A complex tensor is seen `as_pairs`."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0
    device: str = "cpu"
    is_complex: bool = False
    is_conjugate: bool = False  # Its values are the conjugates of those in memory.

    @staticmethod
    def of(tensor: torch.Tensor, size: Callable[[Any], Size] = int) -> "Layout":
        """From the tensor's own address. `size` translates a fake tensor's numbers."""
        shape, strides = (tuple(map(size, numbers)) for numbers in geometry_of(tensor))
        dtype, device = dtype_of(tensor.dtype.to_real()), str(tensor.device)
        return Layout(dtype, shape, strides, 0, device, tensor.is_complex(), tensor.is_conj())

    @staticmethod
    def row_major(tensor: Tensor) -> "Layout":
        return Layout(tensor.dtype, tensor.shape, strides_of(tensor.shape))

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.dtype, self.shape)

    @property
    def memory_order(self) -> tuple[int, ...] | None:
        """The axes from outermost to innermost, or None if the elements leave gaps or overlap."""
        order = list(range(len(self.shape)))
        if 0 in self.shape:
            return tuple(order)
        moving = [axis for axis in order if self.shape[axis] != 1]
        by_stride = sorted(moving, key=lambda axis: -hint_of(self.strides[axis]))
        step: Size = 1
        for place, axis in zip(reversed(moving), reversed(by_stride), strict=True):
            if self.strides[axis] != step:
                return None
            order[place], step = axis, step * self.shape[axis]
        return tuple(order)

    @property
    def may_overlap(self) -> bool:
        """At typical sizes, whether some axis steps by less than the smaller axes cover."""
        axes = [(hint_of(step), hint_of(n)) for step, n in zip(self.strides, self.shape, strict=True) if n != 1]
        covered = 1
        for step, size in sorted(axes):
            if step < covered:
                return 0 not in self.shape
            covered += step * (size - 1)
        return False

    @property
    def span(self) -> Size:
        """The number of elements from the first to the last, gaps included."""
        count = product(self.shape)
        if self.memory_order is not None:
            return count
        return minimum(count, 1) * (1 + dot([size - 1 for size in self.shape], self.strides))

    @property
    def physical(self) -> Tensor:
        """The dense array that covers the same memory."""
        order = self.memory_order
        return Tensor(self.dtype, (self.span,) if order is None else tuple(self.shape[i] for i in order))

    def evaluated(self, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The shape, strides and offset as numbers."""
        shape, strides = (tuple(evaluate(n, sizes) for n in part) for part in (self.shape, self.strides))
        return shape, strides, evaluate(self.offset, sizes)
