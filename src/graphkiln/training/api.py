"""`graphkiln.train_step`, which also rebuilds a step from its pickle."""

import copyreg
import math
import numbers
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from graphkiln.compat.pickling import VERSION_KEY, public, with_version, without_version
from graphkiln.frontends.torch.aten.devices import parse_options
from graphkiln.ir.locations import captured
from graphkiln.runtime.collectives.transfers import name_of
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.steps.accumulation import Accumulation
from graphkiln.training.steps.checkpoints import load_state
from graphkiln.training.steps.step import TrainStep


@public
def train_step(
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    *,
    clip_grad_norm: float | None = None,
    accumulate: int = 1,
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
        optimizer: Its settings and state are read at each call, so schedulers and checkpoints work.
        clip_grad_norm: The largest joint 2-norm of the gradients, as in `clip_grad_norm_`.
        accumulate: Averages the gradients of this many calls, and updates on the last of them.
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
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be an instance of torch.optim.Optimizer, not {optimizer!r}")
    if not _is_positive(accumulate, numbers.Integral):
        raise ValueError(f"accumulate must be a whole number of at least 1, not {accumulate!r}")
    if clip_grad_norm is not None and not _is_positive(clip_grad_norm, numbers.Real):
        raise ValueError(f"clip_grad_norm must be None or a number above 0, not {clip_grad_norm!r}")
    if memory_budget is not None and not (_is_positive(memory_budget, numbers.Real) and math.isfinite(memory_budget)):
        raise ValueError(f"memory_budget must be None or a number of bytes above 0, not {memory_budget!r}")
    if shard_optimizer and process_group is None:
        raise ValueError("shard_optimizer needs a process_group, such as torch.distributed.group.WORLD")
    budget = None if memory_budget is None else int(memory_budget)
    settings = parse_options({"strict": strict, **(options or {})})
    caller = traceback.extract_stack(limit=2)[0]
    source = captured(f"{caller.filename}:{caller.lineno}")
    group = None if process_group is None else name_of(process_group)
    accumulation = Accumulation(int(accumulate))
    return _new_step(group, shard_optimizer, loss_fn, optimizer, accumulation, clip_grad_norm, budget, settings, source)


def _new_step(group: str | None, shards: bool, *arguments: Any) -> TrainStep:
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


def _unpickled(state: dict[str, Any], optimizer: torch.optim.Optimizer) -> TrainStep:
    accumulation = Accumulation(state["state_dict"]["accumulate"])
    load_state(accumulation, parameters_of(optimizer), state["state_dict"], None)
    settings = state["clip_grad_norm"], state["memory_budget"], parse_options(state["options"]), state["source"]
    arguments = state["loss_fn"], optimizer, accumulation, *settings, state["reached"]
    return _new_step(state["process_group"], state.get("shard_optimizer", False), *arguments)
