"""Reasons why a step cannot be one program."""

from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules import module as all_modules
from torch.optim import lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from graphkiln.compat.hook_guards import GLOBAL_HOOKS
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.training.optimizers.rules import RULES

_global_module_hooks = attrgetter(*GLOBAL_HOOKS)
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Obstacle(Unsupported):
    """With `needs_eager`, not even pieces of the step can be compiled."""

    def __init__(self, why: str, source: str | None = None, needs_eager: bool = False) -> None:
        super().__init__(why)
        self.source, self.needs_eager = source, needs_eager


class SuspectedMistake(Obstacle):
    """The loss function seems to raise. Only running it eagerly gives the user's own exception."""

    def __init__(self, why: str, source: str | None) -> None:
        super().__init__(why, source, needs_eager=True)


def refuse_foreign_code(optimizer: torch.optim.Optimizer) -> None:
    """Raises if eager would run code that neither a program nor Dynamo's guards know of."""
    if any(_global_module_hooks(all_modules)):
        raise Obstacle("a hook is registered for all modules", needs_eager=True)
    if _saved_tensor_hooks(True):
        raise Obstacle("hooks on saved tensors are active", needs_eager=True)
    if torch.is_anomaly_enabled():
        raise Obstacle("autograd's anomaly detection is on", needs_eager=True)
    if type(optimizer) not in RULES:
        known = ", ".join(each.__name__ for each in RULES)
        raise Obstacle(f"the optimizer {type(optimizer).__name__} is not exactly one of {known}")
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    ):
        raise Obstacle("the optimizer has a step hook")
    if "step" in optimizer.__dict__ and not _is_schedulers_wrapper(optimizer.step, type(optimizer).step):
        raise Obstacle("the optimizer's step method has been replaced")


def _is_schedulers_wrapper(step: Any, original: Any) -> bool:
    """A stock scheduler wraps `step` only to note that it was called."""
    wraps_original = getattr(step, "__wrapped__", None) is original
    return wraps_original and getattr(step, "__globals__", None) is lr_scheduler.__dict__
