"""Fake kernels for ATen ops that PyTorch has none for. Without one, an op keeps its whole graph from compiling."""

from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat.operators import has_kernel_for_key

_library = torch.library.Library("aten", "IMPL")


def _like(position: int) -> Callable[..., torch.Tensor]:
    return lambda *args, **_: args[position].new_empty(args[position].shape)


def _geqrf(x: torch.Tensor) -> Any:
    *batch, rows, columns = x.shape
    return x.new_empty((*batch, columns, rows)).mT, x.new_empty((*batch, torch.sym_min(rows, columns)))


def _with_mask(x: torch.Tensor, *_: Any) -> Any:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


_KERNELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad"), _like(0)),
    **dict.fromkeys(("multi_margin_loss_backward", "multilabel_margin_loss_backward"), _like(1)),
    "fractional_max_pool3d_backward": _like(1),
    "binomial": lambda count, probability, generator=None: count.new_empty(count.shape),
    "geqrf": _geqrf,
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "fake_quantize_per_channel_affine_cachemask": _with_mask,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
}
for _name, _kernel in _KERNELS.items():
    if not has_kernel_for_key(f"aten::{_name}", "Meta"):
        _library.impl(_name, _kernel, "Meta")
