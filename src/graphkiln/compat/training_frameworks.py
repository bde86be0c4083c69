"""The private names of transformers, Accelerate, Lightning and Fabric. None of those is imported here."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

LIGHTNING = "lightning", "pytorch_lightning", "lightning_fabric"
STOCK_STRATEGIES = "SingleDeviceStrategy", "DDPStrategy"
STOCK_PRECISIONS = "Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"
# Those of transformers' `Trainer` in which gradients are clipped and applied.
TRAINER_LOOP_METHODS = "_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm"
TRL_HEAD = "trl.trainer.utils", "_ChunkedLogProbFunction"


class Wrapper(NamedTuple):
    """What a wrapper's own `step` would have done beside calling the optimizer's."""

    scaler: Any
    after_update: Callable[[bool], None]  # It is told whether the update was skipped.
    as_backward: Callable[[], AbstractContextManager[None]] = nullcontext  # Surrounds a step.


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
        strategy = optimizer._strategy
        wrapper = Wrapper(getattr(strategy.precision, "scaler", None), lambda was_skipped: None)
        if type(strategy).__name__ in STOCK_STRATEGIES and type(strategy.precision).__name__ in STOCK_PRECISIONS:
            home = next(base.__module__ for base in type(optimizer).__mro__[1:] if base.__name__ == "_FabricOptimizer")
            return wrapper._replace(as_backward=partial(_as_fabrics_backward, home))
        return wrapper
    return None


@contextmanager
def _as_fabrics_backward(home: str) -> Iterator[None]:
    """Fabric's modules refuse any backward pass but its own, which here only scales the loss, as a step does."""
    names = vars(sys.modules[home])
    earlier, names["_in_fabric_backward"] = names["_in_fabric_backward"], True
    try:
        yield
    finally:
        names["_in_fabric_backward"] = earlier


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
