"""`graphkiln.check`: differential testing of one compiled call against eager PyTorch and float64."""

from collections.abc import Callable
from typing import Any

from graphkiln.diagnostics.checking.verdict import Verdict
from graphkiln.diagnostics.explain import explain
from graphkiln.diagnostics.inspectable import Inspectable


def check(compiled: Any, /, *args: Any, eager: Callable[..., Any] | None = None, **kwargs: Any) -> Verdict:
    """Makes one call compiled, eagerly and in float64, and tells whether the differences are rounding or a fault.

    For a fault it finds the pass or kernel. Weights, buffers, optimizer state and generators are left as they were.
    For a session with a `precision`, it also measures the error against the original model.

    Args:
        compiled: A `train_step`, a result of `torch.compile(backend="graphkiln")` or a session.
        args, kwargs: The call's arguments.
        eager: For a session, the module that it was exported from. Without it, the interpreter stands for eager.
    """
    if isinstance(compiled, Inspectable):
        return compiled.verdict(args, kwargs, eager)
    explain(compiled)  # It refuses what is not compiled.
    from graphkiln.diagnostics.checking.trials import check_callable, refuse_eager_argument

    refuse_eager_argument(eager)
    return check_callable(compiled, args, kwargs)
