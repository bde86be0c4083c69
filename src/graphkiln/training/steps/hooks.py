"""Detects hooks whose code a compiled step would not run."""

import torch

from graphkiln.compat.autograd import saved_tensors_hooks
from graphkiln.compat.training import global_module_hooks
from graphkiln.training.loss.obstacles import Obstacle


def refuse_foreign_code() -> None:
    """Raises if eager would run code that neither a program nor Dynamo's guards know of."""
    if any(global_module_hooks()):
        raise Obstacle("a hook is registered for all modules", needs_eager=True)
    if saved_tensors_hooks(True):
        raise Obstacle("hooks on saved tensors are active", needs_eager=True)
    if torch.is_anomaly_enabled():
        raise Obstacle("autograd's anomaly detection is on", needs_eager=True)
