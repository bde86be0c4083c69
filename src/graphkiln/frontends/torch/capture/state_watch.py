"""Checks at the backward pass that Python state is as the forward call left it.

It serves graphs that may not break. Their custom backward or hook was traced with the state's old values.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from graphkiln.compat import dynamo, tensors
from graphkiln.frontends.torch.aten.fallbacks import Unsupported

Reader = Callable[[dict[str, Any]], Any]  # Gives a piece of state, from the frame's variables.


def source_reader(source: Any) -> Reader:
    code, helpers = compile(source.name, "<state>", "eval"), dict(dynamo.guard_helpers())
    return lambda scopes: eval(code, helpers, scopes)


def _fingerprint(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), tensors.version_of(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value) if isinstance(value, int | float | str | np.generic) else id(value)


def _members(value: Any, names: Collection[str]) -> Iterable[Any]:
    if isinstance(value, list | set | deque | dict):
        return [*value, *(value.values() if isinstance(value, dict) else ())]
    return [member for name in names if not callable(member := getattr(value, name, None))]


def watching(
    run: Callable[..., Any], readers: Collection[Reader], names: Collection[str], frame_name: str
) -> Callable[..., Any]:
    """`names` are those of the attributes that matter."""

    def read(scopes: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The values must outlive their fingerprints, which may be addresses."""
        values = [reader(scopes) for reader in readers]
        values += [member for value in values if not torch.is_tensor(value) for member in _members(value, names)]
        return values, list(map(_fingerprint, values))

    def run_watched(*inputs: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name != frame_name:
            frame = frame.f_back
        scopes = {"L": dict(frame.f_locals), "G": frame.f_globals}
        before, results = read(scopes), run(*inputs)

        def require_unchanged(_: Any) -> None:
            if read(scopes)[1] != before[1]:
                raise Unsupported(
                    "the backward pass reads Python state that has changed after the forward call. "
                    "Without 'strict' and 'fullgraph', it would run eagerly."
                )

        for node in filter(None, {getattr(result, "grad_fn", None) for result in results}):
            node.register_prehook(require_unchanged)
        return results

    return run_watched
