"""Runs the steps of transformers' `Trainer`, and of subclasses such as TRL's and sentence-transformers'.

The trainer's own `training_step` still prepares each batch. Its `compute_loss` is put off until `backward`, when the
weight of this batch's loss is known. After a compiled update, its clipping and its `optimizer.step` have nothing to do.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from graphkiln.compat.training_frameworks import TRAINER_LOOP_METHODS
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.integrations.trainers.steps import (
    NO_STEP,
    NO_UPDATE,
    Plan,
    TrainerSteps,
    base_named,
    overrides,
    replaced,
)
from graphkiln.integrations.trainers.trl import trl_made_traceable
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.steps.context import Settings

_PLAIN_PARALLELISM = "NO", "MULTI_CPU", "MULTI_GPU"
_EVENTS_WITH_GRADIENTS = "on_pre_optimizer_step", "on_optimizer_step"


def _weighted_loss(trainer: Any, model: Any, inputs: Any, options: dict[str, Any], weight: torch.Tensor) -> Any:
    return trainer.compute_loss(model, inputs, **options) * weight


def _only_wraps(training_step: Any) -> bool:
    """TRL's trainers time and count their steps around the stock method."""
    function = inspect.unwrap(training_step)
    is_trls = str(function.__module__).startswith("trl.")
    return is_trls and {"backward", "compute_loss", "grad"}.isdisjoint(function.__code__.co_names)


class TransformersSteps(TrainerSteps):
    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        self._own_step, self._is_replaced = trainer.training_step, "training_step" in vars(trainer)
        self._state: Any = None  # The trainer makes a new one for each run.
        self._starts_group = True
        self._until_updated = ExitStack()
        trainer.training_step = self._training_step

    def _training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._until_updated.close()
        if not trainer.is_in_train:
            return self._own_step(model, *args, **kwargs)
        if self._state is not trainer.state:
            self._start_run(model)
        if self._starts_group:
            self.prepare(_weighted_loss, self._plan(), list(self._find_fallbacks()))
        self._starts_group = trainer.accelerator.sync_gradients
        if not self.compiles_step:
            return self._own_step(model, *args, **kwargs)
        with ExitStack() as self._until_backward:
            self._until_backward.enter_context(replaced(trainer, "compute_loss", self._put_off_loss))
            self._until_backward.enter_context(replaced(trainer.accelerator, "backward", self._backward))
            return self._own_step(model, *args, **kwargs)

    def _start_run(self, model: Any) -> None:
        trainer = self._trainer
        self._state, self._starts_group = trainer.state, True
        self._model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        self._parameters = list(self._model.parameters())
        self._optimizers = OptimizerList(trainer.optimizer)

    def _plan(self) -> Plan:
        trainer, limit = self._trainer, self._trainer.args.max_grad_norm
        has_ranks = trainer.accelerator.num_processes > 1
        limit = limit if limit and limit > 0 else math.inf
        return Plan(self._model, self._optimizers.members[0], trainer.accelerator.scaler, limit, None, has_ranks)

    def _find_fallbacks(self) -> Iterator[Fallback]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        stock = base_named(trainer, "Trainer")
        methods = [
            vars(kind).get("training_step") for kind in type(trainer).__mro__[: type(trainer).__mro__.index(stock)]
        ]
        if self._is_replaced or not all(map(_only_wraps, filter(None, methods))):
            with replaced(trainer, "training_step", self._own_step):
                fallbacks = list(overrides(NO_STEP, trainer, stock, ["training_step"]))
            yield from fallbacks
        if (parallelism := accelerator.distributed_type.name) not in _PLAIN_PARALLELISM:
            yield Fallback(NO_STEP, f"the trainer uses {parallelism}")
        if trainer.args.n_gpu > 1 or trainer.is_model_parallel or getattr(accelerator, "parallelism_config", None):
            yield Fallback(NO_STEP, "the model is spread over several devices")
        if "lomo" in str(trainer.args.optim).lower():
            yield Fallback(NO_STEP, "the optimizer runs the backward pass itself")
        yield from overrides(NO_UPDATE, trainer, stock, TRAINER_LOOP_METHODS)
        for callback in trainer.callback_handler.callbacks:
            yield from overrides(NO_UPDATE, callback, base_named(callback, "TrainerCallback"), _EVENTS_WITH_GRADIENTS)
        clipped, updated = (
            {id(x) for x in xs if x.requires_grad} for xs in (self._parameters, self._optimizers.parameters())
        )
        if clipped != updated:
            yield Fallback(
                NO_UPDATE, "the optimizer trains other parameters than those of the model, which are clipped"
            )

    def _put_off_loss(self, model: Any, inputs: Any, **options: Any) -> torch.Tensor:
        """What the trainer makes of this one is the loss's weight."""
        self._batch = inputs, options
        return torch.ones((), dtype=torch.float32, device="cpu")

    def _backward(self, weight: torch.Tensor, **_: Any) -> None:
        trainer, accelerator, batch = self._trainer, self._trainer.accelerator, vars(self).pop("_batch")
        self._until_backward.close()
        steps, is_due = accelerator.gradient_accumulation_steps, accelerator.sync_gradients
        with trainer.compute_loss_context_manager(), trl_made_traceable(trainer):
            loss = self.run(is_due, trainer, self._model, *batch, weight / steps)
        weight.data = loss * steps  # The trainer logs this tensor.
        if not self.compiles_update:
            self.step.leave_in_grad()
        elif is_due:
            self._until_updated.enter_context(replaced(accelerator, "clip_grad_norm_", self._clip))
            self._until_updated.enter_context(replaced(trainer.optimizer, "step", self._end_update))

    def _clip(self, *_: Any, **__: Any) -> torch.Tensor | None:
        return self.step.grad_norm

    def _end_update(self) -> None:
        self._until_updated.close()
        self._optimizers.note_update(self.step.was_skipped)
