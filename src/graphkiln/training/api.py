"""`graphkiln.train_step`, which also rebuilds a step from its pickle."""

import copyreg
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphkiln.compat.pickling import VERSION_KEY, public, with_version, without_version
from graphkiln.frontends.torch.aten.devices import parse_options
from graphkiln.ir.locations import captured
from graphkiln.runtime.collectives.transfers import name_of
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.steps.accumulation import Accumulation
from graphkiln.training.steps.checkpoints import load_state
from graphkiln.training.steps.context import Settings
from graphkiln.training.steps.step import TrainStep


@public
def train_step(
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    clip_grad_norm: float | None = None,
    accumulate: int = 1,
    skip_nonfinite: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    dynamic: bool | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    shard_optimizer: bool = False,
    memory_budget: int | None = None,
    strict: bool = False,
    options: Mapping[str, Any] | None = None,
) -> TrainStep:
    """Compiles forward, backward and the optimizer's update into one program.

    Calling the result equals `zero_grad(); loss.backward(); clip; optimizer.step(); zero_grad()`, and gives
    what `loss_fn` returns, detached. A call that fails changes nothing. Gradients that wait for an update are
    reached through the result's `flush`, `zero_grad`, `state_dict` and `load_state_dict`.

    Args:
        loss_fn: A module or function. It returns the loss, or a tuple, dict or model output whose first item
            or `loss` field is the loss.
        optimizer: One or several, of any class. Settings and state are read at each call, so schedulers and
            checkpoints work.
        clip_grad_norm: The largest joint 2-norm of the gradients, as in `clip_grad_norm_`. The result's
            `grad_norm` is the norm before clipping, so infinity only measures it.
        accumulate: Averages the gradients of this many calls, and updates on the last of them.
        skip_nonfinite: Drops an update whose gradients are not all finite, and those gradients with it.
        grad_scaler: Scales the loss, unscales the gradients, skips an update that overflowed, and updates the scale.
        dynamic: As for `torch.compile`. With True, sizes are symbolic from the first call.
        process_group: Trains on all its ranks, as `DistributedDataParallel` does. They make and call the step together.
        shard_optimizer: Gives each rank only its share of the optimizer's state, and of the update.
        memory_budget: The most bytes for intermediate values. More is recomputed until the step fits.
        strict: Raises `graphkiln.Unsupported` instead of warning and leaving a part of a call to PyTorch.
        options: As for `torch.compile`, such as `{"target": "triton"}`.
    """
    if isinstance(loss_fn, dict) and VERSION_KEY in loss_fn:
        return _unpickled(without_version(loss_fn), optimizer)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a module or a function, not {loss_fn!r}")
    optimizers = OptimizerList(optimizer)
    if not _is_positive(accumulate, numbers.Integral):
        raise ValueError(f"accumulate must be a whole number of at least 1, not {accumulate!r}")
    if clip_grad_norm is not None and not _is_positive(clip_grad_norm, numbers.Real):
        raise ValueError(f"clip_grad_norm must be None or a number above 0, not {clip_grad_norm!r}")
    if not isinstance(skip_nonfinite, bool):
        raise TypeError(f"skip_nonfinite must be True or False, not {skip_nonfinite!r}")
    if not isinstance(grad_scaler, torch.amp.GradScaler | None):
        raise TypeError(f"grad_scaler must be None or an instance of torch.amp.GradScaler, not {grad_scaler!r}")
    if shard_optimizer and process_group is None:
        raise ValueError("shard_optimizer needs a process_group, such as torch.distributed.group.WORLD")
    settings = checked_settings(dynamic, memory_budget, strict, options)._replace(
        clip_grad_norm=clip_grad_norm, skip_nonfinite=skip_nonfinite, grad_scaler=grad_scaler
    )
    group = None if process_group is None else name_of(process_group)
    return new_step(group, shard_optimizer, loss_fn, optimizers, Accumulation(int(accumulate)), settings)


def checked_settings(
    dynamic: bool | None, memory_budget: int | None, strict: bool, options: Mapping[str, Any] | None
) -> Settings:
    """Those that steer the compiler. Call it from the function that the user has called."""
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if memory_budget is not None and not (_is_positive(memory_budget, numbers.Real) and math.isfinite(memory_budget)):
        raise ValueError(f"memory_budget must be None or a number of bytes above 0, not {memory_budget!r}")
    caller = traceback.extract_stack(limit=3)[0]
    return Settings(
        parse_options({"strict": strict, **(options or {})}),
        captured(f"{caller.filename}:{caller.lineno}"),
        memory_budget=None if memory_budget is None else int(memory_budget),
        dynamic=dynamic,
    )


def new_step(group: str | None, shards: bool, *arguments: Any) -> TrainStep:
    """`arguments` are those of `TrainStep`."""
    if group is None:
        step = TrainStep(*arguments)
    else:
        from graphkiln.training.distributed.step import DistributedStep  # Most steps need none of that package.

        step = DistributedStep(group, bool(shards), *arguments)
    copyreg.pickle(type(step), _pickled)
    return step


def _is_positive(value: Any, kind: type) -> bool:
    return not isinstance(value, bool) and isinstance(value, kind) and float(value) > 0  # type: ignore[arg-type]


def _pickled(step: TrainStep) -> tuple[Any, ...]:
    """The state is an argument, since `torch.load(weights_only=True)` sets none on an object of a private class."""
    state = step.pickled_state()
    optimizer = state.pop("optimizer")
    return train_step, (with_version(state), optimizer)


def _unpickled(state: dict[str, Any], optimizer: Any) -> TrainStep:
    optimizers, accumulation = OptimizerList(optimizer), Accumulation(state["state_dict"]["accumulate"])
    load_state(accumulation, optimizers.parameters(), state["state_dict"], None)
    fields = {name: state[name] for name in Settings._fields if name in state}
    settings = Settings(**fields)._replace(options=parse_options(state["options"]))
    arguments = state["loss_fn"], optimizers, accumulation, settings, state["reached"]
    return new_step(state["process_group"], state.get("shard_optimizer", False), *arguments)
