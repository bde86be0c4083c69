"""Importing this package fills `LOWERINGS`. An op that is not there is imported as the function that ONNX gives it."""

from graphkiln.frontends.onnx.lowerings import (  # noqa: F401
    activations,
    control,
    convolution,
    creation,
    detection,
    indexing,
    layers,
    matmul,
    movement,
    pointwise,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    signal,
    sorting,
)
from graphkiln.frontends.onnx.lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS"]
