"""`graphkiln.watch` and `graphkiln.dump`: watchpoints on intermediate tensors, and dumps of them."""

import numbers
import os
import sys
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from graphkiln.diagnostics.monitors import monitoring
from graphkiln.diagnostics.tensor_dumps import TensorDump
from graphkiln.diagnostics.watchpoints import Watchpoint


def watch(
    names: str | Iterable[str] = "*",
    *,
    steps: Container[int] | None = None,
    nan: bool = True,
    overflow: bool = True,
    infinity: bool = False,
    above: float | None = None,
) -> AbstractContextManager[None]:
    """Makes the compiled calls inside raise `WatchError` at the first op whose result is suspect.

    Args:
        names: Shell patterns for the ops to watch, such as "encoder.*" or "*.backward".
        steps: The calls to watch, counted from zero. The others run at full speed.
        nan: Stops at a NaN.
        overflow: Stops at an infinity that an op makes from finite values.
        infinity: Stops at any infinity, even one that a mask holds on purpose.
        above: Stops at a magnitude above this.
    """
    if above is not None and not (isinstance(above, numbers.Real) and above >= 0):
        raise ValueError(f"above must be None or a number that is not negative, not {above!r}")
    return monitoring(Watchpoint(nan, overflow, infinity, above, names, steps, _call_of_run))


def dump(
    folder: str | os.PathLike[str], names: str | Iterable[str] = "*", *, steps: Container[int] | None = None
) -> AbstractContextManager[None]:
    """Saves what the ops of the compiled calls inside compute, as `step_0.npz`, `step_1.npz` and so on.

    Args:
        folder: It is made if it does not exist. Under `torch.distributed`, each rank has files of its own in it.
        names: Shell patterns for the tensors to save, such as "encoder.*/gelu" or "*/grad".
        steps: The calls to save, counted from zero. The others run at full speed.
    """
    ranks = sys.modules.get("torch.distributed")
    suffix = f"_rank{ranks.get_rank()}" if ranks and ranks.is_available() and ranks.is_initialized() else ""
    return monitoring(TensorDump(Path(folder), suffix, names, steps, _call_of_run))


def _call_of_run() -> object:
    """Only `torch.compile` runs several programs for one call."""
    usage = sys.modules.get("graphkiln.frontends.torch.capture.usage")
    return usage.running_call() if usage else object()
