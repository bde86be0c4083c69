"""Describes Python objects by their content, so that the descriptions are equal between processes."""

import builtins
import enum
import functools
import hashlib
import logging
import marshal
import re
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch

from graphkiln.compat import dynamo_guards
from graphkiln.compat.dynamo_guards import ADDRESS_ATTRIBUTE, MARK_PREFIX, TAGGING_MEMBERS
from graphkiln.compat.operators import OperatorBase, OpOverloadPacket

# Their `repr` says all about them.
PLAIN = frozenset({
    type(None), bool, int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented), torch.Size,
    torch.dtype, torch.device, torch.layout, torch.memory_format, types.GenericAlias, types.UnionType,
})  # fmt: skip
_NATIVE_FUNCTIONS = (
    types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType | types.MethodWrapperType
    | types.ClassMethodDescriptorType | types.GetSetDescriptorType | types.MemberDescriptorType
)  # fmt: skip
# The attributes that hold what such an object does.
_WRAPPERS = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    logging.Logger: ("name",),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)
# Python adds the first two on demand, and some packages write docstrings in an order that varies.
_IDLE_MEMBERS = "__slotnames__", "__annotations__", "__doc__"
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
_LONGEST_CONTAINER = 1024
_MARSHAL_WITHOUT_REFERENCES = 2  # Later formats depend on reference counts.


class NotPortable(Exception):
    """Another process could not tell whether it has the same thing."""


def digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode(errors="backslashreplace")).hexdigest()[:32]


def name_of(value: Any) -> str:
    """The name of a module, a class or a function, and for anything else that of its class."""
    if issubclass(kind := type(value), types.ModuleType):
        return str(value.__name__)
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return f"a {name_of(kind)}"


def is_installed(file: object) -> bool:
    """Whether the file is Python's own or an installed package's."""
    return not isinstance(file, str) or "-packages" in file or file.startswith((sys.base_prefix + "/lib", "<frozen"))


