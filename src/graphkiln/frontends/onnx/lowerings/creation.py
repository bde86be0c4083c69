"""Ops that make a tensor from sizes, attributes or random numbers."""

import functools
from typing import Any

import numpy as np

from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.registry import axis_in, constant_node, lowers, scalar
from graphkiln.frontends.onnx.reader import ELEMENT_TYPES, dtype_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.interpreter import Array
from graphkiln.ir.library import indexing, sampling
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Shape, Size, ceil_divide, maximum

_FLOAT = ELEMENT_TYPES[DType.F32]
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@lowers("Constant")
def _constant(context: Context, **given: Any) -> Any:
    """The importer itself takes a `value`, which may be a weight."""
    ((name, value),) = given.items()
    return constant_node(np.array(value, _CONSTANT_TYPES[name])) if name in _CONSTANT_TYPES else NotImplemented


@lowers("Shape")
def _shape(context: Context, x: Node, start: int = 0, end: int | None = None) -> Node:
    def make() -> Node:
        if all(isinstance(size, int) for size in sizes):
            return constant_node(np.array(sizes, np.int64))
        return ops.concat([ops.reshape(ops.size_value(size), [1]) for size in sizes], 0)

    sizes = x.shape[start:end]
    vector: Node = context.once(("Shape", sizes), make)
    return vector


@lowers("Size")
def _size(context: Context, x: Node) -> Node:
    return ops.size_value(x.numel)


@lowers("ConstantOfShape")
def _constant_of_shape(context: Context, shape: Node, value: Array | None = None) -> Node:
    element = ops.constant(0, DType.F32) if value is None else constant_node(value.reshape(()))
    return ops.broadcast(element, context.sizes(shape, "its shape"))


@lowers("Range", widens=True)
def _range(context: Context, start: Node, limit: Node, delta: Node, stash_type: int = _FLOAT) -> Node:
    start, limit, delta = map(scalar, (start, limit, delta))
    step = context.number(delta)
    context.check(delta.differs(0), ValueError, "the step of a Range is zero")
    if start.dtype.is_integer and step:
        bounds = ops.concat([ops.reshape(bound, [1]) for bound in (start, limit)], 0)
        first, stop = context.sizes(bounds, "its bounds", signed=True)
        count: Size = maximum(ceil_divide(stop - first if step > 0 else first - stop, abs(step)), 0)
    else:
        begin, end, stride = (ops.cast(bound, DType.F64) for bound in (start, limit, delta))
        steps = ops.elementwise("max", ops.elementwise("ceil", (end - begin) / stride), 0)
        (count,) = context.sizes(ops.cast(steps, DType.I64), "its length")
    positions = ops.cast(ops.iota([count]), start.dtype)
    scaled = positions if step == 1 else positions * delta
    return scaled if context.number(start) == 0 else start + scaled


@lowers("EyeLike")
def _eye(context: Context, x: Node, dtype: int | None = None, k: int = 0) -> Node:
    require(x.rank == 2, "it takes a matrix")
    on_diagonal = (ops.iota(x.shape, 1) - ops.iota(x.shape, 0)).equals(k)
    return ops.cast(on_diagonal, x.dtype if dtype is None else dtype_of(dtype))


@lowers("OneHot")
def _one_hot(context: Context, indices: Node, depth: Node, values: Node, axis: int = -1) -> Node:
    (count,) = context.sizes(ops.cast(depth, DType.I64), "its depth")
    axis = axis_in(indices.rank + 1, axis)
    before, after = indices.shape[:axis], indices.shape[axis:]
    wanted = indexing.from_the_end(ops.reshape(ops.cast(indices, DType.I64), (*before, 1, *after)), count)
    off, on = (scalar(ops.narrow(context.fit(values, [2]), 0, position, 1)) for position in (0, 1))
    return ops.select(ops.iota(with_axis(wanted.shape, axis, count), axis).equals(wanted), on, off)


def _random(is_normal: bool, context: Context, like: Node | None = None, **given: Any) -> Node:
    """ONNX leaves the generator to each runtime, so a `seed` repeats the numbers, but gives none in particular."""

    def draw(dtype: int = 0, shape: Shape = (), seed: float | None = None, **moments: float) -> Node:
        kind = dtype_of(dtype) if dtype else like.dtype if like else DType.F32
        shape, stream = like.shape if like else tuple(shape), context.new_stream(seed)
        if is_normal:
            values = sampling.normal(context.seed, shape, stream, stream + 1, kind)
            return ops.cast(values * moments.get("scale", 1) + moments.get("mean", 0), kind)
        low, high = moments.get("low", 0), moments.get("high", 1)
        return ops.cast(sampling.uniform(context.seed, shape, stream, kind) * (high - low) + low, kind)

    return draw(**given)


lowers("RandomNormal RandomNormalLike")(functools.partial(_random, True))
lowers("RandomUniform RandomUniformLike")(functools.partial(_random, False))


@lowers("Bernoulli")
def _bernoulli(context: Context, chance: Node, dtype: int = 0, seed: float | None = None) -> Node:
    draws = sampling.uniform(context.seed, chance.shape, context.new_stream(seed), chance.dtype.widened)
    return ops.cast(draws < ops.cast(chance, draws.dtype), dtype_of(dtype) if dtype else chance.dtype)


@lowers("Dropout", since=7, widens=True)
def _dropout(
    context: Context, x: Node, ratio: Node | float | None = None, training: Any = None, seed: int | None = None
) -> Any:
    if training is None or context.number(training) is False:
        return [x, ops.constant(1, DType.BOOL if context.version >= 10 else x.dtype, x.shape)]
    rate = ops.cast(scalar(ratio), x.dtype) if isinstance(ratio, Node) else ops.constant(0.5, x.dtype)
    rate = ops.select(scalar(training), rate, 0)
    kept = sampling.uniform(context.seed, x.shape, context.new_stream(seed), x.dtype) >= rate
    return [x * ops.select(kept, 1 / (1 - rate), 0), kept]
