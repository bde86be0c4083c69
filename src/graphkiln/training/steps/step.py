"""The step object. It runs as one compiled program where it can, and otherwise falls back to graph breaks."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from graphkiln.compat.training import HAS_STEPPED
from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report
from graphkiln.diagnostics.torch_reports import eager_graphs, report_on
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aot.second_derivatives import SecondDerivative
from graphkiln.frontends.torch.aten.devices import Options
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.backend import CompiledParts
from graphkiln.ir.locations import portable
from graphkiln.training.loss.capture import Capture
from graphkiln.training.loss.obstacles import Obstacle, SuspectedMistake
from graphkiln.training.loss.results import detached
from graphkiln.training.loss.trained_parameters import Reach
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.steps import advice, checkpoints
from graphkiln.training.steps.accumulation import Accumulation, ChangedDuringCall
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.hooks import refuse_foreign_code
from graphkiln.training.steps.piecewise import PiecewiseStep
from graphkiln.training.steps.signals import SignalDeferral
from graphkiln.training.steps.whole_graph import WholeStep

Method = TypeVar("Method", bound=Callable[..., Any])


def _outside_dynamo(method: Method) -> Method:
    """An outer `torch.compile` must not trace the step's own machinery."""
    disabled: Method = torch.compiler.disable(method)
    return disabled


