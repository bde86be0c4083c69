"""Frees what Dynamo has compiled for a code object: its entries, their guards, globals and programs.

Dynamo's own tables hold the code and each other, so none of it would ever be collected.
"""

import types
import weakref
from typing import Any

from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import eval_frame, guards

from graphkiln.compat.patches import require
from graphkiln.frontends.torch.capture.usage import CompiledParts, codes_in_use

# `torch.compile(f)(x)` in a loop drops each wrapper, and counts on Dynamo's entry for `f` to outlive it.
KEPT_WITHOUT_OWNER = 32
_compiled: dict[int, types.CodeType] = {}  # the latest last
_entries_of, _backends = require(eval_frame, "_debug_get_cache_entry_list"), require(eval_frame, "cached_backends")
_InvalidGuards = require(guards, "DeletedGuardManagerWrapper")


def release_code(code: types.CodeType) -> None:
    _compiled.pop(id(code), None)
    managers = {id(entry.guard_manager) for entry in _entries_of(code)}
    # Each object that a guard names has a finalizer that holds all the guards, and most such objects are classes.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        callback = getattr(pending[1], "func", None) if (pending := finalizer.peek()) else None
        if type(owner := getattr(callback, "__self__", None)) is guards.CheckFunctionManager:
            manager = getattr(owner, "guard_manager", None)
            if id(manager) in managers or type(manager) is _InvalidGuards:
                finalizer.detach()
    reset_code(code)


def release_backend(backend: Any) -> None:
    for key, wrapper in list(_backends.items()):
        if getattr(wrapper, "compiler_fn", None) is backend:
            _backends.pop(key, None)


def note_compiled(code: types.CodeType, parts: CompiledParts) -> None:
    """Releases the oldest code that no compiled callable runs any more, once there is much of it."""
    parts.code_id = id(code)
    _compiled.pop(id(code), None)
    in_use = codes_in_use()
    for unused in [old for old in list(_compiled.values()) if id(old) not in in_use][:-KEPT_WITHOUT_OWNER]:
        release_code(unused)
    _compiled[id(code)] = code
