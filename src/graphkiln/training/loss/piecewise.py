"""A loss function under `torch.compile`, whose compiled code lives only as long as a step uses it.

Dynamo files a graph under the code object of its frame, and keeps it for as long as that function exists. After a graph
break those are the user's own functions, which all steps share, and which outlive them.
"""

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import fx

from graphkiln.compat import dynamo_cache, training_dynamo
from graphkiln.compat.dynamo import current_translator
from graphkiln.frontends.torch.backend import CompiledParts, compile_graph, compiled_parts
from graphkiln.frontends.torch.capture.eviction import release_code
from graphkiln.training.loss.capture import fresh_copy

Codes = dict[int, CodeType]  # by id, since equal code objects have separate caches
_running: ContextVar[Codes] = ContextVar("running")
_in_use: dict[int, Codes] = {}  # of each living `CompiledLoss`
_abandoned: Codes = {}


def _call(loss_fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return loss_fn(*args, **kwargs)


class CompiledLoss:
    """Calls the loss function with graph breaks allowed, and records the code objects that it has run."""

    def __init__(self, loss_fn: Callable[..., Any], target: str | None, dynamic: bool | None) -> None:
        _release_abandoned()
        self._loss_fn, function = loss_fn, fresh_copy(_call)
        options: Any = {"target": target} if target else None
        self._compiled = torch.compile(function, backend=_compile_piece, dynamic=dynamic, options=options)
        self._codes = _in_use[id(self)] = {id(function.__code__): function.__code__}
        weakref.finalize(self, _abandon, id(self)).atexit = False

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer = _running.set(self._codes)
        try:
            with training_dynamo.complete_guards():
                return self._compiled(self._loss_fn, args, kwargs)
        finally:
            _running.reset(outer)

    def parts(self) -> CompiledParts:
        return compiled_parts(self._compiled)


def _compile_piece(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    code = training_dynamo.original_code(current_translator().f_code)
    compiled = compile_graph(module, inputs, **settings)

    def run_piece(*inputs: Any) -> Any:
        _running.get({})[id(code)] = code
        return compiled(*inputs)

    return run_piece


def _abandon(owner: int) -> None:
    _abandoned.update(_in_use.pop(owner))
    _release_abandoned()


def _release_abandoned() -> None:
    """The garbage collector may call it at any time, and Dynamo must not lose a cache that it is working on."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    if not any(map(training_dynamo.is_dynamos, frames)):
        while _abandoned:
            key, code = _abandoned.popitem()
            if not any(key in codes for codes in list(_in_use.values())):
                _release(code)


def _release(code: CodeType) -> None:
    """Leaves alone a function that the user has compiled too."""
    family = training_dynamo.with_continuations(code)
    entries = [entry for member in family for entry in dynamo_cache.cache_entries(member)]
    if all(getattr(entry.backend, "compiler_fn", None) is _compile_piece for entry in entries):
        rewritten = [entry.code for entry in entries]
        for member in family:
            release_code(member)
            training_dynamo.forget_continuations(member)
        for member in rewritten:
            training_dynamo.remove_added_globals(member)
