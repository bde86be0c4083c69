"""Temporary changes to PyTorch, which only the thread that makes them can see.

While any thread wants a function replaced, a dispatcher stands in its place and calls the replacements of the current
thread, if it has any. Dynamo's compile lock is held to install and remove it, so no trace sees either happen. It is not
held in between, where the user's code may run and wait for other threads.
"""

import functools
import gc
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from graphkiln.compat.probes import (
    TORCH_VERSION,
    IncompatibleTorchError,
    name_of,
    require,
    require_parameters,
    required,
)

with required():
    from torch._dynamo.convert_frame import compile_lock

# Called with the function that it replaces, and then with that function's arguments.
Replacement = Callable[..., Any]
# Puts a replacement in force, in this thread, for the length of a `with` block.
PatchPoint = Callable[[Replacement], AbstractContextManager[None]]
_THREADS_SHARE_SETTINGS = TORCH_VERSION < "2.12"


class _Patch:
    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock
        self.by_thread: dict[int, Callable[..., Any]] = {}

        @functools.wraps(stock)
        def dispatcher(*args: Any, **kwargs: Any) -> Any:
            return self.by_thread.get(threading.get_ident(), stock)(*args, **kwargs)

        self.dispatcher = dispatcher


_installed: dict[Hashable, tuple[_Patch, Callable[[], None]]] = {}


@contextmanager
def _replaced(
    place: Hashable, install: Callable[[], tuple[_Patch, Callable[[], None]]], replacement: Replacement
) -> Iterator[None]:
    thread = threading.get_ident()
    with compile_lock:
        if place not in _installed:
            _installed[place] = install()
        patch, restore = _installed[place]
        outer = patch.by_thread.get(thread)
        patch.by_thread[thread] = functools.partial(replacement, outer or patch.stock)
    try:
        yield
    finally:
        if outer:
            patch.by_thread[thread] = outer
        else:
            del patch.by_thread[thread]
        with compile_lock:
            if not patch.by_thread and _installed.get(place) == (patch, restore):
                del _installed[place]
                restore()


def _table_holding(owner: Any, function: Callable[..., Any]) -> str | None:
    """The name of a dict beside the function that holds it too, bare or in a record."""
    for name, table in list(vars(owner).items()):
        if type(table) is dict and name != "__builtins__":
            entries = list(table.values())
            fields = gc.get_referents(*(entry for entry in entries if not inspect.isroutine(entry)))
            if any(held is function for held in (*entries, *fields)):
                return str(name)
    return None


def patched(owner: Any, name: str, replacement: Replacement) -> AbstractContextManager[None]:
    """In this thread, a function of a class or a module runs as `replacement(stock, *args, **kwargs)`.

    A module that took the function with `from ... import` keeps its own name for it: patch that module.
    """

    def install() -> tuple[_Patch, Callable[[], None]]:
        if not callable(require(owner, name)):
            raise IncompatibleTorchError(f"{name_of(owner, name)} is not a function")
        attribute, is_inherited = inspect.getattr_static(owner, name), name not in vars(owner)
        is_wrapped = isinstance(attribute, staticmethod | classmethod)
        patch = _Patch(attribute.__func__ if is_wrapped else attribute)
        if table := _table_holding(owner, patch.stock):
            raise IncompatibleTorchError(f"{name_of(owner, name)} is called through {name_of(owner, table)}")
        setattr(owner, name, type(attribute)(patch.dispatcher) if is_wrapped else patch.dispatcher)
        return patch, lambda: delattr(owner, name) if is_inherited else setattr(owner, name, attribute)

    return _replaced((owner, name), install, replacement)


def patch_point(owner: Any, name: str, *parameters: str) -> PatchPoint:
    """A function that the rest of graphkiln may replace. `parameters` are those that its replacements read."""
    if parameters:
        require_parameters(require(owner, name), *parameters)
    return functools.partial(patched, owner, name)


def _kernel_patched(op: Any, key: Any, replacement: Replacement) -> AbstractContextManager[None]:
    """The same for an op's kernel in the Python dispatcher, which runs while PyTorch traces."""

    def use(kernel: Callable[..., Any]) -> None:
        op.py_kernels[key] = kernel
        require(op, "_dispatch_cache").clear()

    def install() -> tuple[_Patch, Callable[[], None]]:
        require(op, "_dispatch_cache")
        if key not in require(op, "py_kernels"):
            raise IncompatibleTorchError(f"{op} has no Python kernel for {key}")
        patch = _Patch(op.py_kernels[key])
        use(patch.dispatcher)
        return patch, lambda: use(patch.stock)

    return _replaced((op, key), install, replacement)


@contextmanager
def decomposition_patched(op: Any, replacement: Replacement) -> Iterator[None]:
    """Replaces the rule by which PyTorch takes a composite op apart while it traces, with autograd or without."""
    keys = require(torch._C, "DispatchKey")
    with (
        _kernel_patched(op, keys.CompositeImplicitAutograd, replacement),
        _kernel_patched(op, keys.Autograd, replacement),
    ):
        yield


def configured(config: Any, settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Changes settings of one of PyTorch's config modules, such as `torch._dynamo.config`."""
    for name in settings:
        require(config, name)
    return _shared_settings(config, settings) if _THREADS_SHARE_SETTINGS else config.patch(dict(settings))


# For each setting in use: the value that it had, then those of its users in the order of their arrival.
_values: dict[tuple[Any, str], dict[object, Any]] = {}
_values_lock = threading.Lock()  # Steady calls come here, and must not wait for another thread's trace.


@contextmanager
def _shared_settings(config: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """Threads leave in any order, so the value that one of them found is not the one to put back."""
    user = object()
    with _values_lock:
        for name, value in settings.items():
            _values.setdefault((config, name), {None: getattr(config, name)})[user] = value
            setattr(config, name, value)
    try:
        yield
    finally:
        with _values_lock:
            for name in settings:
                values = _values[config, name]
                del values[user]
                setattr(config, name, next(reversed(values.values())))
                if len(values) == 1:
                    del _values[config, name]
