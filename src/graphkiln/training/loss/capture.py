"""Captures the loss function as one graph with Dynamo, whose guards decide when to capture it again."""

import functools
import itertools
import os
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx

from graphkiln.compat import dynamo, training_dynamo
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.dynamo_cache import release_backend
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.capture import dynamo_events
from graphkiln.frontends.torch.capture.eviction import release_code
from graphkiln.frontends.torch.capture.exception_handlers import reporting_failures
from graphkiln.frontends.torch.capture.review import review
from graphkiln.frontends.torch.capture.whole_step import whole_step_patches
from graphkiln.frontends.torch.saved_frames.fingerprints import NotPortable
from graphkiln.frontends.torch.saved_frames.frames import LoadedFrame
from graphkiln.training.loss.deferred_calls import DeferredCall, calls_deferred
from graphkiln.training.loss.fake_tensors import fake_results_corrected
from graphkiln.training.loss.graph import CapturedGraph, LossGraph, NotTraced, Outline, mark_loss
from graphkiln.training.loss.graph_breaks import construct_in, places_of
from graphkiln.training.loss.guessed_branches import branches_guessed, has_guesses, reporting_wrong_guesses
from graphkiln.training.loss.input_gradients import InputGradients, gradient_flags_traced
from graphkiln.training.loss.obstacles import Obstacle, SuspectedMistake
from graphkiln.training.loss.repeated_layers import layers_traced_once
from graphkiln.training.loss.results import loss_of
from graphkiln.training.loss.saved_captures import SavedCaptures, has_ranks
from graphkiln.training.optimizers.optimizer_list import OptimizerList

Runner = Callable[[LossGraph, Sequence[Any]], Sequence[Any]]
# A graph break may lie on a rare branch, so capture is tried again whenever the calls have grown this many times.
RETRY_FACTOR = 32
_RUN_ONLY = False  # As Dynamo's callback: use compiled code whose guards hold, and compile nothing.
_OWN = os.path.dirname(__file__)
_copies = itertools.count()


class _NotCaptured(Exception):
    """Dynamo let a frame run as plain Python, where no update would happen."""


def _marked_call(
    loss_fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], scale: torch.Tensor | None
) -> tuple[Any, list[DeferredCall]]:
    if not torch.compiler.is_dynamo_compiling():
        raise _NotCaptured
    deferred_calls: list[DeferredCall] = []  # `calls_deferred` finds it by this name.
    result = loss_fn(*args, **kwargs)
    mark_loss(loss_of(result) if scale is None else loss_of(result) * scale)
    return result, deferred_calls


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts recompiles for each code object, and remembers varying sizes by the code's name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    copy = types.FunctionType(code, dict(function.__globals__))  # The globals that Dynamo adds go with it.
    weakref.finalize(copy, release_code, code).atexit = False
    return copy


