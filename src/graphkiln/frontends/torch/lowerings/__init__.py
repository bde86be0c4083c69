"""How each ATen op becomes IR. Importing this package fills `LOWERINGS` and `VIEWS`."""

from graphkiln.frontends.torch.lowerings import (  # noqa: F401
    attention,
    bags,
    collectives,
    compaction,
    control,
    convolution,
    creation,
    distances,
    indexing,
    matmul,
    movement,
    networks,
    pointwise,
    recurrent,
    reductions,
    resampling,
    sampling,
    sorting,
)
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS
from graphkiln.frontends.torch.lowerings.views import VIEWS, is_view

__all__ = ["LOWERINGS", "VIEWS", "is_view"]
