"""Remembers which compiled graphs each `torch.compile`d callable has run.

Dynamo shares a graph between all the callables of one code object, so ownership is known only while a graph runs.
"""

import sys
import traceback
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from graphkiln.compat.dynamo_cache import WRAPPER_NAME, context_of
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.tracing.executable import Executable


@dataclass(eq=False)
class CompiledParts:
    """The programs that a compiled callable has run, with its eager fallbacks, graph breaks and recompilations."""

    executables: list[Executable] = field(default_factory=list)
    eager_reasons: list[str] = field(default_factory=list)
    graph_breaks: list[Fallback] = field(default_factory=list)
    recompiles: list[Fallback] = field(default_factory=list)
    eager_code: list[Fallback] = field(default_factory=list)  # what was kept out of the graphs
    code_id: int | None = None  # of the Python code that one graph came from


_BACKEND = "graphkiln.frontends.torch.backend"
_used: weakref.WeakKeyDictionary[Any, dict[CompiledParts, None]] = weakref.WeakKeyDictionary()


def note_use(parts: CompiledParts) -> None:
    """Adds a graph's parts to the innermost compiled callable on the stack."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name != WRAPPER_NAME:
        frame = frame.f_back
    if frame and (context := frame.f_locals.get("self")) is not None:
        _used.setdefault(context, {})[parts] = None


def codes_in_use() -> set[int | None]:
    contexts = filter(None, (reference() for reference in _used.keyrefs()))  # Other threads may be adding some.
    return {parts.code_id for context in contexts for parts in list(_used[context])}


def running_call() -> object:
    """The frame of the outermost compiled callable on the stack, None in a backward pass, or else a new object."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(frame.f_code.co_name == "run_backward" and frame.f_globals["__name__"] == _BACKEND for frame in frames):
        return None
    return next((frame for frame in reversed(frames) if frame.f_code.co_name == WRAPPER_NAME), object())


def compiled_parts(compiled: Any) -> CompiledParts:
    """What a compiled function or module has run so far, forward and backward, in the order of first use."""
    if (context := context_of(compiled)) is None:
        raise TypeError(f"a {type(compiled).__name__} that torch.compile has not compiled has no compiled parts")
    used = list(_used.get(context, ()))
    reasons = dict.fromkeys(reason for parts in used for reason in parts.eager_reasons)
    return CompiledParts(
        [executable for parts in used for executable in parts.executables],
        list(reasons),
        [event for parts in used for event in parts.graph_breaks],
        [event for parts in used for event in parts.recompiles],
        list(dict.fromkeys(code for parts in used for code in parts.eager_code)),
    )
