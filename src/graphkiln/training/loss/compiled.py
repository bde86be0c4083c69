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
from torch._dynamo import config, convert_frame, eval_frame, utils
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslator

from graphkiln.compat.patches import configured
from graphkiln.frontends.torch.backend import CompiledParts, compile_graph, compiled_parts
from graphkiln.frontends.torch.capture.eviction import release_code
from graphkiln.training.loss.capture import fresh_copy, guarded_settings

Codes = dict[int, CodeType]  # by id, since equal code objects have separate caches
_running: ContextVar[Codes] = ContextVar("running")
_in_use: dict[int, Codes] = {}  # of each living `CompiledLoss`
_abandoned: Codes = {}


def _call(loss_fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return loss_fn(*args, **kwargs)


class CompiledLoss:
    def __init__(self, loss_fn: Callable[..., Any], target: str | None) -> None:
        _release_abandoned()
        self._loss_fn, function = loss_fn, fresh_copy(_call)
        self._compiled = torch.compile(function, backend=_compile_piece, options={"target": target} if target else None)
        self._codes = _in_use[id(self)] = {id(function.__code__): function.__code__}
        weakref.finalize(self, _abandon, id(self)).atexit = False

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer = _running.set(self._codes)
        try:
            with configured(config, guarded_settings()):
                return self._compiled(self._loss_fn, args, kwargs)
        finally:
            _running.reset(outer)

    def parts(self) -> CompiledParts:
        return compiled_parts(self._compiled)


def _compile_piece(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    code = InstructionTranslator.current_tx().f_code
    if resumed := ContinueExecutionCache.generated_code_metadata.get(code):
        code = resumed.code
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
    if not any(frame.f_code.co_name == "compile_wrapper" or frame.f_globals is vars(convert_frame) for frame in frames):
        while _abandoned:
            key, code = _abandoned.popitem()
            if not any(key in codes for codes in list(_in_use.values())):
                _release(code)


def _release(code: CodeType) -> None:
    """Leaves alone a function that the user has compiled too."""
    family = _with_continuations(code)
    entries = [entry for member in family for entry in eval_frame._debug_get_cache_entry_list(member)]
    if all(getattr(entry.backend, "compiler_fn", None) is _compile_piece for entry in entries):
        rewritten = [entry.code for entry in entries]
        for member in family:
            release_code(member)
            utils.guard_failures.pop(member, None)
            ContinueExecutionCache.cache._remove_id(id(member))
        # Its graph lies among the user's globals until the rewritten code goes, which Dynamo's tracebacks prevent.
        for member in rewritten:
            if member in utils.CleanupManager.instance:
                utils.CleanupManager.instance._remove_id(id(member))


def _with_continuations(code: CodeType) -> list[CodeType]:
    """Dynamo makes a function for what follows each graph break."""
    continuations = ContinueExecutionCache.cache.get(code, {}).values()
    return [code, *(member for continuation in continuations for member in _with_continuations(continuation))]
