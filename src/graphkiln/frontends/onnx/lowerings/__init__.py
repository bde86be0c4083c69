"""The lowerings of ONNX's ops. Importing this package fills `LOWERINGS`. Any other op expands to its ONNX function."""

from graphkiln.frontends.onnx.lowerings import (  # noqa: F401
    activations,
    contrib,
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
from graphkiln.frontends.onnx.lowerings.registry import EXTENSIONS, LOWERINGS

__all__ = ["EXTENSIONS", "LOWERINGS"]
