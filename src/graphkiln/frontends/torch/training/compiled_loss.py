"""A loss function under `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import config

from graphkiln.compat.patches import configured
from graphkiln.frontends.torch.backend import CompiledParts, compile_graph, compiled_parts
from graphkiln.frontends.torch.training.capture import fresh_copy, guarded_settings


def _call(loss_fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return loss_fn(*args, **kwargs)


class CompiledLoss:
    def __init__(self, loss_fn: Callable[..., Any], target: str | None) -> None:
        self._loss_fn, options = loss_fn, {"target": target} if target else None
        self._compiled = torch.compile(fresh_copy(_call), backend=compile_graph, options=options)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with configured(config, guarded_settings()):
            return self._compiled(self._loss_fn, args, kwargs)

    def parts(self) -> CompiledParts:
        return compiled_parts(self._compiled)
