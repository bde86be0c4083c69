"""Replacements for the ops that PyTorch traces with other checks, shapes or strides than its eager kernels have."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.nn import functional

from graphkiln.compat.dispatch import FakeTensor
from graphkiln.compat.operators import schema_of
from graphkiln.compat.tensors import suggest_memory_format
from graphkiln.frontends.torch.aten import upsampling
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.tracing import foreach, masks

aten = torch.ops.aten
_EXPORTED_UPSAMPLES = {getattr(aten, name).vec: mode for (mode, _), name in upsampling.ATEN_NAMES.items()}
_FOLDED = operator.add, operator.sub, operator.mul, operator.iadd, operator.isub, operator.imul


def one_hot(input: torch.Tensor, num_classes: int = -1) -> Any:
    """The traced form gives a row of zeros for a label that is out of range."""
    aten._assert_async.msg((input >= 0).all(), "Class values must be non-negative.")
    if not (isinstance(num_classes, int) and num_classes == -1):
        aten._assert_async.msg((input < num_classes).all(), "Class values must be smaller than num_classes.")
    return functional.one_hot(input, num_classes)


def multilabel_margin_loss(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The traced form gives a batch axis to a sample that has none."""
    loss = functional.multilabel_margin_loss(input, *args, **kwargs)
    return loss if input.ndim > 1 else loss.reshape(())


def _interpolation(op: Any, mode: str) -> Callable[..., Any]:
    def interpolate(input: torch.Tensor, size: Any, *options: Any) -> Any:
        """`torch.export` gives ATen's op, whose traced form is gathers."""
        if input.dtype is (torch.float64 if "nearest" in mode else torch.uint8):
            return op(input, size, *options)  # Ours has no generated code for these, so it could not be saved.
        *aligned, scale_factor = options
        return upsampling.interpolate(input, size, scale_factor, mode, *aligned)

    return interpolate


# For the functions in Dynamo's graph that would be taken apart before any ATen op is seen.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.masked_select: masks.masked_select,  # PyTorch cannot trace its own gradient.
    "masked_select": masks.masked_select,
    functional.one_hot: one_hot,
    aten.one_hot.default: one_hot,
    functional.multilabel_margin_loss: multilabel_margin_loss,
    functional.interpolate: upsampling.interpolate,
    functional.upsample: upsampling.interpolate,
    functional.upsample_nearest: upsampling.interpolate,
    **{op: _interpolation(op, mode) for op, mode in _EXPORTED_UPSAMPLES.items()},
}


def correct(graph: fx.Graph) -> None:
    if any("dual" in getattr(node.target, "__name__", "") for node in graph.nodes):
        return  # graphkiln's own ops have no forward-mode derivative.
    for node in list(graph.nodes):
        stand_in = _FUNCTIONS.get(node.target) if node.op in ("call_function", "call_method") else None
        if stand_in and type(example_of(node)) is FakeTensor and "out" not in node.kwargs:
            if stand_in is masks.masked_select:
                _drop_false_bound(node)
            node.op, node.target = "call_function", stand_in
        elif node.target in _FOLDED and any(user.target in _FOLDED for user in node.users):
            _keep_rounding(node)


def _keep_rounding(node: fx.Node) -> None:
    """SymPy makes `n * 0.1 * 3` into `n * 0.30000000000000004`. It leaves a division by one as it is."""
    if isinstance(example := example_of(node), torch.SymFloat) and not free_unbacked_symbols(example):
        with node.graph.inserting_after(node):
            rounded = node.graph.call_function(operator.truediv, (node, 1.0))
        rounded.meta = dict(node.meta)
        node.replace_all_uses_with(rounded, lambda user: user.target in _FOLDED)


def _drop_false_bound(selection: fx.Node) -> None:
    """PyTorch asserts that no more is selected than the operand holds, though a mask can broadcast it."""
    given = dict(zip(("input", "mask"), selection.args, strict=False)) | selection.kwargs
    x, mask = (example_of(cast(fx.Node, given[name])) for name in ("input", "mask"))
    if not statically_known_true(x.ndim == mask.ndim and sym_eq(x.shape, mask.shape)):
        bound = f"expression {example_of(selection).shape[0]} <= {x.numel()} "
        for node in selection.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            if bound in node.args[1]:
                selection.graph.erase_node(node)


def _max_unpool(x: torch.Tensor, positions: torch.Tensor, sizes: Any) -> Any:
    """Eager keeps the channels last."""
    if x.ndim != 4 or suggest_memory_format(x) is not torch.channels_last:
        return NotImplemented
    return aten.max_unpool2d(x.clone(memory_format=torch.contiguous_format), positions, sizes).contiguous(
        memory_format=torch.channels_last
    )


def _unique_slices(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager makes the axis outermost in memory."""
    named = dict(zip((argument.name for argument in schema_of(op).arguments[1:]), args, strict=False)) | kwargs
    if not (dim := named.get("dim")):
        return NotImplemented
    values, *rest = op(x.movedim(dim, 0), **named | {"dim": 0})
    return values.movedim(0, dim), *rest


# For ATen ops. Each gives NotImplemented if the op can stay as it is.
OPS: dict[Any, Callable[..., Any]] = {
    **masks.WITHOUT_MASKS,
    **foreach.ONE_BY_ONE,
    aten.max_unpool2d.default: _max_unpool,
    **{op: functools.partial(_unique_slices, op) for op in (aten.unique_dim.default, aten.unique_consecutive.default)},
}
