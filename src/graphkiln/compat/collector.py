"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports and graphs make many objects and few cycles, and each full collection walks all of PyTorch's."""
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to enable it for good.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
