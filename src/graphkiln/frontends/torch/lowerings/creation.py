"""Factory ops, which make a tensor from numbers alone."""

from typing import Any

import numpy as np
import torch

from graphkiln.frontends.torch.lowerings.registry import Context, Number, Operand, as_node, lowers, overflows
from graphkiln.ir import DType, Node, ops


@lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided prims.empty_strided")
@lowers("zeros zeros_like new_zeros zero _efficientzerotensor")
def _zeros(context: Context, *_: Any, **__: Any) -> None:
    return None


@lowers("ones ones_like new_ones")
def _ones(context: Context, *_: Any) -> Node:
    return ops.constant(1, context.dtype)


@lowers("full.default full_like new_full fill scalar_tensor")
def _full(context: Context, *args: Operand) -> Any:
    if overflows(args[-1], context.dtype):
        return NotImplemented
    is_unchecked = context.dtype.is_half and context.result.numel == 1  # Eager has a shortcut for one element.
    return (as_node if is_unchecked else context.stored)(args[-1], context.dtype)


@lowers("arange.start arange.start_step")
def _arange(context: Context, start: Number, _: Any, step: Number = 1) -> Node:
    exact = DType.F64 if context.dtype.is_float else DType.I64
    positions = ops.cast(ops.iota(context.shape), exact)
    return positions if (start, step) == (0, 1) else positions * as_node(step, exact) + as_node(start, exact)


@lowers("arange.default prims.iota")
def _count_up(context: Context, end: Number, start: Number = 0, step: Number = 1, **_: Any) -> Node:
    return _arange(context, start, end, step)


@lowers("lift_fresh_copy")
def _literal(context: Context, data: Node | torch.Tensor) -> Node:
    if isinstance(data, Node):
        return data
    if data.numel() <= 1:
        return ops.constant(data.item() if data.numel() else 0, context.dtype)
    raw = data.cpu().contiguous().view(torch.uint8).numpy()
    return ops.literal(np.frombuffer(raw, context.dtype.numpy).reshape(data.shape))
