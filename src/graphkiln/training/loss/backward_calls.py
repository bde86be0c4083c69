"""Detects a loss function that calls `backward` or scales the loss, which are the step's own job."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from graphkiln.compat.training_dynamo import patch_autograd_engine, patch_first_loss_scaling, patch_loss_scaling
from graphkiln.frontends.torch.reachability import reachable, reachable_modules
from graphkiln.ir.locations import captured

_OWN_PACKAGES = "torch", "graphkiln"


class NeedsEager(BaseException):
    """Ends a compiled attempt. The loss function's own handlers must not catch it."""


class LossWatch:
    """Compiled pieces cannot serve a loss that calls `backward`.

    A piece is one node of autograd's graph, so the backward pass of one of its results frees what the others need. And
    a hook that repeats the forward pass from the generator's saved state would draw other numbers than the piece did.
    """

    def __init__(self) -> None:
        self.backward_line: str | None = None  # of the latest such call
        self._is_active = self._is_compiled = False

    def run(self, function: Callable[[], Any], is_compiled: bool) -> Any:
        with (
            patch_autograd_engine(self._run_engine),
            patch_loss_scaling(self._refuse_scaling),
            # It shows the first use of a `scale` that was bound earlier, or that a subclass has replaced.
            patch_first_loss_scaling(self._refuse_scaling),
        ):
            try:  # A signal's handler that raises may keep a patch from being removed.
                self._is_active, self._is_compiled = True, is_compiled
                return function()
            finally:
                self._is_active = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_engine(
        self, stock: Callable[..., Any], roots: Any, seeds: Any, retains: bool, *rest: Any, **options: Any
    ) -> Any:
        if self._is_active and (line := _users_line()):
            if options["accumulate_grad"]:
                self.backward_line = captured(line)
                if self._is_compiled:
                    raise NeedsEager
            retains = retains or self._is_compiled  # For `torch.autograd.grad`, keeping the piece is enough.
        return stock(roots, seeds, retains, *rest, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_scaling(self, stock: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_active and scaler.is_enabled():
            raise RuntimeError(
                "loss_fn calls GradScaler.scale, but the step would apply the scaled gradients as they are. "
                "Return the loss unscaled, and give the scaler to train_step as grad_scaler."
            )
        return stock(scaler, *args, **kwargs)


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
    methods = defaultdict(list)
    for base in {base for kind in set(map(type, found)) for base in kind.__mro__}:
        for name, member in vars(base).items():
            methods[name].append(member)
    pending = [*found, *methods.pop("__call__", ()), *methods.pop("forward", ())]
    while pending:
        function = pending.pop()
        if type(function) is FunctionType and str(function.__module__).partition(".")[0] not in _OWN_PACKAGES:
            if "backward" in (names := _names_in(function.__code__)):
                return True
            pending += [method for name in names for method in methods.pop(name, ())]
    return False


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))
