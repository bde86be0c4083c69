"""Finds the Python state that an optimizer's `step` can read or write, without calling it.

The search follows the names in the code: globals, closures, attributes and the items of containers. A trace holds for
as long as each of those places has the same object, or a number of the same type.
"""

import argparse
import dis
import enum
import functools
import inspect
import logging
import operator
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from graphkiln.compat.training import MODULE_TABLES
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.frontends.torch.tracing.executable import picker
from graphkiln.training.optimizers.lamb import Lamb
from graphkiln.training.optimizers.tracing.numbers import is_number

ABSENT: Any = object()
_MOST_PLACES = 100_000
_IMPLICIT_NAMES = "__call__", "__getattr__", "__getitem__", "__setitem__", "__iter__", "__enter__", "__exit__"
_IMMUTABLE = type(None), type(...), bool, str, bytes, complex, range, slice, enum.Enum, logging.Logger
# Their functions give the same result for the same arguments, and have no other effect.
_PURE_PACKAGES = {
    "abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "graphkiln", "inspect",
    "itertools", "logging", "math", "numbers", "numpy", "operator", "_operator", "_functools", "torch", "types",
    "typing", "warnings", "_warnings",
}  # fmt: skip
_LIBRARIES = {*sys.stdlib_module_names, *_PURE_PACKAGES}


class Place(NamedTuple):
    """An item of a dict or a list, or an attribute of a class or a closure's cell."""

    holder: Any
    key: Any

    def reader(self) -> Callable[[], Any]:
        holder, key = self
        if isinstance(holder, list):
            return functools.partial(operator.getitem, holder, key)
        if isinstance(holder, types.CellType):
            return functools.partial(getattr, holder, key)
        return functools.partial((holder if isinstance(holder, dict) else vars(holder)).get, key, ABSENT)

    def write(self, value: Any) -> None:
        is_item = isinstance(self.holder, dict | list)
        if value is ABSENT:
            (operator.delitem if is_item else delattr)(*self)
        else:
            (operator.setitem if is_item else setattr)(*self, value)


def is_numeric(value: Any) -> bool:
    return is_number(value) or (type(value) is tuple and bool(value) and all(map(is_number, value)))


def _module_of(value: Any) -> str:
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__"))
    if inspect.isbuiltin(value) and not inspect.ismodule(owner := value.__self__) and owner is not None:
        return _module_of(owner)
    return str(value.__module__ if isinstance(value, type) or inspect.isbuiltin(value) else type(value).__module__)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_searched(module: str) -> bool:
    return not _is_library(module) or module.startswith("torch.optim") or module == _module_of(Lamb.__init__)


