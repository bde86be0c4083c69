"""Vendors' routines, called through PyTorch on memory that the plan owns. Each fills its first arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphkiln.compat import cuda, dispatch, settings
from graphkiln.ir import DType

aten = torch.ops.aten


def tensor_at(
    address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], device: torch.device
) -> torch.Tensor:
    empty = torch.empty(0, dtype=getattr(torch, dtype.value), device=device)
    if 0 in shape:
        return empty.view(tuple(shape))
    nbytes = dtype.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
    return empty.set_(cuda.storage_at(address, device, nbytes), 0, shape, strides)


def _matmul(result: torch.Tensor, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    if bias is not None:
        torch.addmm(bias[0], left[0], right[0], out=result[0])
    elif len(result) == 1:
        torch.mm(left[0], right[0], out=result[0])
    else:
        torch.bmm(left, right, out=result)


def _bucket(result: torch.Tensor, targets: torch.Tensor) -> None:
    count = len(result) - len(targets) - 1
    narrow = next(dtype for dtype in (torch.int16, torch.int32, torch.int64) if count <= torch.iinfo(dtype).max)
    keys = targets.clamp(-1, count).remainder_(count + 1).to(narrow)  # A radix sort takes a pass for each byte.
    ordered = torch.empty_like(keys)
    torch.sort(keys, stable=True, out=(ordered, result[count + 1 :]))
    torch.searchsorted(ordered, torch.arange(count + 1, dtype=narrow, device=keys.device), out=result[: count + 1])


def _as_images(tensors: Sequence[torch.Tensor], geometry: Sequence[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """Channels second, as PyTorch names them, and with at least two spatial axes."""
    strides, padding, dilations, groups = geometry
    if len(strides) == 1:
        tensors = [tensor[:, None] for tensor in tensors]
        strides, padding, dilations = (1, *strides), (0, *padding), (1, *dilations)
    options = [strides, padding, dilations, False, [0] * len(strides), groups]
    return [tensor.movedim(-1, 1) for tensor in tensors], options


def _takes_cudnn_channels_last(x: torch.Tensor, weight: torch.Tensor, options: Sequence[Any]) -> bool:
    """PyTorch keys its cuDNN plans by the layout that it would pick itself, which in float64 is never channels-last."""
    backend = cuda.convolution_backend(x, weight, None, *options)
    layout = cuda.convolution_memory_format(x, weight, backend)
    return bool(backend == cuda.CUDNN and layout != torch.contiguous_format)


def _convolution(result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *geometry: Any) -> None:
    (result, x, weight), options = _as_images([result, x, weight], geometry)
    strides, padding, dilations, *_, groups = options
    if 1 in (x.shape[1], result.shape[1]) or not _takes_cudnn_channels_last(x, weight, options):
        result.copy_(aten.convolution(x, weight, None, *options))
        return
    is_deterministic = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    switches = torch.backends.cudnn.benchmark, is_deterministic, settings.float32_precision("cuda", "conv") == "tf32"
    aten.cudnn_convolution.out(x, weight, padding, strides, dilations, groups, *switches, out=result)


def _convolution_input_gradient(result: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, *geometry: Any) -> None:
    (result, grad, weight), options = _as_images([result, grad, weight], geometry)
    result.copy_(aten.convolution_backward(grad, result, weight, None, *options, [True, False, False])[0])


def _convolution_weight_gradient(result: torch.Tensor, grad: torch.Tensor, x: torch.Tensor, *geometry: Any) -> None:
    (result, grad, x), options = _as_images([result, grad, x], geometry)
    result.copy_(aten.convolution_backward(grad, x, result, None, *options, [False, True, False])[1])


def _attention(output: torch.Tensor, log_sum_exp: torch.Tensor, *arguments: Any) -> None:
    made, statistics = cuda.attention(*arguments)
    output.transpose(1, 2).copy_(made)
    log_sum_exp.copy_(statistics.view_as(log_sum_exp))


def _attention_backward(*arguments: Any) -> None:
    for result, gradient in zip(arguments[:3], cuda.attention_backward(*arguments[3:]), strict=True):
        result.transpose(1, 2).copy_(gradient)


_ROUTINES: dict[str, Callable[..., None]] = {
    "matmul": _matmul,
    "bucket": _bucket,
    "attention": _attention,
    "attention_backward": _attention_backward,
    "convolution": _convolution,
    "convolution_input_gradient": _convolution_input_gradient,
    "convolution_weight_gradient": _convolution_weight_gradient,
}


def call_routine(name: str, tensors: Sequence[torch.Tensor], options: Sequence[Any]) -> None:
    result, *operands = tensors
    if not result.numel():
        return
    with torch.no_grad(), dispatch.autocast_disabled():
        if name != "bucket" and not all(operand.numel() for operand in operands) and len(operands) == 2:
            result.zero_()
        else:
            _ROUTINES[name](result, *operands, *options)
