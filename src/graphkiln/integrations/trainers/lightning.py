"""Runs the steps of Lightning's `Trainer`, through the three methods of its strategy that make up a step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from graphkiln.compat.training_frameworks import (
    STOCK_PRECISIONS,
    STOCK_STRATEGIES,
    lightning_progress,
    uses_communication_hook,
)
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.integrations.trainers.steps import NO_STEP, NO_UPDATE, Plan, TrainerSteps, base_named, overrides
from graphkiln.training.optimizers.closures import needs_closure
from graphkiln.training.steps.context import Settings

# These run between the forward pass and the update, and may read or change the gradients and the weights.
_HOOKS = "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
_UPDATE_METHODS = "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "clip_gradients"


class _NoLoss(Exception):
    """`training_step` has returned None, to skip its batch."""


def _weighted_loss(module: Any, args: Any, kwargs: Any, weight: torch.Tensor) -> tuple[torch.Tensor, Any]:
    output = module.training_step(*args, **kwargs)
    if output is None:
        raise _NoLoss
    return (output["loss"] if isinstance(output, Mapping) else output) * weight, output


class LightningSteps(TrainerSteps):
    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        self._is_prepared = self._has_run = False  # for this batch
        self._optimizer: Any = None  # Each `fit` makes its own.
        self._is_in_group = False  # of batches whose gradients accumulate
        vars(trainer.strategy).update(
            training_step=self._training_step, backward=self._backward, optimizer_step=self._optimizer_step
        )

    def _stock(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(strategy := self._trainer.strategy), name)(strategy, *args, **kwargs)

    def _prepare_batch(self) -> None:
        """The optimizer's step comes first, on a batch that has one: it calls the rest as its closure."""
        trainer, progress = self._trainer, lightning_progress(self._trainer)
        is_first = progress.batch % trainer.accumulate_grad_batches == 0
        plan = self._plan()
        if not self._is_prepared and (is_first or not self._is_in_group or plan.optimizer is not self._optimizer):
            self._optimizer = plan.optimizer
            self.prepare(_weighted_loss, plan, list(self._find_fallbacks()))
            if progress.skips_backward:  # Stochastic weight averaging ends with an epoch for batch norm's statistics.
                self.compiles_step = self.compiles_update = False
        self._is_in_group = progress.accumulates

    def _plan(self) -> Plan:
        trainer, limit = self._trainer, self._trainer.gradient_clip_val
        limit = limit if limit and limit > 0 else None
        limits = (None, limit) if trainer.gradient_clip_algorithm == "value" else (limit, None)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return Plan(
            trainer.lightning_module, trainer.optimizers[0], scaler, limits[0], limits[1], trainer.world_size > 1
        )

    def _find_fallbacks(self) -> Iterator[Fallback]:
        trainer, module = self._trainer, self._trainer.lightning_module
        if not module.automatic_optimization:
            yield Fallback(NO_STEP, "the module uses manual optimization, for which there is graphkiln.train_step")
            return
        for part, known in ((trainer.strategy, STOCK_STRATEGIES), (trainer.precision_plugin, STOCK_PRECISIONS)):
            if type(part).__name__ not in known or "lightning" not in type(part).__module__:
                yield Fallback(NO_STEP, f"the trainer uses {type(part).__name__}")
        if uses_communication_hook(trainer.strategy):
            yield Fallback(NO_STEP, "the strategy has a communication hook")
        if not trainer.optimizers[0].param_groups:
            yield Fallback(NO_STEP, "the module has no optimizer")
        elif needs_closure(trainer.optimizers[0]):
            yield Fallback(NO_UPDATE, f"the optimizer {type(trainer.optimizers[0]).__name__} needs a closure")
        stock = base_named(module, "LightningModule")
        yield from overrides(NO_STEP, module, stock, ["backward"])
        yield from overrides(NO_UPDATE, module, stock, _HOOKS + _UPDATE_METHODS)
        for callback in trainer.callbacks:
            yield from overrides(NO_UPDATE, callback, base_named(callback, "Callback"), _HOOKS)

    def _optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        self._prepare_batch()
        self._is_prepared = True
        try:
            if not self.compiles_update:
                return self._stock("optimizer_step", optimizer, closure, *args, **kwargs)
            loss = closure()
            if self._has_run:
                return loss
            self.step.leave_in_grad()  # The last batch of the group was skipped, but the others count.
            return self._stock("optimizer_step", optimizer, lambda: loss, *args, **kwargs)
        finally:
            self._is_prepared = False

    def _training_step(self, *args: Any, **kwargs: Any) -> Any:
        trainer, self._has_run = self._trainer, False
        self._prepare_batch()
        if not self.compiles_step:
            return self._stock("training_step", *args, **kwargs)
        weight = torch.tensor(1 / trainer.accumulate_grad_batches, dtype=torch.float64, device="cpu")
        try:
            with trainer.precision_plugin.train_step_context():
                _, output = self.run(not self._is_in_group, trainer.lightning_module, args, kwargs, weight)
        except _NoLoss:
            return None
        self._has_run = True
        return output

    def _backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._has_run:
            return self._stock("backward", loss, *args, **kwargs)
        if not self.compiles_update:
            precision, module = self._trainer.precision_plugin, self._trainer.lightning_module
            loss = precision.pre_backward(loss, module)
            self.step.leave_in_grad()
            loss = precision.post_backward(loss, module)
        return loss
