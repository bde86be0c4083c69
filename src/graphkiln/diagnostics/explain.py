"""`graphkiln.explain`: gives the report on a session, a training step or a compiled callable."""

import sys

from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report


def explain(compiled: object) -> Report:
    """Tells what a session, a `train_step` or a result of `torch.compile(backend="graphkiln")` has compiled so far."""
    if isinstance(compiled, Inspectable):
        return compiled.report()
    if not sys.modules.get("torch"):
        raise TypeError(f"explain takes a session or what PyTorch has compiled, not this {type(compiled).__name__}")
    from graphkiln.diagnostics.torch_reports import report_on_callable

    return report_on_callable(compiled)
