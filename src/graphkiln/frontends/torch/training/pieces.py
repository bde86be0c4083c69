"""Runs a step as an eager loop would, with as much of the loss function compiled as Dynamo can capture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import config, exc

from graphkiln.frontends.torch.backend import compile_graph
from graphkiln.frontends.torch.training.accumulation import Accumulation
from graphkiln.frontends.torch.training.buffers import buffers_restored_on_failure, reachable_modules
from graphkiln.frontends.torch.training.capture import fresh_copy, guarded_settings
from graphkiln.frontends.torch.training.interrupts import interrupts_deferred
from graphkiln.frontends.torch.training.results import loss_of


def _call(loss_fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return loss_fn(*args, **kwargs)


class PiecewiseStep:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        accumulation: Accumulation,
        limit: float | None,
        target: str | None,
    ) -> None:
        self._loss_fn, self._optimizer, self._accumulation, self._limit = loss_fn, optimizer, accumulation, limit
        self.compiled = torch.compile(
            fresh_copy(_call), backend=compile_graph, options={"target": target} if target else None
        )
        self._dynamo_fails = False

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], eagerly: bool) -> Any:
        if eagerly or self._dynamo_fails:
            return self._step(_call, args, kwargs)
        try:
            return self._step(self._call_compiled, args, kwargs)
        except exc.TorchDynamoException:
            pass  # Dynamo wraps a mistake in the user's code, which eager raises as it is.
        result = self._step(_call, args, kwargs)
        self._dynamo_fails = True
        return result

    def _call_compiled(self, *arguments: Any) -> Any:
        with config.patch(guarded_settings()):
            return self.compiled(*arguments)

    def _step(self, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        accumulation = self._accumulation
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        try:
            with buffers_restored_on_failure(reachable_modules(self._loss_fn, args, kwargs)):
                for each in parameters:
                    # A copy, since a backward pass may fail halfway.
                    each.grad = accumulation.sums[each].clone() if each in accumulation.pending else None
                result = call(self._loss_fn, args, kwargs)
                loss = loss_of(result)
                (loss / accumulation.period if accumulation.period > 1 else loss).backward()
                self._after_backward(parameters)
            with interrupts_deferred():
                self._use_gradients([each for each in parameters if each.grad is not None])
        finally:
            for each in parameters:
                each.grad = None
        return result

    def _after_backward(self, parameters: list[Any]) -> None:
        """The last chance to fail with nothing changed."""

    def _clip(self, trained: list[Any], limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(trained, limit)

    def _update(self, trained: list[Any]) -> None:
        self._optimizer.step()

    def _use_gradients(self, trained: list[Any]) -> None:
        if self._accumulation.is_due:
            if self._limit is not None:
                self._clip(trained, self._limit)
            self._update(trained)
        else:
            self._accumulation.sums.update({each: each.grad for each in trained})
        self._accumulation.advance(trained)

    def raise_users_error(self, args: Sequence[Any], kwargs: dict[str, Any], otherwise: Exception) -> None:
        """Runs the loss function only to see what it raises."""
        with buffers_restored_on_failure(reachable_modules(self._loss_fn, args, kwargs)):
            loss_of(self._loss_fn(*args, **kwargs))
            raise otherwise
