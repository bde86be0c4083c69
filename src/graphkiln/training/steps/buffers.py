"""Undoes what a failed forward pass did to buffers, such as batch-norm statistics, outside a compiled program."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from graphkiln.compat.training import buffers_of


@contextmanager
def buffers_restored_on_failure(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in buffers_of(module).items()
        if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    except BaseException:
        for module, name, buffer, values in saved:
            buffers_of(module)[name] = buffer
            # A buffer that repeats its memory cannot be written, by the step or by us.
            if buffer.layout is torch.strided and buffer.shape == values.shape and 0 not in buffer.stride():
                buffer.data.copy_(values)
        raise
