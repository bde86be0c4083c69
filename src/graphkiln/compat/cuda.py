"""PyTorch's private functions for CUDA streams, raw device memory and cuDNN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphkiln.compat.probes import probe, require

with probe():
    if torch.backends.cuda.is_built():
        current_raw_stream: Callable[[int], int] = require(torch._C, "_cuda_getCurrentRawStream")
with probe():
    spin_on_current_stream: Callable[[int], None] = require(torch.cuda, "_sleep")  # Takes GPU cycles.
with probe():
    storage_at = torch._C._construct_storage_from_data_pointer
with probe():
    convolution_backend = require(torch._C, "_select_conv_backend")
    convolution_memory_format = require(torch._C, "_conv_determine_backend_memory_format")
    CUDNN = require(torch._C, "_ConvBackend").Cudnn
with probe():
    _attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    _attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    _attention_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    _attention_backward_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    """The output and each row's log-sum-exp, from cuDNN. For Triton's interpreter, the CPU's kernel stands in."""
    if not query.is_cuda:
        return list(_attention_on_cpu(query, key, value, 0.0, causal, scale=scale))
    return list(_attention(query, key, value, None, True, 0.0, causal, scale=scale)[:2])


def attention_backward(*arguments: Any) -> Sequence[Tensor]:
    query, key, value, output, grad, log_sum_exp, causal, scale = arguments
    saved = grad, query, key, value, output
    if not query.is_cuda:
        return list(_attention_backward_on_cpu(*saved, log_sum_exp[..., 0], 0.0, causal, scale=scale))
    seed, lengths = query.new_empty((), dtype=torch.int64), (query.shape[2], key.shape[2])  # There is no dropout.
    return list(
        _attention_backward(*saved, log_sum_exp, seed, seed, None, None, None, *lengths, 0.0, causal, scale=scale)
    )
