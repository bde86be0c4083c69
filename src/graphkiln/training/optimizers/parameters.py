"""Lists an optimizer's parameters, and compares and describes tensors that must fit them."""

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_like(value: object, model: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return all(getattr(value, name) == getattr(model, name) for name in ("shape", "dtype", "layout", "device"))


def describe(tensor: torch.Tensor) -> str:
    return f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {list(tensor.shape)}"
