"""The error that makes a graph fall back to eager PyTorch, and the record of a single op that does."""

from graphkiln.compat.pickling import PublicError


class Unsupported(PublicError, RuntimeError):
    """A function cannot be imported, or cannot run on these inputs. Nothing has changed, so eager can run it."""


class SecondDerivative(RuntimeError):
    """A backward pass with `create_graph=True` has reached a graph that `torch.compile` compiled."""


def as_unsupported(error: Exception) -> Unsupported:
    """Any error of tracing ends in eager, which raises it again if the fault is the program's."""
    summary = str(error).strip().partition("\n")[0]
    return Unsupported(error if isinstance(error, Unsupported) else f"tracing raised {type(error).__name__}: {summary}")
