"""Pickles a saved frame. Its bytecode may hold any object, and a copy of a user's object would not be that object."""

import inspect
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat import operators
from graphkiln.frontends.torch.saved_frames.assumptions import module_named
from graphkiln.frontends.torch.saved_frames.fingerprints import PLAIN, NotPortable, name_of


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _code(data: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    return code.replace(co_consts=constants)


def _function(code: types.CodeType) -> Callable[..., Any]:
    return types.FunctionType(code, {})


def _is_self_contained(function: types.FunctionType) -> bool:
    return not (function.__code__.co_names or function.__closure__ or function.__defaults__ or function.__kwdefaults__)


def _reduced_function(function: Any) -> Any:
    if isinstance(function, types.FunctionType) and _is_self_contained(function):
        return _function, (function.__code__,)
    module, name = sys.modules.get(function.__module__), function.__name__
    named = getattr(module, name, None)
    if getattr(named, "__wrapped__", None) is function:  # Dynamo looks through `functools.cache`.
        return getattr, (named, "__wrapped__")
    # Pickle takes a function of pybind11 for a method of the record that describes it.
    has_owner = not isinstance(getattr(function, "__self__", module), types.ModuleType)
    return (getattr, (module, name)) if named is function and has_owner else NotImplemented


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return module_named, (value.__name__,)
        if isinstance(value, operators.OpNamespace):
            return getattr, (torch.ops, value.name)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return _reduced_function(value)
        is_named = isinstance(value, type) or inspect.ismethoddescriptor(value)
        is_record = type(value).__module__.partition(".")[0] in ("graphkiln", "torch")
        if isinstance(value, torch.Tensor | torch.nn.Module) or not (is_named or is_record or type(value) in PLAIN):
            raise NotPortable(f"the compiled code holds {name_of(value)}")
        return NotImplemented
