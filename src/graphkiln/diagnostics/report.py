"""What `graphkiln.explain` gives."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

KERNELS_SHOWN = 12
LINE_WIDTH = 100


class Kernel(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def ops(self) -> Sequence[str]: ...
    @property
    def sources(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Fallback:
    """Work that PyTorch does in graphkiln's place."""

    what: str
    why: str
    source: str | None = None  # "file:line"

    def __str__(self) -> str:
        return f"{self.what}: {self.why}" + (f" (at {self.source})" if self.source else "")


@dataclass(frozen=True, repr=False)
class Report:
    """Kernels and memory are those of a whole step's latest program, or else of all the pieces."""

    kernels: list[Kernel]
    fallbacks: list[Fallback]
    arena_bytes: int
    lower_bound_bytes: int  # the most bytes that are live at once, which no arena can go below
    compilations: int

    def __repr__(self) -> str:
        figures = {
            "kernels": len(self.kernels),
            "arena bytes": self.arena_bytes,
            "lower bound bytes": self.lower_bound_bytes,
            "compilations": self.compilations,
            "fallbacks": len(self.fallbacks),
        }
        lines = [f"{name:18}{value:>14,}" for name, value in figures.items()]
        lines += [f"  {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines + self._kernel_table())

    def _kernel_table(self) -> list[str]:
        """The kernels that fuse the most ops, with equal ones on one line."""
        counts = Counter((each.name, tuple(each.ops)) for each in self.kernels)
        shown = sorted(counts, key=lambda each: -len(each[1]))[:KERNELS_SHOWN]
        lines = ["", "calls  kernel"] if shown else []
        for name, ops in shown:
            text = textwrap.shorten(f"{name}: {' '.join(dict.fromkeys(ops))}", LINE_WIDTH, placeholder=" ...")
            lines.append(f"{counts[name, ops]:5}  {text}")
        if hidden := len(counts) - len(shown):
            lines.append(f"       and {hidden} more")
        return lines
