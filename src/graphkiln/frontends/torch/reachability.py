"""Finds the objects and modules that a Python callable can reach, without calling it."""

import functools
import gc
import inspect
import itertools
from collections.abc import Iterable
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


def reachable(*roots: Any) -> list[Any]:
    """What the roots are, close over, name as globals or hold as attributes. The search ends at a module."""
    found: dict[int, Any] = {}
    level = {id(root): root for root in roots}
    for _ in range(SEARCH_DEPTH):
        found |= level
        holders = (holder for holder in level.values() if not isinstance(holder, torch.nn.Module))
        level = {id(held): held for holder in holders for held in _referents(holder) if id(held) not in found}
    return list(found.values())


def reachable_modules(*roots: Any) -> list[torch.nn.Module]:
    outermost = (found for found in reachable(*roots) if isinstance(found, torch.nn.Module))
    return list({id(inner): inner for outer in outermost for inner in outer.modules()}.values())