class Capture:
    """Calls `loss_fn` with `run` in place of its graph, or raises `Unsupported` before any of it has run.

    A call gives the result, and the calls that are still to be made. Gradients are those of the loss times `scale`.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizers: OptimizerList,
        run: Runner,
        always_retry: bool,
        dynamic: bool | None,
    ) -> None:
        self._loss_fn, self._always_retry, self._dynamic = loss_fn, always_retry, dynamic
        self._function = fresh_copy(_marked_call)
        self._saved = SavedCaptures(self._function, optimizers, dynamic)
        # Dynamo holds the backend until this object is gone, so it must not hold the runner, and through it the model.
        self._step = _Step(weakref.WeakMethod(run), weakref.ref(optimizers), weakref.proxy(self._saved), [])
        self._frames: list[LoadedFrame | None] = [None]  # the latest to have run first, with None for all of Dynamo's
        self._misses = self._retry_at = 0
        self._latest_break: tuple[str, str | None] = "", None

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """A warm start does without it, and without all that it imports."""
        backend = _backend(self._step)
        weakref.finalize(self, release_backend, backend).atexit = False
        return torch.compile(self._function, backend=backend, fullgraph=True, dynamic=self._dynamic)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], scale: torch.Tensor | None) -> Any:
        # Looking for compiled code directly saves torch.compile's wrapper and the settings, which cost more
        # than the guards of a small model.
        if training_dynamo.current_stance().stance != "force_eager":
            for frame in self._frames:
                try:
                    if frame:
                        if not frame.holds({"loss_fn": self._loss_fn, "args": args, "kwargs": kwargs, "scale": scale}):
                            continue
                        result = frame.function(self._loss_fn, args, kwargs, scale)
                    else:
                        outer = training_dynamo.set_eval_frame(_RUN_ONLY)
                        try:
                            result = self._function(self._loss_fn, args, kwargs, scale)
                        finally:
                            training_dynamo.set_eval_frame(outer)
                except _NotCaptured:
                    continue
                except NotTraced:
                    return self._capture_again(frame, args, kwargs, scale)
                if frame is not self._frames[0]:
                    self._put_first(frame)
                return result
        return self._load_or_capture(args, kwargs, scale)

    def _put_first(self, frame: LoadedFrame | None) -> None:
        self._frames = [frame, *(other for other in self._frames if other is not frame)]

    def _locals(self, args: Sequence[Any], kwargs: dict[str, Any], scale: torch.Tensor | None) -> dict[str, Any]:
        return {"loss_fn": self._loss_fn, "args": args, "kwargs": kwargs, "scale": scale}

    @collector_paused()
    def _load_or_capture(self, *call: Any) -> Any:
        stance = training_dynamo.current_stance()
        if stance.stance not in ("default", "fail_on_recompile") or stance.backend is not None:
            raise Obstacle(f"the compiler's stance is {stance.backend or stance.stance}", needs_eager=True)
        self._misses += 1
        if self._misses < self._retry_at and not self._always_retry:
            raise Obstacle(*self._latest_break)
        if self._saved.notice_reset():
            self._frames = [None]
        frame = stance.stance == "default" and self._saved.load(self._locals(*call), self._step.runner_of_saved)
        if not frame:
            return self._capture(*call)
        self._put_first(frame)
        try:
            return frame.function(self._loss_fn, *call)
        except NotTraced:
            return self._capture_again(frame, *call)

    def _capture_again(self, frame: LoadedFrame | None, *call: Any) -> Any:
        assert frame, "Dynamo's own graphs can be traced"
        self._frames = [other for other in self._frames if other is not frame]
        self._saved.forget(frame)
        return self._capture(*call)

    def _capture(self, *call: Any) -> Any:
        compiled, frame_locals = self._compiled, self._locals(*call)
        self._step.failed_guards[:] = [frame.failed_guard(frame_locals) for frame in self._frames[:1] if frame]
        try:
            with (
                self._saved.saving(frame_locals),
                training_dynamo.fullgraph_call(),
                training_dynamo.complete_guards(),
                training_dynamo.whole_step_settings(loaded_frames=len(self._frames) - 1),
                training_dynamo.attributes_static_until_changed(),
                branches_guessed(),
                whole_step_patches(),
                gradient_flags_traced(),
                fake_results_corrected(),
                calls_deferred(),
                layers_traced_once(),
            ):
                result = compiled(self._loss_fn, *call)
            self._put_first(None)
            return result
        except _NotCaptured:
            raise Obstacle("Dynamo is switched off, or a dispatch mode is active", needs_eager=True) from None
        except AssertionError as error:
            if not hasattr(error, "real_stack"):  # Dynamo adds that to its own failures.
                raise
            raise Obstacle(f"Dynamo failed: {error}".partition("\n")[0], needs_eager=True) from error
        except dynamo.FailOnRecompileLimitHit:
            self._latest_break = "Dynamo's recompile limit was reached", None
        except (dynamo.TorchDynamoException, IndexError) as error:
            if isinstance(error, IndexError) and not hasattr(error, "real_stack"):  # It is the program's.
                raise
            frames = [frame for frame in getattr(error, "real_stack", None) or () if _OWN not in frame.filename]
            source, inside = places_of(frames)
            why = str(error).strip().partition("\n")[0]
            if isinstance(error, dynamo.FAKE_FAILURES) or training_dynamo.USER_ERROR_HINT in str(error):
                raise SuspectedMistake(why, source) from error
            self._latest_break = f"graph break: {construct_in(str(error))}{inside}", source
        # Many models set something up in their first call, so the second is tried too.
        self._retry_at = RETRY_FACTOR * (self._misses - 1)
        raise Obstacle(*self._latest_break)


class _SavedGraph(NamedTuple):
    outline: Outline
    handler: Fallback | None  # why an error of the graph is not the loss function's last word
    has_guesses: bool


class _Step(NamedTuple):
    """What the function that stands in for a graph knows of its step."""

    run: weakref.WeakMethod[Runner]
    optimizers: weakref.ref[OptimizerList]
    saved: SavedCaptures  # a weak proxy
    failed_guards: list[str]  # of the loaded frame that ran last, which Dynamo knows nothing of

    def runner_of_saved(self, saved: _SavedGraph) -> Callable[..., Any]:
        return self.runner(LossGraph(saved.outline), saved, lambda _: None)

    def runner(
        self, graph: LossGraph, saved: _SavedGraph, before_first_run: Callable[[Sequence[Any]], None]
    ) -> Callable[..., Any]:
        runner, input_gradients = self.run, None

        def run_step(*inputs: Any) -> Sequence[Any]:
            nonlocal input_gradients
            run = runner()
            assert run, "only its own step calls this code"
            if not input_gradients:
                before_first_run(inputs)
                input_gradients = InputGradients(graph, inputs, self.optimizers)
            return input_gradients.run(run, inputs) if input_gradients.candidates else run(graph, inputs)

        run = reporting_wrong_guesses(run_step) if saved.has_guesses else run_step
        # A failed program has changed nothing, so eager can start again, and reach the loss function's handlers.
        return reporting_failures(run, saved.handler, _mistake) if saved.handler else run


def _mistake(handler: Fallback) -> Exception:
    return SuspectedMistake(handler.why, handler.source)


def _backend(step: _Step) -> Callable[..., Callable[..., Any]]:
    def graphkiln_train_step(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        verdict = review(module, strict=True, is_whole_step=True)
        # Other ranks would not follow one that starts again for a handler.
        if refusal := verdict.refusal or (has_ranks() and verdict.handler):
            return functools.partial(_refuse, refusal)
        recompiles = [dynamo_events.recompile(guard) for guard in step.failed_guards]
        graph = CapturedGraph(module, recompiles or dynamo_events.recompiles(module))
        # Dynamo applies these after the graph has run, which would be after the update.
        effects = dynamo.current_translator().output.side_effects
        if effects.tensor_hooks:
            graph.refusal = "the loss function adds a gradient hook to a parameter or an input"
        elif any("grad" in names for names in effects.store_attr_mutations.values()):
            graph.refusal = "the loss function calls backward or sets a gradient"
        saved = _SavedGraph(graph.outline, verdict.handler, has_guesses(module))

        def with_symbols(inputs: Sequence[Any]) -> _SavedGraph:
            if graph.refusal or not graph.outline.key or completed is not run:
                raise NotPortable(graph.refusal or "the graph calls code outside PyTorch, or holds a constant tensor")
            return saved._replace(outline=graph.outline._replace(symbols=graph.symbols(inputs)))

        run = step.runner(graph, saved, lambda inputs: step.saved.note_capture(lambda: with_symbols(inputs)))
        completed = verdict._replace(handler=None).completed(run, module, _mistake)
        return completed

    return graphkiln_train_step


def _refuse(refusal: Fallback, *_: Any) -> NoReturn:
    raise Obstacle(refusal.why, refusal.source)
