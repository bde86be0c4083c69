"""The fallback: an eager training loop, with the loss function compiled in pieces between its graph breaks."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from graphkiln.compat.dispatch import autocast_disabled
from graphkiln.compat.dynamo import TorchDynamoException
from graphkiln.frontends.torch.reachability import reachable_modules
from graphkiln.training.loss.backward_calls import LossWatch, NeedsEager, mentions_backward
from graphkiln.training.loss.piecewise import CompiledLoss
from graphkiln.training.loss.results import loss_of
from graphkiln.training.optimizers.closures import StartingPoint, copied, may_ask_for_closure, needs_closure
from graphkiln.training.steps.accumulation import Batch
from graphkiln.training.steps.buffers import buffers_restored_on_failure
from graphkiln.training.steps.context import StepContext


class PiecewiseStep:
    """Uses PyTorch's autograd, clipping and `optimizer.step`. A call that fails still changes nothing."""

    def __init__(self, context: StepContext) -> None:
        self._loss_fn, self._optimizers, self._accumulation = context.loss_fn, context.optimizers, context.accumulation
        self._deferral, self._reach, self._context = context.deferral, context.reach, context
        self.compiled_loss = CompiledLoss(context.loss_fn, context.settings.options.target, context.settings.dynamic)
        self.watch = LossWatch()
        self._optimizer, *others = context.optimizers  # Only a step's sole optimizer gets a closure.
        self.needs_closure = False if others else needs_closure(self._optimizer)
        self._may_call_backward = mentions_backward(context.loss_fn)
        self._dynamo_fails = False

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], eagerly: bool, before_commit: Callable[[], None]
    ) -> Any:
        step = functools.partial(self._step, args, kwargs, before_commit)
        if eagerly or self._dynamo_fails or self._may_call_backward or self.watch.backward_line:
            result = step(is_compiled=False)
            self._may_call_backward = False
            return result
        restore_generators, dynamo_fails = _generators_now(), False
        try:
            return step(is_compiled=True)
        except NeedsEager:
            pass
        except TorchDynamoException:
            dynamo_fails = True  # Or it wraps a mistake in the user's code, which eager raises as it is.
        restore_generators()
        result = step(is_compiled=False)
        self._dynamo_fails = dynamo_fails
        return result

    def flush(self) -> None:
        batches = self._accumulation.batches
        with self._sums_in_grad() as parameters, buffers_restored_on_failure(reachable_modules(self._loss_fn, batches)):
            self._update(parameters, self._accumulation.calls, batches, is_compiled=False)

    @contextmanager
    def _sums_in_grad(self) -> Iterator[list[torch.Tensor]]:
        """They are copies, since a backward pass or an update may fail halfway."""
        accumulation, parameters = self._accumulation, self._optimizers.parameters()
        try:
            for parameter in parameters:
                parameter.grad = accumulation.sums[parameter].clone() if parameter in accumulation.pending else None
            yield parameters
        finally:
            for parameter in parameters:
                parameter.grad = None

    def _step(
        self, args: Sequence[Any], kwargs: dict[str, Any], before_commit: Callable[[], None], is_compiled: bool
    ) -> Any:
        accumulation, modules = self._accumulation, reachable_modules(self._loss_fn, args, kwargs)
        with self._sums_in_grad() as parameters, buffers_restored_on_failure(modules):
            try:
                result = self._differentiate(args, kwargs, is_compiled)
            except RuntimeError:
                accumulation.require_unchanged()  # Autograd fails if a signal handler has updated the weights.
                raise
            accumulation.require_unchanged()
            trained = _with_gradients(parameters)
            self._reach.check(trained)
            before_commit()
            batches = () if self.needs_closure is False else (Batch(args, kwargs, loss_of(result).detach()),)
            if accumulation.is_due:
                self._update(parameters, accumulation.period, accumulation.batches + batches, is_compiled)
            else:
                self._commit()
                accumulation.batches += copied(batches) if batches else ()
                accumulation.sums.update({parameter: parameter.grad for parameter in trained})
                accumulation.advance(trained)
        return result

    def _differentiate(self, args: Sequence[Any], kwargs: dict[str, Any], is_compiled: bool) -> Any:
        scale = self._context.scaling.scale() if self._context.scaling else None

        def differentiate() -> Any:
            result = self.compiled_loss(args, kwargs) if is_compiled else self._loss_fn(*args, **kwargs)
            loss, divisor = loss_of(result) if scale is None else loss_of(result) * scale, self._accumulation.divisor
            with autocast_disabled():  # The caller's covers the forward pass alone.
                (loss / divisor if divisor > 1 else loss).backward()
            return result

        return self.watch.run(differentiate, is_compiled)

    def _update(self, parameters: list[torch.Tensor], calls: int, batches: Sequence[Batch], is_compiled: bool) -> None:
        norm, overflowed = self._finish_gradients(parameters)
        if overflowed:
            self._commit()
        elif self.needs_closure is False:
            self._commit()
            self._step_optimizer()
        else:
            self._deferral.begin()
            start = StartingPoint(self._optimizer)
            try:
                if self.needs_closure or not self._steps_without_closure(start):
                    self._step_with_closure(start, calls, batches, is_compiled)
                self._commit()
            except BaseException:
                start.restore()
                raise
        self._accumulation.discard()
        self._context.outcome.norm = norm
        self._context.note_overflow(overflowed)
        self._optimizers.note_update(overflowed)

    def _steps_without_closure(self, start: StartingPoint) -> bool:
        try:
            self._step_optimizer()
        except Exception as error:
            if not may_ask_for_closure(error):
                raise
            start.restore()
            return False
        self.needs_closure = False
        return True

    def _step_with_closure(self, start: StartingPoint, calls: int, batches: Sequence[Batch], is_compiled: bool) -> None:
        if len(batches) != calls:
            raise RuntimeError(
                f"{type(self._optimizer).__name__} evaluates the loss again, but the restored state has no batches "
                "for the accumulated gradients. Drop them with step.zero_grad()."
            )

        def evaluate() -> torch.Tensor:
            parameters = self._optimizers.parameters()
            for parameter in parameters:
                parameter.grad = None
            losses = [loss_of(self._differentiate(args, kwargs, is_compiled)).detach() for args, kwargs, _ in batches]
            self._finish_gradients(parameters)
            return self._joint_loss(losses)

        self._step_optimizer(closure=start.closure(self._joint_loss([batch.loss for batch in batches]), evaluate))
        self.needs_closure = True

    def _finish_gradients(self, parameters: list[torch.Tensor]) -> tuple[torch.Tensor | None, bool]:
        """Gives their norm before clipping, and whether the update is to be skipped."""
        self._exchange(parameters)
        trained, context, norm = _with_gradients(parameters), self._context, None
        if context.scaling:
            inverse = context.scaling.inverse_scale()
            for parameter in trained:
                parameter.grad.mul_(inverse)
        overflowed = context.skips and not self._are_finite(trained)
        if (limit := context.settings.clip_grad_norm) is not None:
            norm = self._norm(trained)
            if limit < math.inf:
                torch.nn.utils.clip_grads_with_norm_(trained, limit, norm)
        if context.settings.clip_grad_value is not None and trained:
            torch.nn.utils.clip_grad_value_(trained, context.settings.clip_grad_value)
        return norm, overflowed

    def _exchange(self, parameters: list[Any]) -> None:
        """For other ranks, if there are any."""

    def _are_finite(self, trained: list[Any]) -> bool:
        gradients = (parameter.grad for parameter in trained)
        return all((grad.coalesce().values() if grad.is_sparse else grad).isfinite().all() for grad in gradients)

    def _norm(self, trained: list[Any]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])

    def _joint_loss(self, losses: list[torch.Tensor]) -> torch.Tensor:
        first, *others = (loss / self._accumulation.divisor for loss in losses)
        return sum(others, first)

    def _commit(self) -> None:
        """The last chance to fail with nothing changed."""
        self._deferral.begin()

    def _step_optimizer(self, **closure: Any) -> None:
        with nullcontext() if closure else autocast_disabled():
            for optimizer in self._optimizers:
                optimizer.step(**closure)

    def raise_users_error(self, args: Sequence[Any], kwargs: dict[str, Any], otherwise: Exception) -> None:
        """Runs the loss function only to see what it raises."""
        with buffers_restored_on_failure(reachable_modules(self._loss_fn, args, kwargs)):
            loss_of(self._loss_fn(*args, **kwargs))
            raise otherwise


def _with_gradients(parameters: list[torch.Tensor]) -> list[Any]:
    return [parameter for parameter in dict.fromkeys(parameters) if parameter.grad is not None]


def _generators_now() -> Callable[[], None]:
    """Gives a function that puts PyTorch's default generators back."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore
