"""How each ATen op becomes IR. Importing this package fills `LOWERINGS` and `VIEWS`."""

from graphkiln.frontends.torch.lowerings import (  # noqa: F401
    attention,
    collectives,
    control,
    convolution,
    creation,
    ctc,
    distances,
    dynamic_shapes,
    embedding_bags,
    fourier,
    indexing,
    linalg,
    matmul,
    movement,
    networks,
    pointwise,
    random_numbers,
    recurrent,
    reductions,
    resampling,
    sorting,
)
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS
from graphkiln.frontends.torch.lowerings.views import VIEWS, is_view

__all__ = ["LOWERINGS", "VIEWS", "is_view"]
