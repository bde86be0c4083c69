"""How each ATen op becomes IR. Importing this package fills `LOWERINGS` and `VIEWS`."""

from graphkiln.frontends.torch.lowerings import (  # noqa: F401
    collectives,
    control,
    creation,
    distances,
    dynamic_shapes,
    fourier,
    indexing,
    layers,
    linalg,
    matmul,
    movement,
    pointwise,
    random_numbers,
    reductions,
    sorting,
)
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS
from graphkiln.frontends.torch.lowerings.views import VIEWS, is_view

__all__ = ["LOWERINGS", "VIEWS", "is_view"]
