"""Stand-ins for the parts of TRL's losses that Dynamo cannot trace.

The compiler gets the formula behind the fused output layer. TRL computes it tile by tile, in a Python loop
over the batch's tokens, which would be traced again for each length.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from graphkiln.compat.training_frameworks import TRL_HEAD, trl_metrics_emptied
from graphkiln.integrations.trainers.steps import replaced


def _per_token_outputs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: torch.Tensor | None,
    score_ids: torch.Tensor | None,
    vocab_size: int | None,
) -> tuple[torch.Tensor | None, ...] | None:
    """None for the settings that it does not cover."""
    if support_ids is not None or score_ids is not None:
        return None
    weight, bias = weight[:vocab_size].to(hidden.dtype), None if bias is None else bias[:vocab_size].to(hidden.dtype)
    logits = torch.nn.functional.linear(hidden, weight, bias).float() * logit_scale
    if final_logit_softcapping is not None:
        logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
    logits = logits * (1 / temperature)
    log_probabilities = logits.log_softmax(-1)
    optional: dict[str, Callable[[], torch.Tensor]] = {
        "entropy": lambda: -(log_probabilities.exp() * log_probabilities).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probabilities.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    chosen = -torch.nn.functional.nll_loss(log_probabilities, targets, reduction="none")
    return chosen, *(compute() if name in outputs else None for name, compute in optional.items()), None


@cache
def _stand_in_for(stock: Any) -> Any:
    """None for a release of TRL whose function takes other arguments."""
    if list(inspect.signature(stock.forward).parameters)[1:] != list(inspect.signature(_per_token_outputs).parameters):
        return None

    class Head:
        @staticmethod
        def apply(*args: Any) -> Any:
            results = _per_token_outputs(*args) if torch.compiler.is_compiling() else None
            return stock.apply(*args) if results is None else results

    return Head


def _gathered_on_one_rank(stock: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """At an epoch's end Accelerate would try to slice a scalar, and catch the error."""
    return data if isinstance(data, torch.Tensor) and data.ndim == 0 else stock(data, *args, **kwargs)


@contextmanager
def trl_made_traceable(trainer: Any) -> Iterator[None]:
    accelerator = trainer.accelerator
    with ExitStack() as stack:
        if any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
            module = sys.modules.get(TRL_HEAD[0])
            stack.enter_context(trl_metrics_emptied(trainer))
            if (stock := getattr(module, TRL_HEAD[1], None)) and (stand_in := _stand_in_for(stock)):
                stack.enter_context(replaced(module, TRL_HEAD[1], stand_in))
            if accelerator.num_processes == 1:
                gather = partial(_gathered_on_one_rank, accelerator.gather_for_metrics)
                stack.enter_context(replaced(accelerator, "gather_for_metrics", gather))
        yield
