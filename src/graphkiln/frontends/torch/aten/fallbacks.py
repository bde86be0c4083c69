"""What happens when part of a program cannot be compiled."""

from typing import NamedTuple

from graphkiln.ir.sources import place_of


class Unsupported(RuntimeError):
    """A function cannot be imported, or cannot run on these inputs. Nothing has changed, so eager can run it."""


def as_unsupported(error: Exception) -> Unsupported:
    """Any error of tracing ends in eager, which raises it again if the fault is the program's."""
    summary = str(error).strip().partition("\n")[0]
    return Unsupported(error if isinstance(error, Unsupported) else f"tracing raised {type(error).__name__}: {summary}")


class HostOp(NamedTuple):
    """One op that runs through PyTorch."""

    name: str
    source: str | None

    def __str__(self) -> str:
        return f"{self.name} runs through PyTorch" + (f" ({place_of(self.source)})" if self.source else "")
