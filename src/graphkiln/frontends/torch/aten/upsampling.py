"""A custom op for `interpolate`. PyTorch's decomposition into gathers gives other results than its eager kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from graphkiln.compat import operators
from graphkiln.compat.tensors import suggest_memory_format
from graphkiln.frontends.torch.aten.schemas import overload_named

# By mode and number of spatial axes. Each has a namesake that ends in `_backward`.
ATEN_NAMES = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}


@torch.library.custom_op("graphkiln::upsample", mutates_args=())
def upsample(
    x: torch.Tensor,
    sizes: Sequence[int],
    mode: str,
    aligned: bool,
    scales: Sequence[float],
    backward: bool,
    is_unambiguous: bool = False,
) -> torch.Tensor:
    """`sizes` are the result's, and a scale of zero is none. With `backward` it is the transposed map.

    `is_unambiguous` says that guards rule out the sizes at which eager's kernels disagree about a scale.
    """
    op = overload_named(f"aten.{ATEN_NAMES[mode, len(sizes)]}{'_backward' * backward}.default")
    shapes = (x.shape[2:], (*x.shape[:2], *sizes)) if backward else (sizes,)
    result: torch.Tensor = op(x, *shapes, *[aligned] * ("nearest" not in mode), *(scale or None for scale in scales))
    return result.contiguous(memory_format=suggest_memory_format(x))


@upsample.register_fake
def _fake(x: torch.Tensor, sizes: Sequence[int], *_: Any) -> torch.Tensor:
    return torch.empty((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, *options, backward, is_unambiguous = inputs
    ctx.arguments = x.shape[2:], *options, not backward, is_unambiguous


upsample.register_autograd(lambda ctx, grad: (upsample(grad, *ctx.arguments), *[None] * 6), setup_context=_remember)
upsample.register_autocast("cuda", torch.float32)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """As `torch.nn.functional.interpolate`, for arguments that it has accepted."""
    rank, given = input.ndim - 2, scale_factor if size is None else size
    numbers = list(given) if isinstance(given, list | tuple) else [given] * rank
    kinds = (int, float) if size is None else (int, torch.SymInt)
    if antialias or (mode, rank) not in ATEN_NAMES or not all(isinstance(number, kinds) for number in numbers):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    sizes = operators.upsample_compute_output_size(input.shape, None, numbers) if size is None else numbers
    keeps_scales = size is None and not recompute_scale_factor and not align_corners
    scales = [float(number) if keeps_scales else 0.0 for number in numbers]
    axes = zip(input.shape[2:], sizes, scales, strict=True)
    is_unambiguous = all(new > int(scale) * old for old, new, scale in axes if can_be_ambiguous(scale))
    return upsample(input, sizes, mode, bool(align_corners), scales, False, is_unambiguous)


def can_be_ambiguous(scale: float) -> bool:
    """Some of eager's kernels ignore a scale that leaves a size as it is, or doubles it, and others do not."""
    return 1 < scale < 3 and scale != 2
