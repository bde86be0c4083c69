"""The interface through which `explain` and `check` see a session or a training step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from graphkiln.diagnostics.report import Report

if TYPE_CHECKING:
    from graphkiln.diagnostics.checking.verdict import Verdict


class Inspectable(ABC):
    """It is a base class and not a structural type, since a user's module may have methods of the same names."""

    @abstractmethod
    def report(self) -> Report:
        """What `explain` returns."""

    @abstractmethod
    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: Callable[..., Any] | None) -> "Verdict":
        """What `check` returns."""
