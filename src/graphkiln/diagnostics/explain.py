"""`graphkiln.explain`."""

import sys

from graphkiln.diagnostics.report import Report
from graphkiln.serving.session import Session


def explain(compiled: object) -> Report:
    """Tells what a session, a `train_step` or a result of `torch.compile(backend="graphkiln")` has compiled so far."""
    if isinstance(compiled, Session):
        return compiled.report()
    if not sys.modules.get("torch"):
        raise TypeError(f"explain takes a session or what PyTorch has compiled, not this {type(compiled).__name__}")
    from graphkiln.diagnostics.torch_reports import report_on_callable
    from graphkiln.training.step import TrainStep

    return compiled.report() if isinstance(compiled, TrainStep) else report_on_callable(compiled)
