"""Dynamo's cache of compiled frames, and the wrappers that `torch.compile` returns."""

import types
import weakref
from typing import Any

import torch

from graphkiln.compat.probes import probe, require, require_in_source

with probe():
    from torch._C._dynamo.eval_frame import reset_code
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries
    from torch._dynamo.guards import CheckFunctionManager, DeletedGuardManagerWrapper

    def evict_code(code: types.CodeType) -> None:
        """Frees a code object's entries, with their guards and programs, which would never be collected otherwise."""
        managers = {id(entry.guard_manager) for entry in cache_entries(code)}
        # Each object that a guard names has a finalizer that holds all the guards, and most such objects are classes.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            callback = getattr(pending[1], "func", None) if (pending := finalizer.peek()) else None
            if type(owner := getattr(callback, "__self__", None)) is CheckFunctionManager:
                manager = getattr(owner, "guard_manager", None)
                if id(manager) in managers or type(manager) is DeletedGuardManagerWrapper:
                    finalizer.detach()
        reset_code(code)


with probe():
    from torch._dynamo.eval_frame import cached_backends

    def release_backend(backend: Any) -> None:
        for key, wrapper in list(cached_backends.items()):
            if getattr(wrapper, "compiler_fn", None) is backend:
                cached_backends.pop(key, None)


with probe():
    from torch._dynamo import eval_frame

    # `torch.compile` returns a function of this name, whose closure holds its own Dynamo context as `self`.
    WRAPPER_NAME = require_in_source(eval_frame, "compile_wrapper")

    def context_of(compiled: Any) -> Any:
        """The Dynamo context of a compiled function or module, or None if it is not one."""
        for candidate in (getattr(compiled, "_compiled_call_impl", None), getattr(compiled, "forward", None), compiled):
            function: Any = getattr(candidate, "__func__", candidate)
            if hasattr(function, "__code__") and function.__code__.co_name == WRAPPER_NAME:
                cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
                return cells["self"].cell_contents
        return getattr(compiled, "dynamo_ctx", None)


with probe():
    require(torch.compiler.disable(torch.nn.Identity()), "_orig_mod")

    def unwrapped_name(name: str) -> str:
        """The name of a wrapper's parameter or buffer in the module that it wraps."""
        return name.removeprefix("_orig_mod.")


with probe():
    require(torch.compiler.disable(lambda: None), "_torchdynamo_orig_callable")

    def wrapped_function(wrapper: Any) -> Any:
        """None if it wraps no function."""
        return getattr(wrapper, "_torchdynamo_orig_callable", None)
