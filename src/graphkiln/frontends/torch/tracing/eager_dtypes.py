"""Gives fake results the dtypes of eager's.

Fake kernels are written apart from the real ones. They go wrong where an op mixes dtypes, as `huber_loss` can, and
where data decides a shape, as in PyTorch 2.11's `unique`. There the real kernel is asked, on tensors of one element.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphkiln.compat.dispatch import (
    FakeTensorMode,
    autocast_disabled,
    modes_disabled,
    no_python_dispatcher,
    wrap_fake_dispatch,
)
from graphkiln.compat.operators import OpOverload, schema_of
from graphkiln.compat.pytrees import tree_flatten, tree_unflatten
from graphkiln.frontends.torch.aten.schemas import Overload, by_name, leaves, map_leaves, tensors_in


class _Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def give_eager_dtypes(mode: FakeTensorMode) -> None:
    """Changes this mode for good, so it must belong to one trace."""

    def corrected(dispatch: Callable[..., Any], op: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = dispatch(op, types, args, kwargs)
        if not _is_doubtful(op, args, kwargs or {}, result):
            return result
        fakes, structure = tree_flatten(result)
        named = map_leaves(_miniature, by_name(op, args, kwargs or {}))
        arguments = tuple((name, _frozen(value)) for name, value in named.items())
        dtypes = _real_dtypes(op, arguments, torch.get_default_dtype())
        if len(dtypes) != len(fakes):
            return result
        with mode:
            return tree_unflatten(list(map(_with_dtype, fakes, dtypes)), structure)

    wrap_fake_dispatch(mode, corrected)


@functools.cache
def _can_be_asked(op: Overload) -> bool:
    """Whether it makes new tensors, and can run without drawing from the user's generator."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    schema = schema_of(op)
    makes_tensors = bool(schema.returns) and all("Tensor" in str(x.type) and not x.alias_info for x in schema.returns)
    return makes_tensors and (torch.Tag.nondeterministic_seeded not in op.tags or bool(_without_draws(op)))


def _without_draws(op: Overload) -> dict[str, Any]:
    """The arguments that keep a random op away from the user's generator."""
    choices = {"generator": torch.Generator(), "dropout_p": 0.0}
    return {argument.name: choices[argument.name] for argument in schema_of(op).arguments if argument.name in choices}


def _is_doubtful(op: Overload, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if not _can_be_asked(op) or kwargs.get("dtype") or kwargs.get("device"):
        return False
    tensors = tensors_in((args, kwargs))
    if not tensors or any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.Tag.pointwise in op.tags:
        return len(dtypes) > 1
    if torch.Tag.dynamic_output_shape in op.tags:
        return True
    # Other kernels may take integers for addresses without a check, as LAPACK does with pivots.
    made = {leaf.dtype for leaf in leaves(result) if leaf is not None and leaf.is_floating_point()}
    return all(dtype.is_floating_point for dtype in dtypes) and len(dtypes | made) > 1


def _miniature(value: Any) -> Any:
    """No dtype depends on the value of a size, an axis or a count."""
    if isinstance(value, torch.Tensor):
        return _Operand(value.dtype, tuple(map(_miniature, value.shape)))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.pytype(1)
    return min(value, 1) if type(value) is int else value


def _frozen(value: Any) -> Any:
    """A cache key, in which 1, 1.0 and True differ."""
    return (list, tuple(map(_frozen, value))) if isinstance(value, list) else (type(value), value)


def _made(kind: type, value: Any) -> Any:
    if kind is list:
        return [_made(*item) for item in value]
    return torch.zeros(value.shape, dtype=value.dtype, device="cpu") if kind is _Operand else value


@functools.lru_cache(maxsize=4096)
def _real_dtypes(op: Overload, arguments: tuple[tuple[str, Any], ...], default: torch.dtype) -> list[Any]:
    """Empty if the kernel refuses such operands. The answer can depend on the `default` dtype."""
    with modes_disabled(), no_python_dispatcher(), autocast_disabled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        named = {name: _made(*frozen) for name, frozen in arguments} | _without_draws(op)
        try:
            return [getattr(result, "dtype", None) for result in leaves(op(**named))]
        except (RuntimeError, IndexError, ValueError, TypeError):
            return []


def _with_dtype(fake: Any, dtype: torch.dtype | None) -> Any:
    if fake is None or dtype is None or fake.dtype is dtype:
        return fake
    if not fake.is_cpu and dtype.is_floating_point:
        return fake  # A GPU's kernel may keep its statistics wider than the CPU's.
    return torch.empty_strided(fake.shape, fake.stride(), dtype=dtype, device=fake.device)
