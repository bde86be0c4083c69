"""Checks that the installed PyTorch has the internals that graphkiln uses, none of which a release promises to keep.

The other modules of this package bind each private name inside `with probe():`, one block for each feature. The names
are ordinary globals, so they keep their types and cost nothing to use. If a block fails, its module still imports, and
reading a name that the block left unbound raises `IncompatibleTorchError`.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, TracebackType
from typing import Any

import torch

OLDEST_TESTED, NEWEST_TESTED = "2.11", "2.15"
TORCH_VERSION = torch.__version__  # It compares with strings as a version does.


class IncompatibleTorchError(RuntimeError):
    """PyTorch's internals are not as graphkiln expects."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"graphkiln does not work with PyTorch {torch.__version__}, where {difference}. It is tested with PyTorch "
            f"{OLDEST_TESTED} to {NEWEST_TESTED}. Install a release of PyTorch that graphkiln's `torch` extra allows."
        )
        self.difference = difference


class probe:
    """Defers the failure of a block at the top level of a module until one of the block's names is read."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not traceback or not isinstance(error, ImportError | AttributeError | IncompatibleTorchError):
            return False
        frame = traceback.tb_frame
        failures = frame.f_globals.setdefault("__getattr__", _Failures())
        # A name belongs to the last block that failed before the line that binds it.
        stores = (step for step in dis.get_instructions(frame.f_code) if step.offset > traceback.tb_lasti)
        failures.differences |= {step.argval: _difference(error) for step in stores if step.opname == "STORE_NAME"}
        return True


class _Failures:
    """A module's `__getattr__`, which Python asks only for the names that are unbound."""

    def __init__(self) -> None:
        self.differences: dict[str, str] = {}

    def __call__(self, name: str) -> Any:
        if name in self.differences:
            raise IncompatibleTorchError(self.differences[name])
        raise AttributeError(name)


@contextmanager
def required() -> Iterator[None]:
    """Fails at once where `probe` would wait: for what a whole module needs, and inside functions."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise IncompatibleTorchError(_difference(error)) from error


def _difference(error: ImportError | AttributeError | IncompatibleTorchError) -> str:
    if isinstance(error, IncompatibleTorchError):
        return error.difference
    if isinstance(error, AttributeError) and error.name:
        return f"{name_of(error.obj, error.name)} is missing"
    return f"an import fails: {error}"


def name_of(owner: Any, name: str) -> str:
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"


def require(owner: Any, name: str) -> Any:
    """An attribute that must exist."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise IncompatibleTorchError(f"{name_of(owner, name)} is missing") from None


def getter(example: Any, name: str) -> Callable[[Any], Any]:
    """A function that reads a private attribute from objects such as `example`. It runs no Python code."""
    require(example, name)
    return operator.attrgetter(name)


def require_in_source(module: Any, name: str) -> str:
    """Gives back the name of a nested function or an attribute, once the module's code is seen to have it."""
    pending = [module.__loader__.get_code(module.__name__)]
    while pending:
        code = pending.pop()
        if name == code.co_name or name in code.co_names:
            return name
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    raise IncompatibleTorchError(f"{name_of(module, name)} is missing")


def require_parameters(function: Callable[..., Any], *names: str) -> None:
    """Checks that a function still has parameters with these names, in this order."""
    found = [name for name in inspect.signature(function).parameters if name in names]
    if found != list(names):
        raise IncompatibleTorchError(f"{function.__qualname__} does not take ({', '.join(names)})")
