"""Adds graphkiln to Accelerate's closed list of backends, which Hugging Face's `Trainer` checks names against."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_HOME, _NAME = "accelerate.utils.dataclasses", "GRAPHKILN"


def _add_backend(home: Any) -> None:
    backends = home.DynamoBackend
    if _NAME not in backends._value2member_map_:
        member = backends._value2member_map_[_NAME] = backends._member_type_.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        setattr(backends, _NAME, member)


class _AfterImport:
    """Importing Accelerate from here would import PyTorch, so this waits for the user to do it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _HOME:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_add(module: Any) -> None:
            execute(module)
            _add_backend(module)

        spec.loader.exec_module = execute_and_add
        found: ModuleSpec = spec
        return found


def register() -> None:
    if _HOME in sys.modules:
        _add_backend(sys.modules[_HOME])
    elif importlib.util.find_spec("accelerate"):
        sys.meta_path.insert(0, _AfterImport())
