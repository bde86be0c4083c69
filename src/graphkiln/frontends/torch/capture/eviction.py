"""Evicts Dynamo's compiled frames once no compiled callable uses them, so that their programs can be freed."""

import types

from graphkiln.compat import dynamo_cache
from graphkiln.frontends.torch.capture.usage import CompiledParts, codes_in_use

# `torch.compile(f)(x)` in a loop drops each wrapper, and counts on Dynamo's entry for `f` to outlive it.
KEPT_WITHOUT_OWNER = 32
_compiled: dict[int, types.CodeType] = {}  # the latest last


def release_code(code: types.CodeType) -> None:
    _compiled.pop(id(code), None)
    dynamo_cache.evict_code(code)


def note_compiled(code: types.CodeType, parts: CompiledParts) -> None:
    """Releases the oldest code that no compiled callable runs any more, once there is much of it."""
    parts.code_id = id(code)
    _compiled.pop(id(code), None)
    in_use = codes_in_use()
    for unused in [old for old in list(_compiled.values()) if id(old) not in in_use][:-KEPT_WITHOUT_OWNER]:
        release_code(unused)
    _compiled[id(code)] = code
