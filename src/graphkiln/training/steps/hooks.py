"""Detects hooks and custom optimizers, whose code a compiled step would not run."""

from typing import Any

import torch
from torch.optim import lr_scheduler

from graphkiln.compat.autograd import saved_tensors_hooks
from graphkiln.compat.training import GLOBAL_STEP_HOOKS, global_module_hooks, step_hooks_of
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.rules import RULES


def refuse_foreign_code(optimizer: torch.optim.Optimizer) -> None:
    """Raises if eager would run code that neither a program nor Dynamo's guards know of."""
    if any(global_module_hooks()):
        raise Obstacle("a hook is registered for all modules", needs_eager=True)
    if saved_tensors_hooks(True):
        raise Obstacle("hooks on saved tensors are active", needs_eager=True)
    if torch.is_anomaly_enabled():
        raise Obstacle("autograd's anomaly detection is on", needs_eager=True)
    if type(optimizer) not in RULES:
        known = ", ".join(kind.__name__ for kind in RULES)
        raise Obstacle(f"the optimizer {type(optimizer).__name__} is not exactly one of {known}")
    if any(step_hooks_of(optimizer)) or any(GLOBAL_STEP_HOOKS):
        raise Obstacle("the optimizer has a step hook")
    if "step" in optimizer.__dict__ and not _is_schedulers_wrapper(optimizer.step, type(optimizer).step):
        raise Obstacle("the optimizer's step method has been replaced")


def _is_schedulers_wrapper(step: Any, original: Any) -> bool:
    """A stock scheduler wraps `step` only to note that it was called."""
    wraps_original = getattr(step, "__wrapped__", None) is original
    return wraps_original and getattr(step, "__globals__", None) is lr_scheduler.__dict__