class TrainStep(Inspectable):
    """What `train_step` gives. Calls from several threads take turns."""

    _part: str | None = None  # which of several ranks this is

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        accumulation: Accumulation,
        limit: float | None,
        memory_budget: int | None,
        options: Options,
        source: str,
        reached: Sequence[int] = (),
    ) -> None:
        self._loss_fn, self._optimizer, self._accumulation = loss_fn, optimizer, accumulation
        self._options, self._source = options, source
        accumulation.follow(optimizer)
        deferral, reach = SignalDeferral(accumulation.require_unchanged), Reach(loss_fn, optimizer, reached)
        self._context = StepContext(loss_fn, optimizer, accumulation, deferral, reach, limit, memory_budget, options)
        self._deferral, self._reach, self._whole = deferral, reach, self._new_whole_step()
        self._capture = Capture(loss_fn, optimizer, self._whole.run, always_retry=options.strict)
        self._obstacles: dict[Fallback, None] = {}  # an ordered set
        self._pieces_lack_derivatives = False
        self._lock = threading.RLock()

    def pickled_state(self) -> dict[str, Any]:
        """The arguments of `train_step`, and the accumulated gradients."""
        return {
            "loss_fn": self._loss_fn,
            "optimizer": self._optimizer,
            "clip_grad_norm": self._context.limit,
            "memory_budget": self._context.memory_budget,
            "options": self._options._asdict(),
            "process_group": None,
            "source": portable(self._source),
            "reached": self._reach.expected_of_copy(),
            "state_dict": checkpoints.saved_state(self._accumulation, parameters_of(self._optimizer), True),
        }

    @functools.cached_property
    def _pieces(self) -> PiecewiseStep:
        return PiecewiseStep(self._context)

    def _new_whole_step(self) -> WholeStep:
        return WholeStep(self._context)

    @_outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._reach.arguments = args, kwargs
            try:
                return detached(self._call(args, kwargs))
            except ChangedDuringCall:  # By a signal's handler. The call now counts as having come after it.
                if self._part:  # The other ranks have given up theirs.
                    raise
                self._reach.arguments = args, kwargs
                return detached(self._call(args, kwargs))
            finally:
                self._reach.arguments = ()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._attempt(self._call_whole, args, kwargs)
        except Unsupported as error:
            obstacle = error if isinstance(error, Obstacle) else Obstacle(str(error))
        return self._attempt(functools.partial(self._call_despite, obstacle), args, kwargs)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Signals wait from wherever the call begins to change state, until it has ended."""
        accumulation = self._accumulation
        if accumulation.calls:
            accumulation.notice_rollback()
        was_changed, accumulation.is_changed = accumulation.is_changed, False
        try:
            return call(*arguments)
        finally:
            accumulation.is_changed |= was_changed  # for a call that this one has interrupted
            self._deferral.end()

    def _call_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_foreign_code(self._optimizer)
        result = self._capture(args, kwargs)
        if self._whole.unreviewed:
            self._whole.review(result)
        if not self._accumulation.calls:
            self._optimizer.__dict__[HAS_STEPPED] = True
        return result

    def _call_despite(self, obstacle: Obstacle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        obstacle.needs_eager |= self._pieces_lack_derivatives
        if self._options.strict:
            why = advice.explained(self._fallback_for(obstacle))
            refusal = Unsupported(f"{why} Without strict=True, PyTorch would do that part of the work.")
            refusal.__cause__ = obstacle.__cause__
            if isinstance(obstacle, SuspectedMistake):
                self._pieces.raise_users_error(args, kwargs, otherwise=refusal)
            raise refusal
        self._whole.latest = None
        self._whole.forget_addresses()  # Accumulated gradients are about to move.
        try:
            return self._pieces(args, kwargs, obstacle.needs_eager, functools.partial(self._note, obstacle))
        except SecondDerivative:
            if obstacle.needs_eager:  # The user compiled a part of the model.
                raise
            self._pieces_lack_derivatives = True
            return self._call_despite(obstacle, args, kwargs)

    def _fallback_for(self, obstacle: Obstacle) -> Fallback:
        what = "the step runs eagerly" if obstacle.needs_eager else "the step runs in pieces"
        return Fallback(what, str(obstacle), obstacle.source or self._source)

    def _note(self, obstacle: Obstacle) -> None:
        """It comes after the loss function has proved sound, and before the update, since a warning may raise."""
        if line := self._pieces.watch.backward_line:
            obstacle = Obstacle("the loss function calls backward", line, needs_eager=True)
        if (fallback := self._fallback_for(obstacle)) not in self._obstacles:
            advice.warn(fallback)
            self._obstacles[fallback] = None

    @_outside_dynamo
    def flush(self) -> None:
        """Clips and updates now, from the sum of the gradients of `loss / accumulate` over the calls so far.

        It does nothing if there have been no calls since the last update. The optimizer's own `step` does the work.
        """
        with self._lock:
            if self._accumulation.period > 1:
                self._attempt(self._flush)

    def _flush(self) -> None:
        if self._accumulation.calls:
            self._pieces.flush()

    @_outside_dynamo
    def zero_grad(self) -> None:
        """Discards the accumulated gradients and restarts the count, as the optimizer's `load_state_dict` does."""
        with self._lock:
            self._accumulation.discard()

    @_outside_dynamo
    def state_dict(self) -> dict[str, Any]:
        """A copy of the accumulated gradients and their count. Save the model's and the optimizer's beside it."""
        with self._lock:
            with_batches = bool(self._accumulation.batches) and self._pieces.needs_closure is not None
            state = checkpoints.saved_state(self._accumulation, parameters_of(self._optimizer), with_batches)
            return state | {checkpoints.PART: self._part} if self._part and state["calls"] else state

    @_outside_dynamo
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, before or after the optimizer's own state.

        Raises `ValueError`, with nothing changed, for that of a step with other parameters or another `accumulate`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict takes what a step's state_dict gives, not a {type(state).__name__}")
        with self._lock:
            self._whole.forget_addresses()
            checkpoints.load_state(
                self._accumulation, parameters_of(self._optimizer), self._own_part(state), self._part
            )

    def _own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def whole_state_dict(self) -> dict[str, Any]:
        """What `graphkiln.whole_state_dict` gives for the step."""
        return self.state_dict()

    @property
    def loss_fn(self) -> Callable[..., Any]:
        return self._loss_fn

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: object) -> Any:
        from graphkiln.training.steps.checking import check_step  # Most steps are never checked.

        def call(eagerly: bool) -> Any:
            if eagerly:
                return detached(self._attempt(self._pieces, args, kwargs, True, lambda: None))
            return self(*args, **kwargs)

        with self._lock:
            return check_step(self._context, call, (args, kwargs), eager, self._whole.forget_addresses)

    def report(self) -> Report:
        whole = self._whole
        pieces = self._pieces.compiled_loss.parts() if self._obstacles else CompiledParts()
        return report_on(
            built=[*whole.executables, *pieces.executables],
            shown=[whole.latest] if whole.latest else pieces.executables,
            fallbacks=[*self._obstacles, *eager_graphs(pieces)],
            graph_breaks=pieces.graph_breaks,
            recompiles=[
                *(replace(reason, source=reason.source or self._source) for reason in whole.recompiles),
                *pieces.recompiles,
            ],
        )
