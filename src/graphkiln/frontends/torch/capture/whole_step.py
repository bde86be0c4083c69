"""The patches under which Dynamo captures a loss function as one graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.frontends.torch.aten.recurrent_ops import lengths_kept_symbolic


@contextmanager
def whole_step_patches() -> Iterator[None]:
    with lengths_kept_symbolic():
        yield
