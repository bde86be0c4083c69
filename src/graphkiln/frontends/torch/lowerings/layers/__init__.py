"""The lowerings of neural networks' layers and losses."""

from graphkiln.frontends.torch.lowerings.layers import (  # noqa: F401
    attention,
    convolution,
    ctc,
    embedding_bags,
    networks,
    recurrent,
    resampling,
)
