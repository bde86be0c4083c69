"""`graphkiln.train_step`."""

import copy
import functools
import math
import numbers
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from graphkiln.diagnostics.report import Fallback, Report
from graphkiln.frontends.torch import backend
from graphkiln.frontends.torch.devices import Options, parse_options
from graphkiln.frontends.torch.fallbacks import Unsupported
from graphkiln.frontends.torch.reporting import eager_graphs, report_on
from graphkiln.frontends.torch.second_derivatives import SecondDerivative
from graphkiln.frontends.torch.training.accumulation import Accumulation
from graphkiln.frontends.torch.training.capture import Capture
from graphkiln.frontends.torch.training.obstacles import Obstacle, SuspectedMistake, refuse_foreign_code
from graphkiln.frontends.torch.training.pieces import PiecewiseStep
from graphkiln.frontends.torch.training.results import detached
from graphkiln.frontends.torch.training.whole import WholeStep
from graphkiln.ir.sources import captured
from graphkiln.runtime.collectives.transfers import name_of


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
) -> "TrainStep":
    """Compiles forward, backward and the optimizer's update into one program.

    Calling the result equals `zero_grad(); loss.backward(); clip; optimizer.step(); zero_grad()`, and gives
    what `loss_fn` returns, detached. A call that fails changes nothing.

    Args:
        loss_fn: A module or function. It returns the loss, or a tuple, dict or model output whose first item
            or `loss` field is the loss.
        optimizer: Its settings and state are read at each call, so schedulers and checkpoints work.
        clip_grad_norm: The largest joint 2-norm of the gradients, as in `clip_grad_norm_`.
        accumulate: Averages the gradients of this many calls, and updates on the last of them.
        process_group: Trains on all its ranks, as `DistributedDataParallel` does. They make and call the step together.
        shard_optimizer: Gives each rank only its share of the optimizer's state, and of the update.
        memory_budget: The most bytes for intermediate values. More is recomputed until the step fits.
        strict: Raises `graphkiln.Unsupported` instead of leaving any part of the step to PyTorch.
        options: As for `torch.compile`, such as `{"target": "triton"}`.
    """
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
    arguments = loss_fn, optimizer, Accumulation(int(accumulate)), clip_grad_norm, budget, settings, source
    if process_group is None:
        return TrainStep(*arguments)
    from graphkiln.frontends.torch.distributed.step import DistributedStep  # It extends this module.

    return DistributedStep(name_of(process_group), bool(shard_optimizer), *arguments)


def _is_positive(value: Any, kind: type) -> bool:
    return not isinstance(value, bool) and isinstance(value, kind) and float(value) > 0  # type: ignore[arg-type]


def _outside_dynamo(method: Callable[..., Any]) -> Callable[..., Any]:
    """An outer `torch.compile` must not trace the step's own machinery."""
    disabled: Callable[..., Any] = torch.compiler.disable(method)
    return disabled


class TrainStep:
    """What `train_step` gives. Calls from several threads take turns."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        accumulation: Accumulation,
        limit: float | None,
        memory_budget: int | None,
        options: Options,
        source: str,
    ) -> None:
        self._loss_fn, self._optimizer, self._accumulation = loss_fn, optimizer, accumulation
        self._limit, self._memory_budget, self._options, self._source = limit, memory_budget, options, source
        self._whole = self._new_whole_step(optimizer, accumulation, limit, memory_budget, options)
        self._capture = Capture(loss_fn, optimizer, self._whole.run, always_retry=options.strict)
        self._obstacles: dict[Fallback, None] = {}  # an ordered set
        self._pieces_lack_derivatives = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._limit, self._memory_budget, self._options, self._source
        return TrainStep, (self._loss_fn, self._optimizer, self._accumulation, *settings)

    @functools.cached_property
    def _pieces(self) -> PiecewiseStep:
        settings = self._accumulation, self._limit, self._options.target
        return self._new_piecewise_step(self._loss_fn, self._optimizer, *settings)

    def _new_whole_step(self, *settings: Any) -> WholeStep:
        return WholeStep(*settings)

    def _new_piecewise_step(self, *settings: Any) -> PiecewiseStep:
        return PiecewiseStep(*settings)

    @_outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            try:
                result = self._attempt(self._call_whole, args, kwargs)
            except Unsupported as error:
                obstacle = error if isinstance(error, Obstacle) else Obstacle(str(error))
            else:
                if not self._accumulation.calls:
                    self._optimizer.__dict__["_opt_called"] = True  # Schedulers warn without it.
                return detached(result)
            return detached(self._attempt(functools.partial(self._call_despite, obstacle), args, kwargs))

    def _attempt(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call(args, kwargs)

    def _call_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_foreign_code(self._optimizer)
        return self._capture(args, kwargs)

    def _call_despite(self, obstacle: Obstacle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        obstacle.needs_eager |= self._pieces_lack_derivatives
        what = "the step runs eagerly" if obstacle.needs_eager else "the step runs in pieces"
        fallback = Fallback(what, str(obstacle), obstacle.source or self._source)
        if self._options.strict:
            refusal = Unsupported(
                f"train_step cannot make one compiled program: {fallback.why} (at {fallback.source}). "
                "Without strict=True, PyTorch would do that part of the work."
            )
            refusal.__cause__ = obstacle.__cause__
            if isinstance(obstacle, SuspectedMistake):
                self._pieces.raise_users_error(args, kwargs, otherwise=refusal)
            raise refusal
        self._whole.latest = None
        self._whole.forget_addresses()  # Accumulated gradients are about to move.
        try:
            result = self._pieces(args, kwargs, eagerly=obstacle.needs_eager)
        except SecondDerivative:
            if obstacle.needs_eager:  # The user compiled a part of the model.
                raise
            self._pieces_lack_derivatives = True
            return self._call_despite(obstacle, args, kwargs)
        self._obstacles[fallback] = None
        return result

    @property
    def loss_fn(self) -> Callable[..., Any]:
        return self._loss_fn

    def call_eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            return detached(self._pieces(args, kwargs, eagerly=True))

    def trained_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """What the step keeps for each of the optimizer's parameters."""
        state, waiting = self._optimizer.state, self._accumulation
        return {
            each: {**state.get(each, {}), **({"sum": waiting.sums[each]} if each in waiting.pending else {})}
            for group in self._optimizer.param_groups
            for each in group["params"]
        }

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        """Afterwards the same tensors hold the state again. Their values are for the caller to restore."""
        with self._lock:
            state, gradients = self._optimizer.state, {each: each.grad for each in self.trained_state()}
            tables = {each: (table, dict(table)) for each, table in state.items()}
            waiting = {name: copy.copy(each) for name, each in vars(self._accumulation).items()}
            try:
                yield
            finally:
                state.clear()
                for each, (table, items) in tables.items():
                    table.clear()
                    table.update(items)
                    state[each] = table
                for each, gradient in gradients.items():
                    each.grad = gradient
                vars(self._accumulation).update(waiting)
                self._whole.forget_addresses()

    def report(self) -> Report:
        whole = self._whole
        pieces = backend.compiled_parts(self._pieces.compiled) if self._obstacles else backend.CompiledParts()
        return report_on(
            built=[*whole.executables, *pieces.executables],
            shown=[whole.latest] if whole.latest else pieces.executables,
            fallbacks=[*self._obstacles, *eager_graphs(pieces)],
            graph_breaks=pieces.graph_breaks,
            recompiles=[
                *(replace(each, source=each.source or self._source) for each in whole.recompiles),
                *pieces.recompiles,
            ],
        )
