"""Undoes what a failed forward pass did to buffers, such as batch-norm statistics, outside a compiled program."""

import functools
import gc
import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

SEARCH_DEPTH = 4
ITEMS_SEARCHED = 64  # A longer list is data, and searching all of it would slow every step.


def _referents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict | list | tuple):
        items = holder.values() if isinstance(holder, dict) else holder
        return itertools.islice(items, ITEMS_SEARCHED)
    if isinstance(holder, functools.partial):
        return holder.func, *holder.args, *holder.keywords.values()
    if inspect.ismethod(holder):
        return holder.__self__, holder.__func__
    if inspect.isfunction(holder):
        enclosed = gc.get_referents(*holder.__closure__ or ())  # Unlike `cell_contents`, skips empty cells.
        named = map(holder.__globals__.get, holder.__code__.co_names)
        return *enclosed, *named, *(holder.__defaults__ or ())
    if isinstance(holder, torch.Tensor | type) or inspect.ismodule(holder):
        return ()
    return getattr(holder, "__dict__", {}).values()


def reachable_modules(*roots: Any) -> list[torch.nn.Module]:
    """The modules that the roots are, close over, name as globals or hold as attributes."""
    found: dict[int, torch.nn.Module] = {}
    level = list(roots)
    for _ in range(SEARCH_DEPTH):
        holders = {id(each): each for each in level}.values()
        found |= {id(each): each for each in holders if isinstance(each, torch.nn.Module)}
        level = [each for holder in holders if id(holder) not in found for each in _referents(holder)]
    return list({id(inner): inner for outer in found.values() for inner in outer.modules()}.values())


@contextmanager
def buffers_restored_on_failure(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    except BaseException:
        for module, name, buffer, values in saved:
            module._buffers[name] = buffer
            # A buffer that repeats its memory cannot be written, by the step or by us.
            if buffer.layout is torch.strided and buffer.shape == values.shape and 0 not in buffer.stride():
                buffer.data.copy_(values)
        raise
