"""Decides whether two layers are built alike, and pairs the objects that each has of its own."""

import functools
import types
from collections import OrderedDict
from typing import Any

import torch

_SCALARS = int, float, str, bool, type(None), torch.dtype, torch.device


def _parts(value: Any) -> dict[Any, Any] | None:
    """None for an object that may hold more than can be seen."""
    if isinstance(value, torch.nn.Module | torch.Tensor):
        return {"__dict__": vars(value)} if isinstance(value, torch.nn.Module) else {}
    if type(value) in (dict, OrderedDict, types.MappingProxyType):
        return dict(value)
    if type(value) in (list, tuple, set, torch.Size):
        return dict(enumerate(value))
    if type(value) is functools.partial:
        return dict(enumerate((value.func, value.args, value.keywords)))
    return dict(enumerate((value.__func__, value.__self__))) if type(value) is types.MethodType else None


class Twins:
    """Tensors are only paired. Their sizes and dtypes are the caller's to compare."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[Any, Any]] = {}  # of distinct objects, by the id of the first
        self.shared: set[int] = set()  # the ids of the objects that both have
        self._seconds: set[int] = set()

    def match(self, first: Any, second: Any, is_read: bool = True) -> bool:
        """A number or a text among the attributes, such as a layer's index, may differ unless the trace has read it."""
        if type(first) is not type(second):
            return False
        if type(first) in _SCALARS:
            return not is_read or repr(first) == repr(second)
        if id(first) in self.pairs:
            return self.pairs[id(first)][1] is second
        if first is second:
            self.shared.add(id(first))
            return True
        ours, theirs = _parts(first), _parts(second)
        if ours is None or theirs is None or list(ours) != list(theirs) or id(second) in self._seconds:
            return False
        self.pairs[id(first)] = first, second
        self._seconds.add(id(second))
        return all(self.match(ours[key], theirs[key], is_read=not isinstance(first, dict)) for key in ours)
