"""Tells a package's own code from a user's, whose meaning no cache key can cover.

A function may call, close over or read anything. So what a user's lowering, rule or target makes is never cached.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any


def _parts(code: Any) -> Iterator[Any]:
    """The functions and classes inside partials and decorators, and those too."""
    while code is not None:
        if isinstance(code, functools.partial):
            for argument in filter(callable, (*code.args, *code.keywords.values())):
                yield from _parts(argument)
            code = code.func
        else:
            yield code
            code = vars(code).get("__wrapped__") if inspect.isfunction(code) else None


def is_from(code: Any, *packages: str) -> bool:
    """Whether a function, a class or an object's class was written in one of these packages."""

    def is_inside(part: Any) -> bool:
        if inspect.isfunction(part):  # Its own `__module__` may be a copy.
            module = part.__globals__.get("__name__")
        else:
            module = getattr(getattr(part, "__objclass__", part), "__module__", None)
        return str(module).partition(".")[0] in packages

    return all(map(is_inside, _parts(code)))
