"""PyTorch's private functions for CUDA streams, raw device memory and cuDNN."""

from collections.abc import Callable

import torch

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
