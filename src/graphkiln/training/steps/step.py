"""The step object. It runs as one compiled program where it can, and otherwise falls back to graph breaks."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report
from graphkiln.diagnostics.torch_reports import eager_graphs, report_on
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.fallbacks import SecondDerivative, Unsupported
from graphkiln.frontends.torch.capture.usage import CompiledParts
from graphkiln.ir.locations import portable
from graphkiln.training.loss.capture import Capture
from graphkiln.training.loss.deferred_calls import make_calls
from graphkiln.training.loss.graph_breaks import construct_in
from graphkiln.training.loss.obstacles import Obstacle, SuspectedMistake
from graphkiln.training.loss.results import detached
from graphkiln.training.loss.trained_parameters import Reach
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.steps import advice, checkpoints
from graphkiln.training.steps.accumulation import Accumulation, ChangedDuringCall
from graphkiln.training.steps.context import Outcome, Settings, StepContext
from graphkiln.training.steps.hooks import refuse_foreign_code
from graphkiln.training.steps.loss_scaling import LossScaling
from graphkiln.training.steps.signals import SignalDeferral
from graphkiln.training.steps.whole_graph import WholeStep

if TYPE_CHECKING:
    from graphkiln.training.steps.piecewise import PiecewiseStep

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
        optimizers: OptimizerList,
        accumulation: Accumulation,
        settings: Settings,
        reached: Sequence[int] = (),
    ) -> None:
        self._loss_fn, self._optimizers, self._accumulation = loss_fn, optimizers, accumulation
        self._options, self._source = settings.options, settings.source
        accumulation.follow(optimizers)
        deferral, reach = SignalDeferral(accumulation.require_unchanged), Reach(loss_fn, optimizers, reached)
        scalers = filter(None, (settings.grad_scaler, *(wrapper.scaler for wrapper in optimizers.wrappers)))
        settings = settings._replace(grad_scaler=(scaler := next(scalers, None)))
        is_scaled = scaler is not None and scaler.is_enabled()
        self._scaling = LossScaling(scaler, optimizers.parameters()[0].device) if scaler and is_scaled else None
        self._outcome = Outcome()
        self._context = StepContext(
            loss_fn, optimizers, accumulation, deferral, reach, settings, self._scaling, self._outcome
        )
        self._deferral, self._reach, self._whole = deferral, reach, self._new_whole_step()
        self._capture = Capture(loss_fn, optimizers, self._whole.run, self._options.strict, settings.dynamic)
        self._obstacles: dict[Fallback, None] = {}  # an ordered set
        self._pieces_lack_derivatives = False
        self._lock = threading.RLock()

    def pickled_state(self) -> dict[str, Any]:
        """The arguments of `train_step`, and the accumulated gradients."""
        first, *others = self._optimizers
        return {
            **self._context.settings._asdict(),
            "loss_fn": self._loss_fn,
            "optimizer": [first, *others] if others else first,
            "options": self._options._asdict(),
            "process_group": None,
            "source": portable(self._source),
            "reached": self._reach.expected_of_copy(),
            "state_dict": checkpoints.saved_state(self._accumulation, self._optimizers.parameters(), True),
        }

    @functools.cached_property
    def _pieces(self) -> "PiecewiseStep":
        from graphkiln.training.steps.piecewise import (
            PiecewiseStep,  # It brings in AOTAutograd, which is slow to import.
        )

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
            optimizers = self._optimizers
            return optimizers.call_as_backward(call, *arguments) if optimizers.wrappers else call(*arguments)
        finally:
            accumulation.is_changed |= was_changed  # for a call that this one has interrupted
            self._deferral.end()

    def _call_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_foreign_code()
        result, deferred_calls = self._capture(args, kwargs, self._scaling.scale() if self._scaling else None)
        if self._whole.unreviewed:
            self._whole.review(result)
        if not self._accumulation.calls:
            self._optimizers.note_update(self._outcome.was_skipped)
        return make_calls(deferred_calls, result) if deferred_calls else result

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
            advice.warn(fallback, self._context.settings.memory_budget)
            self._obstacles[fallback] = None

    @_outside_dynamo
    def flush(self) -> None:
        """Clips and updates now, from the sum of the gradients of `loss / accumulate` over the calls so far.

        It does nothing if there have been no calls since the last update. The optimizer's own `step` does the work.
        """
        with self._lock:
            if self._accumulation.keeps_sums:
                self._attempt(self._flush)

    def leave_in_grad(self) -> None:
        """Adds the accumulated gradients to each parameter's `grad`, for a trainer that updates by itself."""
        with self._lock:
            for parameter in self._accumulation.pending:
                total = self._accumulation.sums[parameter]
                parameter.grad = total.clone() if parameter.grad is None else parameter.grad + total
            self._accumulation.discard()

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
            state = checkpoints.saved_state(self._accumulation, self._optimizers.parameters(), with_batches)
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
            checkpoints.load_state(self._accumulation, self._optimizers.parameters(), self._own_part(state), self._part)

    def _own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def whole_state_dict(self) -> dict[str, Any]:
        """What `graphkiln.whole_state_dict` gives for the step."""
        return self.state_dict()

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The joint norm of the latest update's gradients, before clipping. None without `clip_grad_norm`."""
        with self._lock:
            return None if self._outcome.norm is None else self._outcome.norm.clone()

    @property
    def was_skipped(self) -> bool:
        """Whether `skip_nonfinite` or `grad_scaler` has dropped the latest update."""
        return self._outcome.was_skipped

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
            graph_breaks=[replace(reason, why=construct_in(reason.why)) for reason in pieces.graph_breaks],
            recompiles=[
                *(replace(reason, source=reason.source or self._source) for reason in whole.recompiles),
                *pieces.recompiles,
            ],
        )
