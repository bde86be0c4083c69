"""The record of one fallback, graph break or recompilation, as the report lists it."""

from dataclasses import dataclass

from graphkiln.ir.sources import place_of


@dataclass(frozen=True)
class Fallback:
    """Work that PyTorch does in graphkiln's place, or what made the compiler work more than once."""

    what: str
    why: str
    source: str | None = None  # "file:line"

    @staticmethod
    def for_host_op(name: str, source: str | None) -> "Fallback":
        return Fallback(f"{name} runs through PyTorch", "the op has no generated code", place_of(source))

    def __str__(self) -> str:
        return f"{self.what}: {self.why}" + (f" (at {self.source})" if self.source else "")
