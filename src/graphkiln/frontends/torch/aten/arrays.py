"""Tensors as NumPy arrays and back, with no copy on the CPU."""

import torch

from graphkiln.ir import DType
from graphkiln.ir.interpreter import Array


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:  # PyTorch does not know NumPy's.
        return to_array(tensor.detach().resolve_neg().view(torch.int16)).view(DType.BF16.numpy)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == DType.BF16.numpy:
        return torch.from_numpy(array.view(DType.I16.numpy)).view(torch.bfloat16)
    return torch.from_numpy(array)
