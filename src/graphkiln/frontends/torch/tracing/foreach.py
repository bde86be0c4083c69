"""Takes PyTorch's `foreach` ops apart into one call for each tensor, as optimizers and weight averaging use them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]
_PREFIX = "_foreach_"
_WITH_VALUE = "addcmul", "addcdiv"
_BOUNDS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # These take numbers as well as tensors.


def calls_for_each(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Call] | None:
    """None unless `name` is that of a `foreach` function with a method of the same meaning."""
    if not name.startswith(_PREFIX):
        return None
    base, in_place = name.removeprefix(_PREFIX).removesuffix("_"), "_" * name.endswith("_")
    special: dict[str, Any] = {"norm": torch.linalg.vector_norm, "pow": torch.pow}
    function = special.get(base + in_place) or getattr(torch.Tensor, _BOUNDS.get(base, base) + in_place, None)
    lengths = {len(argument) for argument in args if isinstance(argument, list | tuple)}
    if function is None or len(lengths) != 1:
        return None
    if base in _WITH_VALUE:
        args, kwargs = args[:3], dict(zip(["value"], (*args[3:], *kwargs.values()), strict=False))
        if any(isinstance(value, torch.Tensor) for value in kwargs.values()):
            return None

    def item(argument: Any, position: int) -> Any:
        return argument[position] if isinstance(argument, list | tuple) else argument

    return [
        (function, [item(x, position) for x in args], {key: item(x, position) for key, x in kwargs.items()})
        for position in range(lengths.pop())
    ]


def _in_turn(name: str, *args: Any, **kwargs: Any) -> Any:
    if not (calls := calls_for_each(name, args, kwargs)):
        return NotImplemented
    results = [function(*operands, **options) for function, operands, options in calls]
    return None if name.endswith("_") else results


# For ATen ops. Each gives NotImplemented if the op can stay as it is.
ONE_BY_ONE: dict[Any, Callable[..., Any]] = {
    getattr(packet, overload): functools.partial(_in_turn, name)
    for name in vars(torch)
    if name.startswith(_PREFIX) and (packet := getattr(torch.ops.aten, name, None))
    for overload in packet.overloads()
    if not overload.endswith("out")
}
