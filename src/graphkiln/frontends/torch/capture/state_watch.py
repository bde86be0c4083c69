"""Checks at the backward pass that Python state is as the forward call left it.

A custom backward, a hook or a checkpoint's recomputation was traced with the state's old values.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
import torch

from graphkiln.compat import dynamo, tensors
from graphkiln.frontends.torch.aten.fallbacks import Unsupported

Reader = Callable[[dict[str, Any]], Any]  # Gives a piece of state, from the frame's variables.
CONTAINERS = list, dict, set, deque
_CHANGED = (
    "the backward pass reads Python state that has changed after the forward call. "
    "Without 'strict' and 'fullgraph', it would run eagerly."
)
_CHANGED_FOR_CHECKPOINT = (
    "a checkpointed region reads state that has changed after the forward call, and its compiled recomputation cannot "
    "follow that. Call backward before the change, or put that checkpoint under torch.compiler.disable."
)


def source_reader(source: Any) -> Reader:
    code, helpers = compile(source.name, "<state>", "eval"), dict(dynamo.guard_helpers())
    return lambda scopes: eval(code, helpers, scopes)


def _fingerprint(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or tensors.version_of(value)
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value) if isinstance(value, int | float | str | np.generic) else id(value)


def _members(value: Any, names: Collection[str]) -> Iterable[Any]:
    if isinstance(value, CONTAINERS):
        return [*value, *(value.values() if isinstance(value, dict) else ())]
    return [member for name in names if not callable(member := getattr(value, name, None))]


def _scopes_of(frame_name: str) -> dict[str, Any]:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name != frame_name:
        frame = frame.f_back
    return {"L": dict(frame.f_locals), "G": frame.f_globals}


def _checker(read: Callable[[], list[Any]], why: str) -> Callable[[Any], None]:
    """A hook that raises if the state is no longer as it is now."""
    values = read()
    before = values, list(map(_fingerprint, values))  # The values must outlive fingerprints that are addresses.

    def require_unchanged(_: Any) -> None:
        if list(map(_fingerprint, read())) != before[1]:
            raise Unsupported(why)

    return require_unchanged


def _checked_in_backward(results: Any, check: Callable[[Any], None]) -> Any:
    for node in filter(None, {getattr(result, "grad_fn", None) for result in results}):
        node.register_prehook(check)
    return results


def watching(
    run: Callable[..., Any], readers: Collection[Reader], names: Collection[str], frame_name: str
) -> Callable[..., Any]:
    """For a custom backward or a hook. `names` are those of the attributes that matter."""

    def read(scopes: dict[str, Any]) -> list[Any]:
        values = [reader(scopes) for reader in readers]
        return values + [member for value in values if not torch.is_tensor(value) for member in _members(value, names)]

    def run_watched(*inputs: Any) -> Any:
        check = _checker(functools.partial(read, _scopes_of(frame_name)), _CHANGED)
        return _checked_in_backward(run(*inputs), check)

    return run_watched


def watching_recomputation(run: Callable[..., Any], expressions: Iterable[str], frame_name: str) -> Callable[..., Any]:
    """For checkpoints. The expressions are the names of Dynamo's sources."""
    codes: list[CodeType] = []
    helpers = dict(dynamo.guard_helpers())

    def is_stable(expression: str, scopes: dict[str, Any]) -> bool:
        """A bound method is not, since each read makes a new one."""
        with suppress(NameError, LookupError, AttributeError):
            first, second = (eval(expression, helpers, scopes) for _ in range(2))
            return bool(_fingerprint(first) == _fingerprint(second))
        return False

    def read(scopes: dict[str, Any]) -> list[Any]:
        if not codes:
            codes.append(compile(f"[{', '.join(x for x in expressions if is_stable(x, scopes))}]", "<state>", "eval"))
        try:
            values: list[Any] = eval(codes[0], helpers, scopes)
        except (LookupError, AttributeError):  # Something was deleted.
            return []
        return values + [member for value in values if isinstance(value, CONTAINERS) for member in _members(value, ())]

    def run_watched(*inputs: Any) -> Any:
        results = run(*inputs)  # It may write to a tensor that a checkpoint then reads.
        check = _checker(functools.partial(read, _scopes_of(frame_name)), _CHANGED_FOR_CHECKPOINT)
        return _checked_in_backward(results, check)

    return run_watched
