"""How each ATen op becomes IR. Importing this package fills `LOWERINGS` and `VIEWS`."""

from graphkiln.frontends.torch.lowerings import (  # noqa: F401
    attention,
    collectives,
    compaction,
    control,
    convolution,
    creation,
    indexing,
    matmul,
    movement,
    networks,
    pointwise,
    recurrent,
    reductions,
    sampling,
)
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS
from graphkiln.frontends.torch.lowerings.views import VIEWS, is_view

__all__ = ["LOWERINGS", "VIEWS", "is_view"]
