"""The records of fallbacks to PyTorch, graph breaks and recompilations, which the report lists."""

from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir.locations import place_of


@dataclass(frozen=True)
class Fallback:
    """Work that PyTorch does in graphkiln's place, or what made the compiler work more than once."""

    what: str
    why: str
    source: str | None = None  # "file:line"

    def __str__(self) -> str:
        return f"{self.what}: {self.why}" + (f" (at {self.source})" if self.source else "")


class HostOp(NamedTuple):
    """An op that has no generated code, so that the program calls back into PyTorch for it."""

    name: str
    source: str | None

    @property
    def fallback(self) -> Fallback:
        return Fallback(f"{self.name} runs through PyTorch", "the op has no generated code", place_of(self.source))

    def __str__(self) -> str:
        return self.fallback.what + (f" ({place_of(self.source)})" if self.source else "")
