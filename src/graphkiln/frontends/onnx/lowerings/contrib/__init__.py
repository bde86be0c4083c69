"""ONNX Runtime's contrib ops, which its optimiser and its quantisers write. Its CPU kernels are their meaning."""

from graphkiln.frontends.onnx.lowerings.contrib import attention, block_quantized, fused, quantized  # noqa: F401
