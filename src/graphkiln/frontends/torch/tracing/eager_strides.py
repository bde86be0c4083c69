"""Gives a fake result the strides of eager's, for the ops whose fake kernels only guess them.

Strides decide whether a later `reshape` copies, and so what a later write changes. The real kernel is asked, on tiny
tensors that are laid out like the operands.
"""

import bisect
from typing import Any

import torch

from graphkiln.compat.dispatch import modes_disabled
from graphkiln.compat.operators import schema_of
from graphkiln.compat.pytrees import tree_map
from graphkiln.compat.tensors import suggest_memory_format
from graphkiln.frontends.torch.aten.schemas import Overload, map_leaves, tensors_in
from graphkiln.frontends.torch.lowerings.registry import overloads_named
from graphkiln.frontends.torch.tracing.fake_inputs import example_size

_GUESSED = frozenset(
    overloads_named(
        "index.Tensor index_fill log_sigmoid_forward floor_divide native_batch_norm _native_batch_norm_legit "
        "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional"
    )
)


def call_fake(op: Overload, args: Any, kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    if op is torch.ops.aten.native_group_norm.default and args[0].is_cpu:  # PyTorch 2.14 forgets channels-last.
        return torch.empty_like(result[0], memory_format=suggest_memory_format(args[0])), *result[1:]
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ()) and not schema_of(op).is_mutable
    if op not in _GUESSED and not is_pointwise:
        return result
    tensors = tensors_in(args)
    if op not in _GUESSED and not _has_open_order(op, tensors):
        return result
    if not all(x.is_cpu for x in tensors):
        return result
    has_ties = any(map(_has_equal_strides, tensors))
    if not has_ties and all(axis_order(x) == list(range(x.ndim)) for x in tensors):
        return result
    # PyTorch orders axes of equal strides by their sizes, so those must keep their order too.
    kept = sorted({example_size(size) for x in tensors for size in x.shape} - {0, 1}) if has_ties else []
    small = map_leaves(lambda x: _Miniature(x, kept) if isinstance(x, torch.Tensor) else x, [args, kwargs])
    with modes_disabled():
        small_args, small_kwargs = map_leaves(_made, small)
        real = op(*small_args, **small_kwargs)
    return tree_map(_laid_out_as, result, real)


def _has_open_order(op: Overload, tensors: list[torch.Tensor]) -> bool:
    """Whether an operand is broadcast or has an axis of size one, whose stride can decide a later memory format.

    A user's kernel may have effects, so it is run only for operands that are expanded already.
    """
    shapes = {tuple(map(example_size, tensor.shape)) for tensor in tensors}
    is_open = len(shapes) > 1 or any(1 in shape for shape in shapes)
    return (is_open and op.namespace == "aten") or (len(tensors) > 1 and any(map(_is_expanded, tensors)))


def _is_expanded(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and 0 in map(example_size, x.stride())


def _has_equal_strides(x: torch.Tensor) -> bool:
    """Whether two axes take the same step, as in overlapping windows."""
    steps = [example_size(x.stride(axis)) for axis in range(x.ndim) if example_size(x.shape[axis]) > 1]
    return any(step and steps.count(step) > 1 for step in steps)


def axis_order(x: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(x.ndim), key=lambda axis: (-example_size(x.stride(axis)), example_size(x.shape[axis]) == 1))


class _Miniature:
    """The layout of a tiny tensor with the same axis order, gaps and broadcasts.

    An axis has at most two elements, and one more for each of `ordered_sizes` that its size exceeds.
    """

    def __init__(self, x: torch.Tensor, ordered_sizes: list[int]) -> None:
        sizes, self.dtype = list(map(example_size, x.shape)), x.dtype
        self.shape = [min(max(size, 1), 2) + bisect.bisect_left(ordered_sizes, size) for size in sizes]
        self.strides = [0] * x.ndim
        step = dense_step = 1
        small_strides: dict[int, int] = {}
        for axis in reversed(axis_order(x)):
            if stride := example_size(x.stride(axis)):
                step += stride > dense_step
                is_tied = ordered_sizes and sizes[axis] > 1
                self.strides[axis] = small_strides.setdefault(stride, step) if is_tied else step
                step, dense_step = step * self.shape[axis], stride * sizes[axis]


def _made(value: Any) -> Any:
    if not isinstance(value, _Miniature):
        return 1 if isinstance(value, torch.SymInt | torch.SymFloat) else value
    memory = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="cpu")
    # -1 is both an index into any axis and a divisor.
    return memory.fill_(-1 if value.dtype.is_signed else 1)


def _laid_out_as(fake: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if fake.ndim != real.ndim or axis_order(fake) == axis_order(real):
        return fake
    return torch.empty_permuted(fake.shape, axis_order(real), dtype=fake.dtype, device=fake.device)
