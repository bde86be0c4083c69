"""A pytest plugin for a Python that lacks PyTorch: a test that uses it is skipped, and the rest of its file runs."""

import sys
from types import ModuleType

import pytest


class MissingTorch(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        pytest.skip("needs PyTorch", allow_module_level=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Only the test files get the stand-in. While they run, graphkiln sees no PyTorch."""
    sys.modules["torch"] = MissingTorch("torch")
    try:
        return (yield)
    finally:
        del sys.modules["torch"]
