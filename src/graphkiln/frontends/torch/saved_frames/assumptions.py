"""What a trace took for granted without a guard, because it cannot change within one process."""

import builtins
import dis
import importlib.util
import re
import sys
import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkiln.compat import operators
from graphkiln.compat.dynamo_guards import TracedFrame
from graphkiln.frontends.torch.saved_frames.fingerprints import Fingerprints, NotPortable, is_installed, name_of

_IMPORT = dis.opmap["IMPORT_NAME"]
_ADDED_ON_DEMAND = {"__annotations__", "__warningregistry__"}
_VERSIONED = {"torch", "graphkiln", *sys.stdlib_module_names}  # The cache's key has their versions.


def module_named(name: str) -> types.ModuleType:
    """A trace may import a part of a package that is in use. No other code is run on the word of a cache entry."""
    package = sys.modules[name.partition(".")[0]]
    if name not in sys.modules and is_installed(getattr(package, "__file__", None)):
        importlib.import_module(name)
    return sys.modules[name]


class Assumptions(NamedTuple):
    global_names: dict[str, list[str]]  # by module. Dynamo does not notice one that comes to hide a builtin.
    calls: list[tuple[Any, ...]]  # such as `get_world_size()`
    modules: list[types.ModuleType]  # Dynamo does not guard a `hasattr` on one.
    words: set[str]  # all that the trace may have used as a name

    def described(self, fingerprints: Fingerprints) -> object:
        scopes = [(vars(module_named(module)), names) for module, names in self.global_names.items()]
        found = [[_global(scope[name], fingerprints) for name in names if name in scope] for scope, names in scopes]
        results = [repr(function(*args, **kwargs)) for function, args, kwargs in self.calls]
        members = [sorted(self.words & _members(module)) for module in self.modules]
        return found, members, re.sub(r" at 0x\w+", "", repr(results))


def _members(module: types.ModuleType) -> set[str]:
    """Without its submodules, which come with whatever is imported."""
    if isinstance(module, operators.OpNamespace):
        return operators.op_names_in(module)
    return {name for name, value in list(vars(module).items()) if not issubclass(type(value), types.ModuleType)}


def _global(value: Any, fingerprints: Fingerprints) -> object:
    return fingerprints.loose(value) if type(value) is types.FunctionType else name_of(value)


def assumptions_of(frame: TracedFrame, guarded: Sequence[Any]) -> Assumptions:
    """`guarded` holds the objects that the guards read."""
    modules = dict.fromkeys(value for value in guarded if issubclass(type(value), types.ModuleType))
    texts = (*guarded, *(text for code in frame.codes for text in (*code.co_names, *code.co_consts)))
    words = {text for text in texts if type(text) is str and text.isidentifier()} - _ADDED_ON_DEMAND
    names: dict[str, set[str]] = defaultdict(set)
    calls = {repr(call): call for call in frame.folded_calls}
    for code, scope in frame.codes.items():
        module = str(scope.get("__name__"))
        if getattr(sys.modules.get(module), "__dict__", None) is scope:
            names[module].update(name for name in code.co_names if name in scope or name in vars(builtins))
        if "hash" in code.co_names:  # That of a string differs between processes.
            calls["hash"] = hash, ["text"], {}
        for package in _imported_packages(code) - sys.modules.keys():
            calls[package] = importlib.util.find_spec, [package], {}
    global_names = {module: sorted(found) for module, found in names.items()}
    return Assumptions(global_names, list(calls.values()), list(modules), words)


def _imported_packages(code: types.CodeType) -> set[str]:
    steps = dis.get_instructions(code) if _IMPORT in code.co_code[::2] else ()
    return {step.argval.partition(".")[0] for step in steps if step.opcode == _IMPORT} - {""}


def require_covered(frame: TracedFrame, fingerprints: Fingerprints) -> None:
    """An edit to any code that was traced must change some description."""
    for code, scope in frame.codes.items():
        if code not in fingerprints.codes and str(scope.get("__name__")).partition(".")[0] not in _VERSIONED:
            raise NotPortable(f"no guard leads to {code.co_qualname}")
