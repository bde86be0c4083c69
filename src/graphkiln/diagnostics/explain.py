"""`graphkiln.explain`: gives the report on a session, a training step, a trainer or a compiled callable."""

import sys

from graphkiln.compat.training_frameworks import LIGHTNING, is_instance
from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report

ATTACHED = "_graphkiln_steps"  # the attribute in which `compile_trainer` keeps what runs a trainer's steps


def explain(compiled: object) -> Report:
    """Tells what a session, a `train_step`, a compiled trainer or a result of `torch.compile` has compiled so far."""
    compiled = getattr(compiled, "__dict__", {}).get(ATTACHED, compiled)
    if isinstance(compiled, Inspectable):
        return compiled.report()
    if is_instance(compiled, "Trainer", "transformers", *LIGHTNING):
        raise TypeError("explain takes a trainer only after graphkiln.compile_trainer(trainer)")
    if not sys.modules.get("torch"):
        raise TypeError(f"explain takes a session or what PyTorch has compiled, not this {type(compiled).__name__}")
    from graphkiln.diagnostics.torch_reports import report_on_callable

    return report_on_callable(compiled)
