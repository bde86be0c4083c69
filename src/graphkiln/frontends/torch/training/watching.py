"""Watches a loss function that PyTorch runs for calls that are the step's own job: `backward` and loss scaling."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch._dynamo import trace_rules

from graphkiln.compat.patches import patched
from graphkiln.frontends.torch.training.reach import reachable, reachable_modules
from graphkiln.ir.sources import captured

_OWN_PACKAGES = "torch", "graphkiln"
trace_rules.add(patched.__module__)  # These patches stand in the way of code that Dynamo is compiling.


class NeedsEager(BaseException):
    """Ends a compiled attempt. The loss function's own handlers must not catch it."""


class BackwardWatch:
    """Compiled pieces cannot serve a loss that calls `backward`.

    A piece is one node of autograd's graph, so the backward pass of one of its results frees what the others need. And
    a hook that repeats the forward pass from the generator's saved state would draw other numbers than the piece did.
    """

    def __init__(self) -> None:
        self.line: str | None = None  # of the latest such call
        self._is_compiled = False

    @contextmanager
    def watching(self, is_compiled: bool) -> Iterator[None]:
        self._is_compiled = is_compiled
        with (
            patched(torch.autograd, "_engine_run_backward", self._run_engine),
            patched(torch.amp.GradScaler, "scale", _refuse_scaling),
        ):
            yield

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_engine(
        self, stock: Callable[..., Any], roots: Any, seeds: Any, retains: bool, *rest: Any, **options: Any
    ) -> Any:
        if line := _users_line():
            if options["accumulate_grad"]:
                self.line = captured(line)
                if self._is_compiled:
                    raise NeedsEager
            retains = retains or self._is_compiled  # For `torch.autograd.grad`, keeping the piece is enough.
        return stock(roots, seeds, retains, *rest, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_scaling(stock: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    if scaler.is_enabled():
        raise RuntimeError(
            "loss_fn calls GradScaler.scale, but the step would apply the scaled gradients as they are. "
            "Return the loss unscaled. Autocast to bfloat16 needs no scaler."
        )
    return stock(scaler, outputs)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _users_line() -> str | None:
    """Where the caller's code has called into PyTorch. None if graphkiln has, to differentiate or to trace."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals is not vars(torch.autograd):
        frame = frame.f_back
    while frame and _package_of(frame) == "torch":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame and _package_of(frame) != "graphkiln" else None


def mentions_backward(loss_fn: Callable[..., Any]) -> bool:
    """A guess, which spares such a loss function an attempt whose Python side effects would then be repeated."""
    found = [*reachable(loss_fn), *reachable_modules(loss_fn)]
    classes = {base for kind in set(map(type, found)) for base in kind.__mro__}
    functions = filter(inspect.isfunction, [*found, *(member for kind in classes for member in vars(kind).values())])
    return any(
        _names_backward(function.__code__)
        for function in functions
        if str(function.__module__).partition(".")[0] not in _OWN_PACKAGES
    )


def _names_backward(code: CodeType) -> bool:
    return "backward" in code.co_names or any(map(_names_backward, filter(inspect.iscode, code.co_consts)))
