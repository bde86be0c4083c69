"""Finds and replaces the symbolic sizes inside a node's attributes and types."""

from collections.abc import Callable
from typing import Any

from graphkiln.ir.symbolic import Expr, Size, Symbol
from graphkiln.ir.types import Ref, Tensor


def map_sizes(value: Any, function: Callable[[Expr], Size]) -> Any:
    """A copy of an attribute or type, with `function` applied to each symbolic size. Regions are left alone."""
    if isinstance(value, tuple):
        return tuple(element if isinstance(element, int) else map_sizes(element, function) for element in value)
    if isinstance(value, Expr):
        return function(value)
    if isinstance(value, Tensor):
        return Tensor(value.dtype, map_sizes(value.shape, function))
    if isinstance(value, Ref):
        return Ref(map_sizes(value.tensor, function))
    return value


def symbols_in(value: Any) -> set[Symbol]:
    found: set[Symbol] = set()

    def note(size: Expr) -> Size:
        found.update(size.symbols)
        return size

    map_sizes(value, note)
    return found
