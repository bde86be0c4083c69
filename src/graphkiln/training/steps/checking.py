"""A training step's side of `graphkiln.check`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphkiln.diagnostics.checking.trials import TorchTrial, module_tensors, named_tensors, refuse_eager_argument
from graphkiln.diagnostics.checking.verdict import Verdict, verdict_on
from graphkiln.training.optimizers.closures import copied
from graphkiln.training.optimizers.tracing.python_state import PythonState
from graphkiln.training.steps.context import StepContext


def check_step(
    context: StepContext, call: Callable[[bool], Any], arguments: Any, eager: object, on_restore: Callable[[], None]
) -> Verdict:
    """Compares the result, the weights, the buffers and the optimizer's state after a compiled and an eager call."""
    refuse_eager_argument(eager)
    optimizers, waiting, scaler = context.optimizers, context.accumulation, context.settings.grad_scaler

    def outcome(eagerly: bool) -> dict[str, torch.Tensor]:
        result, tensors = call(eagerly), module_tensors(context.loss_fn, *arguments)
        names = {id(tensor): name for name, tensor in tensors.items()}
        for number, parameter in enumerate(optimizers.parameters()):
            tensors.setdefault(name := names.get(id(parameter), f"parameter {number}"), parameter)
            sums = {"sum": waiting.sums[parameter]} if parameter in waiting.pending else {}
            state = optimizers.state_of(parameter) | sums
            tensors |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return named_tensors("result", result) | tensors

    @contextmanager
    def state_kept() -> Iterator[None]:
        """Afterwards the same tensors hold the state again. The trial restores their values."""
        gradients = {parameter: (parameter.data, parameter.grad) for parameter in optimizers.parameters()}
        states = [PythonState(optimizer) for optimizer in optimizers]
        scale, latest = scaler and scaler.state_dict(), (copied(context.outcome.norm), context.outcome.was_skipped)
        waiting.notice_rollback()
        before = waiting.calls, dict(waiting.sums), dict(waiting.pending), waiting.batches
        try:
            yield
        finally:
            for state in states:
                state.restore()
            if scaler and scale:
                scaler.load_state_dict(scale)
            context.outcome.norm, context.outcome.was_skipped = latest
            for parameter, (data, gradient) in gradients.items():
                parameter.data, parameter.grad = data, gradient
            waiting.calls, waiting.sums, waiting.pending, waiting.batches = before
            waiting.follow(optimizers)
            on_restore()

    return verdict_on(TorchTrial(lambda: outcome(False), lambda: outcome(True), state_kept))
