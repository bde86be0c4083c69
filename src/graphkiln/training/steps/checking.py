"""A training step's side of `graphkiln.check`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphkiln.diagnostics.checking.trials import TorchTrial, module_tensors, named_tensors, refuse_eager_argument
from graphkiln.diagnostics.checking.verdict import Verdict, verdict_on
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.steps.context import StepContext


def check_step(
    context: StepContext, call: Callable[[bool], Any], arguments: Any, eager: object, on_restore: Callable[[], None]
) -> Verdict:
    """Compares the result, the weights, the buffers and the optimizer's state after a compiled and an eager call."""
    refuse_eager_argument(eager)
    optimizer, waiting = context.optimizer, context.accumulation

    def outcome(eagerly: bool) -> dict[str, torch.Tensor]:
        result, tensors = call(eagerly), module_tensors(context.loss_fn, *arguments)
        names = {id(tensor): name for name, tensor in tensors.items()}
        for number, parameter in enumerate(parameters_of(optimizer)):
            tensors.setdefault(name := names.get(id(parameter), f"parameter {number}"), parameter)
            sums = {"sum": waiting.sums[parameter]} if parameter in waiting.pending else {}
            state = optimizer.state.get(parameter, {}) | sums
            tensors |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return named_tensors("result", result) | tensors

    @contextmanager
    def state_kept() -> Iterator[None]:
        """Afterwards the same tensors hold the state again. The trial restores their values."""
        gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer)}
        tables = {parameter: (table, dict(table)) for parameter, table in optimizer.state.items()}
        waiting.notice_rollback()
        before = waiting.calls, dict(waiting.sums), dict(waiting.pending), waiting.batches
        try:
            yield
        finally:
            optimizer.state.clear()
            for parameter, (table, items) in tables.items():
                table.clear()
                table.update(items)
                optimizer.state[parameter] = table
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            waiting.calls, waiting.sums, waiting.pending, waiting.batches = before
            waiting.follow(optimizer)
            on_restore()

    return verdict_on(TorchTrial(lambda: outcome(False), lambda: outcome(True), state_kept))
