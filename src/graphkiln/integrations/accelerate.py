"""Adds graphkiln to Accelerate's closed list of backends, which Hugging Face's `Trainer` checks names against.

This runs inside other packages' imports, so no failure of its own may escape.
"""

import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any

_HOME, _NAME = "accelerate.utils.dataclasses", "GRAPHKILN"


def _add_backend(home: Any) -> None:
    with suppress(Exception):  # A release that keeps its list in another way will itself refuse the name.
        backends = home.DynamoBackend
        if _NAME not in backends._value2member_map_:
            member = backends._member_type_.__new__(backends, _NAME)
            member._name_ = member._value_ = _NAME
            setattr(backends, _NAME, member)
            backends._value2member_map_[_NAME] = member


class _AfterImport:
    """An import hook. Importing Accelerate from here would import PyTorch, so it waits for the user to do that."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _HOME or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        with suppress(Exception):
            _add_backend_after_loading(spec)
        return spec


def _add_backend_after_loading(spec: Any) -> None:
    execute = spec.loader.exec_module

    def execute_and_add(module: Any) -> None:
        execute(module)
        _add_backend(module)

    spec.loader.exec_module = execute_and_add


def register() -> None:
    if _HOME in sys.modules:
        _add_backend(sys.modules[_HOME])
    elif "accelerate" in sys.modules or importlib.util.find_spec("accelerate"):
        sys.meta_path.insert(0, _AfterImport())