class Fingerprints:
    """Remembers what it has described, so it must not outlive a moment in which nothing changes."""

    def __init__(self) -> None:
        self.codes: set[types.CodeType] = set()  # all that the descriptions cover
        self._known: dict[tuple[int, bool], tuple[str, Any]] = {}

    def exact(self, value: Any) -> object:
        """For a value that is compared with `is` or `==`. Raises `NotPortable` if that cannot be described."""
        return self._once(value, self._class, True) if isinstance(value, type) else self._value(value, True)

    def outline(self, value: Any) -> object:
        """The object's code, and which items or attributes it has. Dynamo does not guard a lookup that raised."""
        if (kind := type(value)) in PLAIN or kind is types.CodeType:
            return self.loose(value)
        if kind is types.MethodType:
            return self.loose(value.__func__)
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return self.exact(value)
        if dynamo_guards.is_registry(value):  # PyTorch adds its own classes as its parts are imported.
            return [(name, self.loose(value[key])) for key in value if not (name := name_of(key)).startswith("torch.")]
        contents: object = None
        if issubclass(kind, dict | set | frozenset) and value is not vars(builtins):
            keys = dict.keys(value) if issubclass(kind, dict) else value
            contents = sorted(key if type(key) is str else repr(self.loose(key)) for key in keys)
        elif issubclass(kind, list | tuple | deque):
            contents = len(value)
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else ()
        return self.exact(kind), contents, " ".join(sorted(x for x in attributes if not x.startswith(MARK_PREFIX)))

    def loose(self, value: Any) -> object:
        """Classes are described only by name, and so are those of objects that have no description."""
        return self._value(value, False)

    def _once(self, value: Any, describe: Any, is_whole: bool = False) -> str:
        if (key := (id(value), is_whole)) not in self._known:
            self._known[key] = "a cycle", value
            self._known[key] = digest(describe(value)), value
        return self._known[key][0]

    def _value(self, value: Any, is_exact: bool) -> object:
        if (kind := type(value)) in PLAIN:
            return repr(value)
        if kind is types.FunctionType:
            return self._once(value, self._function)
        if kind is types.CodeType:
            return self._once(value, self._code)
        if issubclass(kind, type):
            return name_of(value)
        if issubclass(kind, types.ModuleType):
            return self._once(value, self._module) if is_exact else name_of(value)
        describe = self.exact if is_exact else self.loose
        if issubclass(kind, enum.Enum):
            return describe(kind), value.name, self.loose(value.value)
        if issubclass(kind, tuple | list | set | frozenset | dict | deque | types.MappingProxyType):
            return self._items(value, describe) if is_exact else self._once(value, self._loose_items)
        if issubclass(kind, _NATIVE_FUNCTIONS):
            owner = getattr(value, "__self__", None)
            return getattr(value, "__module__", None), value.__qualname__, describe(owner)
        if issubclass(kind, _WRAPPER_TYPES):
            names = next(_WRAPPERS[base] for base in kind.__mro__ if base in _WRAPPERS)
            return describe(kind), [describe(getattr(value, name)) for name in names]
        if kind is np.ufunc and vars(np).get(value.__name__) is value:
            return repr(value)
        if issubclass(kind, np.generic | np.dtype | OperatorBase | OpOverloadPacket) or kind.__module__ == "typing":
            return name_of(kind), str(value)
        return self._once(value, self._instance, True) if is_exact else name_of(value)

    def _instance(self, value: Any) -> object:
        """Only one whose whole state lies in its attributes can be described."""
        bases = type(value).__mro__[:-1]
        has_slots = any(vars(base).get("__slots__") for base in bases)
        if has_slots or type(value).__basicsize__ > _PLAIN_SIZE or any(x.__flags__ & _IMMUTABLE_TYPE for x in bases):
            raise NotPortable(f"{name_of(value)} is compared as a whole")
        return self.exact(type(value)), self.exact(getattr(value, "__dict__", None))

    def _loose_items(self, container: Any) -> object:
        return name_of(container) if len(container) > _LONGEST_CONTAINER else self._items(container, self.loose)

    def _items(self, container: Any, describe: Any) -> object:
        if isinstance(container, dict | types.MappingProxyType):
            pairs = dict.items(container) if isinstance(container, dict) else container.items()
            return name_of(container), [(describe(key), describe(item)) for key, item in list(pairs)]
        items = list(map(describe, container))
        return name_of(container), sorted(items, key=repr) if isinstance(container, set | frozenset) else items

    def _code(self, code: types.CodeType) -> object:
        pending = [code]
        while pending:
            self.codes.add(inner := pending.pop())
            pending += [constant for constant in inner.co_consts if type(constant) is types.CodeType]
        return hashlib.sha256(marshal.dumps(code, _MARSHAL_WITHOUT_REFERENCES)).hexdigest()

    def _function(self, function: types.FunctionType) -> object:
        cells = [self.loose(cell.cell_contents) for cell in function.__closure__ or () if cell != types.CellType()]
        attributes = {name: value for name, value in vars(function).items() if name != ADDRESS_ATTRIBUTE}
        extras = function.__code__, function.__defaults__, function.__kwdefaults__, attributes or None
        home = function.__globals__.get("__name__")
        is_at_home = getattr(sys.modules.get(str(home)), "__dict__", None) is function.__globals__
        return name_of(function), home, is_at_home, cells, list(map(self.loose, extras))

    def _class(self, kind: type) -> object:
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return name_of(kind)
        idle = (*_IDLE_MEMBERS, *TAGGING_MEMBERS) if kind is torch.nn.Module else _IDLE_MEMBERS
        members = {name: self.loose(member) for name, member in list(vars(kind).items()) if name not in idle}
        return name_of(kind), sorted(members.items()), list(map(self.exact, (type(kind), *kind.__mro__[1:])))

    def _module(self, module: types.ModuleType) -> object:
        """A user's module is often a configuration, in which a name may be looked up that the trace computed."""
        name, members = module.__name__, vars(module)
        if name == "__main__" or name.partition(".")[0] in ("torch", "graphkiln"):
            return name
        if is_installed(members.get("__file__")):
            return name, self.loose(getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {}).get("__version__"))
        return name, sorted(member for member in members if not member.startswith("__"))