@functools.cache
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its globals, and whatever may be the name of an attribute."""
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    inner = [_names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return frozenset(global_names.union(*(x for x, _ in inner))), frozenset(names.union(*(x for _, x in inner)))


class _Search:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        self.containers: list[Any] = []  # whose length counts
        self.globals: dict[tuple[int, str], Place] = {}
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []  # It may wrap others.
        self.unknown: list[str] = []
        self.names = {"step", "state", "param_groups", *MODULE_TABLES, *_IMPLICIT_NAMES}
        self._unnamed: dict[str, list[Place]] = defaultdict(list)  # attributes that no code has mentioned yet
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = [optimizer]
        while self._pending and len(self.places) < _MOST_PLACES:
            if id(value := self._pending.pop()) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        if self._pending:
            self.unknown.append(f"more than {_MOST_PLACES} Python objects")

    def _add(self, place: Place) -> None:
        self.places[id(place.holder), id(place.key) if isinstance(place.key, torch.Tensor) else place.key] = place
        self._pending.append(place.reader()())

    def _visit(self, value: Any) -> None:
        module = _module_of(value)
        if value is ABSENT or is_number(value) or isinstance(value, _IMMUTABLE):
            return
        if isinstance(value, dict | list | set):
            self.containers.append(value)
            keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
            for key in keys:
                self._add(Place(value, key))
            self._pending += () if isinstance(value, list) else value
            if not _is_library(module):
                self._visit_object(value)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, property):
            self._pending += value.fget, value.fset
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            self._pending += value.__func__, getattr(value, "__self__", None)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif inspect.isfunction(value) and _is_searched(module):
            self._visit_function(value, is_users=not _is_library(module))
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self._visit_attributes(vars(value))
        elif isinstance(value, type) and _is_searched(module):
            self._visit_class(value)
            self._pending.append(None if issubclass(value, torch.optim.Optimizer) else value.__init__)
        elif inspect.ismodule(value) and not _is_library(module):
            self._visit_attributes(vars(value))
        elif hasattr(value, "__dict__") and (
            isinstance(value, torch.nn.Module | torch.optim.Optimizer | argparse.Namespace | types.SimpleNamespace)
            or (_is_searched(module) and not inspect.ismodule(value))
        ):
            self._visit_object(value)
        else:
            self._visit_library(value, module)

    def _visit_library(self, value: Any, module: str) -> None:
        package = module.partition(".")[0]
        is_code = inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, type)
        is_constant = package in ("torch", "typing") or type(value).__name__ in ("ufunc", "object", "UnionType")
        if package not in _PURE_PACKAGES or module.startswith("numpy.random") or not (is_code or is_constant):
            self.unknown.append(module if is_code else f"a {type(value).__name__}")
        elif module == "numpy" and inspect.ismodule(value):
            self._visit_attributes({"random": value.random})
        elif inspect.isbuiltin(value):
            self._pending.append(None if inspect.ismodule(value.__self__) else value.__self__)
        elif inspect.isfunction(value):  # A decorator, such as `no_grad`.
            self._pending.append(getattr(value, "__wrapped__", None))

    def _visit_function(self, function: types.FunctionType, is_users: bool) -> None:
        global_names, names = _names_in(function.__code__)
        for name in names - self.names:
            self.names.add(name)
            for place in self._unnamed.pop(name, ()):
                self._add(place)
        for name in global_names:
            place = self.globals[id(function.__globals__), name] = Place(function.__globals__, name)
            if is_users:
                self._add(place)
            elif isinstance(value := place.reader()(), dict | types.FunctionType):
                self._pending.append(value)
        for cell in function.__closure__ or ():
            if cell != types.CellType():
                self._add(Place(cell, "cell_contents"))
        self._pending += function.__defaults__, function.__kwdefaults__

    def _visit_object(self, value: Any) -> None:
        self.containers.append(attributes := getattr(value, "__dict__", {}))
        self._visit_attributes(attributes)
        self.optimizers += [value] * isinstance(value, torch.optim.Optimizer)
        if id(kind := type(value).__mro__) not in self._seen:
            self._seen[id(kind)] = kind
            self._visit_class(type(value))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_searched(_module_of(base)) or base is Lamb:
                self._visit_attributes(base)

    def _visit_attributes(self, holder: Any) -> None:
        for name in list(holder if isinstance(holder, dict) else vars(holder)):
            if name in self.names and name not in ("__init__", "__dict__", "__class__"):
                self._add(Place(holder, name))
            elif name not in self.names:
                self._unnamed[name].append(Place(holder, name))


class PythonState:
    """That state at one moment. `unknown` names what the code may use, and no guard can follow."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        search = _Search(optimizer)
        self.places, self.tensors, self.unknown = list(search.places.values()), search.tensors, search.unknown
        self.globals, self.optimizers = list(search.globals.values()), search.optimizers
        self._readers = [place.reader() for place in self.places]
        self.values = list(map(operator.call, self._readers))
        numeric = [number for number, value in enumerate(self.values) if is_numeric(value)]
        self._numbers_of, self.numeric_places = picker(numeric), [self.places[number] for number in numeric]
        self._objects_of = picker(sorted(set(range(len(self.values))) - set(numeric)))
        self.numbers, self._objects = self._numbers_of(self.values), self._objects_of(self.values)
        self._kinds = list(map(type, self.numbers))
        self._containers = search.containers
        self._copies = [x.copy() if isinstance(x, list) else set(x) for x in search.containers]
        self._lengths = list(map(len, self._containers))
        self._sets = [container for container in self._containers if isinstance(container, set)]
        self._set_copies = list(map(set, self._sets))
        self._plain = list(filter(is_plain, self.tensors))
        self._addresses = list(map(torch.Tensor.data_ptr, self._plain))
        # While these live, no other tensor can take their place at the same address.
        self._storages = [tensor.untyped_storage() for tensor in self._plain]

    def is_current(self) -> bool:
        """Also reads `numbers` again."""
        if list(map(len, self._containers)) != self._lengths or self._sets != self._set_copies:
            return False
        self.values = list(map(operator.call, self._readers))
        self.numbers = self._numbers_of(self.values)
        return (
            all(map(operator.is_, self._objects_of(self.values), self._objects))
            and list(map(type, self.numbers)) == self._kinds
            and list(map(torch.Tensor.data_ptr, self._plain)) == self._addresses
        )

    def has_resized_sequence(self) -> bool:
        pairs = zip(self._containers, self._lengths, strict=True)
        return self._sets != self._set_copies or any(isinstance(x, list) and len(x) != length for x, length in pairs)

    def new_places(self) -> Iterator[Place]:
        for container, copy in zip(self._containers, self._copies, strict=True):
            if isinstance(container, dict):
                yield from (Place(container, key) for key in list(container) if key not in copy)

    def restore(self) -> None:
        for place in list(self.new_places()):
            place.write(ABSENT)
        for container, copy in zip(self._containers, self._copies, strict=True):
            if isinstance(container, list):
                container[:] = copy
            elif isinstance(container, set):
                container.clear()
                container.update(copy)
        for place, read, value in zip(self.places, self._readers, self.values, strict=True):
            if read() is not value:
                place.write(value)
