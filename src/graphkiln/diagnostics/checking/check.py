"""`graphkiln.check`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from graphkiln.diagnostics.checking.comparison import Coarsening, Results, precision_errors
from graphkiln.diagnostics.checking.verdict import Verdict, verdict_on
from graphkiln.diagnostics.explain import explain
from graphkiln.serving.session import Session


class _WithoutEager(NamedTuple):
    call: Callable[[], object]

    def compiled(self) -> Results:
        self.call()
        return {}

    def eager(self, way: Coarsening | None) -> None:
        return None


def check(compiled: Any, /, *args: Any, eager: Callable[..., Any] | None = None, **kwargs: Any) -> Verdict:
    """Makes one call compiled, eagerly and in float64, and tells whether the differences are rounding or a fault.

    For a fault it finds the pass or kernel. Weights, buffers, optimizer state and generators are left as they were.
    For a session with a `precision`, it also measures the error against the original model.

    Args:
        compiled: A `train_step`, a result of `torch.compile(backend="graphkiln")` or a session.
        args, kwargs: The call's arguments.
        eager: For a session, the module that it was exported from. Without it, the interpreter stands for eager.
    """
    if isinstance(compiled, Session) and eager is None:
        verdict = verdict_on(_WithoutEager(lambda: compiled(*args, **kwargs)))
        return replace(verdict, precision_errors=compiled.errors_against_original(args, kwargs))
    explain(compiled)  # It refuses what is not compiled.
    from graphkiln.diagnostics.checking import trials
    from graphkiln.training.step import TrainStep

    if eager is not None:
        if not isinstance(compiled, Session):
            raise TypeError("`eager` is for sessions. Compiled PyTorch code is its own eager form.")
        trial = trials.session_trial(compiled, eager, args, kwargs)
        if not compiled.precision or not (original := trial.eager(None)):
            return verdict_on(trial)
        verdict = verdict_on(_WithoutEager(trial.compiled))
        return replace(verdict, precision_errors=precision_errors(trial.compiled(), original[0]))
    make = trials.step_trial if isinstance(compiled, TrainStep) else trials.callable_trial
    return verdict_on(make(compiled, args, kwargs))
