"""Readers of PyTorch's global switches. Each is a native function, so steady calls may use it."""

import torch

from graphkiln.compat.probes import probe

with probe():
    # Takes a backend and an op, such as "cuda" and "conv".
    float32_precision = torch._C._get_fp32_precision_getter
with probe():
    deterministic_algorithms = torch._C._get_deterministic_algorithms
    deterministic_cudnn = torch._C._get_cudnn_deterministic
with probe():
    fills_uninitialized_memory = torch._C._get_deterministic_fill_uninitialized_memory
with probe():
    is_nnpack_enabled = torch._C._get_nnpack_enabled
with probe():
    attention_priority_order = torch._C._get_sdp_priority_order
