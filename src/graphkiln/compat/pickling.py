"""The rules for pickles: they name only what `graphkiln` exports, and hold plain data under a version number.

Raise `VERSION` when a state changes its meaning, and keep reading the earlier ones.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

VERSION = 1
VERSION_KEY = "graphkiln_pickle_version"
Named = TypeVar("Named")


def public(definition: Named) -> Named:
    """Pickle names a class or a function by its `__module__`, which must outlast a move of its file."""
    definition.__module__ = "graphkiln"
    return definition


def with_version(state: Mapping[str, Any]) -> dict[str, Any]:
    return {VERSION_KEY: VERSION, **state}


def without_version(state: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a state that is too new. Those of the first release have no version."""
    if (version := (rest := dict(state)).pop(VERSION_KEY, 0)) > VERSION:
        from pickle import UnpicklingError  # Importing graphkiln does not need it.

        raise UnpicklingError(
            f"The pickle has version {version}, and this graphkiln reads up to {VERSION}. Upgrade graphkiln."
        )
    return rest


class PublicError(Exception):
    """The base of the errors that `graphkiln` exports. An internal subclass of one is pickled as that one."""

    def __init_subclass__(cls) -> None:
        if PublicError in cls.__bases__:
            public(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        kind = next(base for base in type(self).__mro__ if not base.__module__.startswith("graphkiln."))
        return kind, self.args, with_version(vars(self))

    def __setstate__(self, state: dict[str, Any] | None, /) -> None:
        super().__setstate__(without_version(state or {}))
