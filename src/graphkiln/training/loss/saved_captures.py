"""Keeps a step's captures in the disk cache, so that the same calls in a later process start without Dynamo."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from graphkiln.compat import dynamo, dynamo_guards
from graphkiln.compat.probes import IncompatibleTorchError
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.compat.training_bytecode import patch_loading
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.frontends.torch.saved_frames import frames
from graphkiln.frontends.torch.saved_frames.fingerprints import name_of
from graphkiln.frontends.torch.saved_frames.frames import LoadedFrame, SavedFrame
from graphkiln.frontends.torch.tracing.fake_inputs import size_hint
from graphkiln.training.optimizers.optimizer_list import OptimizerList

_MAX_CAPTURES = 16  # of one step


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class SavedCaptures:
    """A capture is filed under those that came before it, since they decide which of its sizes are symbolic.

    So a warm step runs the same programs as a cold one, and gives the same bits.
    """

    def __init__(self, function: Callable[..., Any], optimizers: OptimizerList, dynamic: bool | None) -> None:
        self._function, self._optimizers, self._dynamic = function, weakref.ref(optimizers), dynamic
        self._history: list[str] = []
        self._resets = len(dynamo.resets)
        self._recording: tuple[dynamo_guards.TracedFrame, dict[str, Any]] | None = None
        self._captured: list[SavedFrame | None] = []  # by the running call

    def notice_reset(self) -> bool:
        """Whether `torch.compiler.reset` has dropped the captures since the last time that this was asked."""
        resets, self._resets = self._resets, len(dynamo.resets)
        if resets != self._resets:
            self._history.clear()
        return resets != self._resets

    def load(self, frame_locals: dict[str, Any], runner_for: Callable[[Any], Callable[..., Any]]) -> LoadedFrame | None:
        key = self._key(frame_locals)
        loaded = frames.load(key, self._function, frame_locals, runner_for) if key else None
        self._history += [loaded.saved.name] if loaded else []
        return loaded

    def forget(self, loaded: LoadedFrame) -> None:
        """Dynamo is about to capture the same again."""
        if self._history[-1:] == [loaded.saved.name]:
            self._history.pop()

    @contextmanager
    def saving(self, frame_locals: dict[str, Any]) -> Iterator[None]:
        """Surrounds a call in which Dynamo may capture the function. Only what has run to its end is saved."""
        key, frame, name = self._key(frame_locals), dynamo_guards.TracedFrame(), ""
        try:
            with ExitStack() as patches:
                with suppress(IncompatibleTorchError):
                    if key:
                        patches.enter_context(dynamo_guards.recording(frame))
                        patches.enter_context(patch_loading(lambda *arguments: _note_loading(frame, *arguments)))
                        self._recording = frame, frame_locals
                yield
            if key and self._captured and (saved := self._captured[0]) and frames.save(key, saved):
                name = saved.name
        finally:
            self._history += [name] * len(self._captured)
            self._recording, self._captured = None, []

    def note_capture(self, outline: Callable[[], Any]) -> None:
        """Call it just before a graph's first run. `outline` gives its record, or raises `NotPortable`."""
        recording, self._recording, self._captured = self._recording, None, [None]
        if recording:
            self._captured = [frames.described(recording[0], self._function, recording[1], outline)]

    def _key(self, frame_locals: dict[str, Any]) -> str | None:
        """The guards decide whether a capture holds. This only keeps those of other steps out of the way."""
        if len(self._history) >= _MAX_CAPTURES or not (optimizers := self._optimizers()):
            return None
        rounded = size_hint if self._dynamic and not self._history else int
        arguments = tree_leaves((frame_locals["args"], frame_locals["kwargs"]))
        shapes = _shapes(arguments, rounded), _shapes(optimizers.parameters(), int)
        with suppress(IncompatibleTorchError):
            return frames.key_for(self._history, self._dynamic, has_ranks(), name_of(frame_locals["loss_fn"]), shapes)
        return None


def _shapes(values: Sequence[Any], rounded: Callable[[int], int]) -> list[Any]:
    tensors = (value for value in values if isinstance(value, torch.Tensor) and is_plain(value) and not value.is_nested)
    return [([*map(rounded, tensor.shape)], tensor.dtype, dynamo_guards.size_marks(tensor)) for tensor in tensors]


def _note_loading(frame: dynamo_guards.TracedFrame, stock: Callable[..., None], variable: Any, codegen: Any) -> None:
    """A call was deferred because of the class of its owner, which has no guard."""
    frame.passed_on += filter(None, variable.held()[1:])
    stock(variable, codegen)
