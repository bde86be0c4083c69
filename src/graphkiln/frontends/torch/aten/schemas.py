"""Reads ATen operator schemas (mutated arguments, defaults, functional variants), and walks nested arguments."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphkiln.compat.operators import HigherOrderOperator, overload_name, schema_of

Overload = Any  # an `OpOverload`, or a higher-order op


def overload_named(name: str) -> Overload:
    """The op whose text is `name`, such as "aten.add.Tensor"."""
    return functools.reduce(getattr, name.split("."), torch.ops)


def _arguments(op: Overload) -> list[Any]:
    return [] if isinstance(op, HigherOrderOperator) else schema_of(op).arguments


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


@functools.cache
def written_names(op: Overload) -> tuple[str, ...]:
    return tuple(argument.name for argument in _arguments(op) if _is_written(argument))


def by_name(op: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in _arguments(op)), args, strict=False)), **kwargs}


@functools.cache
def positional_defaults(op: Overload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in _arguments(op) if not argument.kwarg_only)


@functools.cache
def integer_names(op: Overload) -> frozenset[str]:
    """The arguments that are integers or lists of them, such as sizes and offsets."""
    return frozenset(argument.name for argument in _arguments(op) if "int" in str(argument.type))


@functools.cache
def is_query(op: Overload) -> bool:
    """Whether the op only asks about metadata, or talks to the profiler."""
    returns = [str(result.type) for result in schema_of(op).returns]
    gives_no_tensor = bool(returns) and not any("Tensor" in kind for kind in returns)
    return bool(op.namespace == "profiler" or (op.namespace in ("aten", "prim") and gives_no_tensor))


@functools.cache
def functional_variant(op: Overload) -> Overload | None:
    """The op that returns what an in-place or `out=` op writes."""

    def inputs(variant: Overload) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in schema_of(variant).arguments if not a.is_out]

    if op.namespace != "aten" or len(written_names(op)) != 1:
        return None
    name = op.overloadpacket.__name__
    name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    variants = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((variant for variant in variants if not written_names(variant) and inputs(variant) == inputs(op)), None)


def view_behind_copy(op: Overload) -> Overload | None:
    """For an op such as `select_copy`, the view whose values it gives."""
    if torch.Tag.view_copy not in op.tags:
        return None
    if op is torch.ops.aten.view_copy.default:
        return torch.reshape
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_copy"))
    return getattr(packet, overload_name(op), None)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps over an op's arguments or results. Sequences become lists."""
    if isinstance(value, list) or type(value) in (tuple, torch.Size):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
