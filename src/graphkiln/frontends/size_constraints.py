"""Solves for a graph's symbolic sizes from the sizes of a call's inputs, and checks the graph's guards on them."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln.ir.symbolic import Size, evaluate

# A truth value, or (relation, size, size), or (connective, guard, ...).
Guard = bool | tuple[Any, ...]

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
CONNECTIVES: dict[str, Callable[[list[bool]], bool]] = {"And": all, "Or": any, "Not": lambda x: not x[0]}


def _holds(guard: Guard, sizes: Mapping[str, int]) -> bool:
    if isinstance(guard, bool):
        return guard
    name, *parts = guard
    if name in CONNECTIVES:
        return CONNECTIVES[name]([_holds(part, sizes) for part in parts])
    return bool(RELATIONS[name](*(evaluate(part, sizes) for part in parts)))


class SymbolSource(NamedTuple):
    """The call's value at this position equals `factor * symbol + offset`."""

    position: int
    factor: int = 1
    offset: int = 0


class SizeConstraints(NamedTuple):
    """What a graph requires of a call's `values`: a flat list of its sizes, strides or Python numbers."""

    sources: Mapping[str, SymbolSource]  # by the symbol's name
    expected: Sequence[Size | str]  # for each value; a text stands for one that is not an integer
    guards: Sequence[Guard]

    def solve(self, values: Sequence[Any]) -> dict[str, int]:
        return {name: (values[at] - offset) // factor for name, (at, factor, offset) in self.sources.items()}

    def mismatches(self, values: Sequence[Any], sizes: Mapping[str, int]) -> Iterator[tuple[int, Any]]:
        """The position of each wrong value, with the right one."""
        for position, (value, size) in enumerate(zip(values, self.expected, strict=True)):
            if (wanted := size if isinstance(size, str) else evaluate(size, sizes)) != value:
                yield position, wanted

    def failed_guard(self, sizes: Mapping[str, int]) -> int | None:
        """The position of the first guard that does not hold."""
        return next((position for position, guard in enumerate(self.guards) if not _holds(guard, sizes)), None)
