"""`graphkiln.explain`."""

from graphkiln.diagnostics.report import Report


def explain(compiled: object) -> Report:
    """Tells what a `train_step`, or a result of `torch.compile(backend="graphkiln")`, has compiled so far."""
    from graphkiln.frontends.torch.reporting import report_on_callable
    from graphkiln.frontends.torch.training.step import TrainStep

    return compiled.report() if isinstance(compiled, TrainStep) else report_on_callable(compiled)
