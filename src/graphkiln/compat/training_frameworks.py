"""The private names of transformers, Accelerate, Lightning and Fabric. None of those is imported here."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

LIGHTNING = "lightning", "pytorch_lightning", "lightning_fabric"
# Those of transformers' `Trainer` in which gradients are clipped and applied.
TRAINER_LOOP_METHODS = "_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm"
TRL_HEAD = "trl.trainer.utils", "_ChunkedLogProbFunction"


class Wrapper(NamedTuple):
    """What a wrapper's own `step` would have done beside calling the optimizer's."""

    scaler: Any
    after_update: Callable[[bool], None]  # It is told whether the update was skipped.


def is_instance(value: object, name: str, *packages: str) -> bool:
    return any(base.__name__ == name and base.__module__.partition(".")[0] in packages for base in type(value).__mro__)


def wrapper_of(optimizer: Any) -> Wrapper | None:
    """If there is one, its `optimizer` attribute is what it wraps."""
    if is_instance(optimizer, "AcceleratedOptimizer", "accelerate"):

        def note_overflow(was_skipped: bool) -> None:
            """A fused optimizer skips inside its own `step`, which Accelerate does not notice."""
            optimizer._is_overflow = was_skipped and not getattr(
                optimizer.optimizer, "_step_supports_amp_scaling", False
            )

        return Wrapper(optimizer.scaler, note_overflow)
    if is_instance(optimizer, "LightningOptimizer", *LIGHTNING):

        def count_step(was_skipped: bool) -> None:
            optimizer._on_before_step()
            optimizer._on_after_step()

        precision = optimizer._strategy and optimizer._strategy.precision_plugin
        return Wrapper(getattr(precision, "scaler", None), count_step)
    if is_instance(optimizer, "_FabricOptimizer", *LIGHTNING):
        return Wrapper(getattr(optimizer._strategy.precision, "scaler", None), lambda was_skipped: None)
    return None


class Progress(NamedTuple):
    """Where Lightning's training loop is."""

    batch: int
    accumulates: bool  # This batch has no update.
    skips_backward: bool


def lightning_progress(trainer: Any) -> Progress:
    epoch = trainer.fit_loop.epoch_loop
    return Progress(epoch.batch_idx, trainer.fit_loop._should_accumulate(), epoch.automatic_optimization._skip_backward)


@contextmanager
def trl_metrics_emptied(trainer: Any) -> Iterator[None]:
    """TRL's losses add to a count and to lists, whose lengths Dynamo would guard. They get empty ones to add to."""
    if not hasattr(trainer, "_total_train_tokens"):
        yield
        return
    metrics, tokens = trainer._metrics, trainer._total_train_tokens
    trainer._metrics, trainer._total_train_tokens = {mode: defaultdict(list) for mode in metrics}, 0
    try:
        yield
    finally:
        added, trainer._metrics = trainer._metrics, metrics
        trainer._total_train_tokens += tokens
        for mode, lists in added.items():
            for name, values in lists.items():
                metrics[mode][name] = [tokens + values[0]] if name == "num_tokens" else metrics[mode][name] + values


def uses_communication_hook(strategy: Any) -> bool:
    return getattr(strategy, "_ddp_comm_hook", None) is not None
