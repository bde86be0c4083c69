"""`graphkiln.compile_trainer`. It knows a trainer by the name of its class, and so imports no framework."""

import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from graphkiln.compat.pickling import public
from graphkiln.compat.training_frameworks import LIGHTNING, is_instance
from graphkiln.diagnostics.explain import ATTACHED
from graphkiln.integrations.trainers.lightning import LightningSteps
from graphkiln.integrations.trainers.steps import base_named
from graphkiln.integrations.trainers.transformers import TransformersSteps
from graphkiln.training.api import checked_settings

Trainer = TypeVar("Trainer")
_OLDEST = {"transformers": (4, 57), "lightning": (2, 4), "pytorch_lightning": (2, 4)}


@public
def compile_trainer(
    trainer: Trainer,
    *,
    dynamic: bool | None = None,
    memory_budget: int | None = None,
    strict: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Trainer:
    """Makes each step of a trainer one program: forward, backward, clipping and the update. Gives the same trainer.

    Logs, callbacks, schedulers, accumulation, mixed precision, evaluation and checkpoints stay the trainer's own.
    What a program cannot honour runs the trainer's way, with one warning. `graphkiln.explain(trainer)` has the report.

    Args:
        trainer: A `Trainer` of transformers or of Lightning, or a subclass, before `train()` or `fit()`.
        dynamic: As for `torch.compile`. With True, sizes are symbolic from the first step.
        memory_budget: The most bytes for intermediate values. More is recomputed until the step fits.
        strict: Raises `graphkiln.Unsupported` instead of warning and leaving a part of a step to PyTorch.
        options: As for `torch.compile`, such as `{"target": "triton"}`.
    """
    is_lightning = is_instance(trainer, "Trainer", *LIGHTNING)
    if not is_lightning and not is_instance(trainer, "Trainer", "transformers"):
        raise TypeError(
            f"compile_trainer takes a Trainer of transformers or of Lightning, not this {type(trainer).__name__}. "
            "For a training loop of your own, use graphkiln.train_step."
        )
    package = base_named(trainer, "Trainer").__module__.partition(".")[0]
    version, oldest = sys.modules[package].__version__, _OLDEST[package]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise RuntimeError(f"compile_trainer needs {package} {oldest[0]}.{oldest[1]} or newer, not {version}.")
    settings = checked_settings(dynamic, memory_budget, strict, options)
    if steps := vars(trainer).get(ATTACHED):
        steps.settings = settings
    else:
        vars(trainer)[ATTACHED] = (LightningSteps if is_lightning else TransformersSteps)(trainer, settings)
    return trainer
