"""Runs PyTorch's control-flow ops as Python, so that autograd and dispatch modes see each op inside them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphkiln.compat.operators import cond_op, map_impl, scan_op, while_loop_op

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carries: Sequence[Any], fixed: Sequence[Any], **_: Any) -> Any:
    while condition(*carries, *fixed):
        carries = body(*carries, *fixed)
    return tuple(carry.clone() if isinstance(carry, torch.Tensor) else carry for carry in carries)


def _scan(body: Body, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any], **_: Any) -> Any:
    carries, rows = init, []
    for given in zip(*xs, strict=True):
        results = body(*carries, *given, *additional_inputs)
        carries = results[: len(init)]
        rows.append(results[len(init) :])
    return [*carries, *map(torch.stack, zip(*rows, strict=True))]


def _map(body: Body, xs: Sequence[Any], fixed: Sequence[Any], **_: Any) -> Any:
    return _scan(body, (), xs, fixed)


_PLAIN: dict[Any, Body] = {cond_op: _cond, while_loop_op: _while_loop, scan_op: _scan, map_impl: _map}


class PlainControl(TorchFunctionMode):
    """A function mode in which `cond`, `while_loop`, `scan` and `map` are Python branches and loops."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _PLAIN:
            return function(*args, **kwargs or {})
        with self:
            return _PLAIN[function](*args, **kwargs or {})
