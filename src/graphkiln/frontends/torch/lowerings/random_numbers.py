"""Random number ops. Each draws from a separate stream, which derives from the call's one seed."""

import math
from typing import Any

import torch

from graphkiln.frontends.torch.aten import custom_ops  # noqa: F401
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES
from graphkiln.frontends.torch.lowerings.registry import Context, Number, Operand, as_node, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import sampling, sorting
from graphkiln.ir.symbolic import Size, at_most


@lowers("graphkiln.seed")
def _seed(context: Context) -> Node:
    # A trace may run several prepared graphs, whose streams are numbered alike.
    stream = context.new_stream()
    if stream == 0:
        return context.seed
    return context.seed ^ ops.bitcast(sampling.wide_bits(context.seed, (), stream), DType.I64)


@lowers("graphkiln.dropout")
def _dropout(context: Context, x: Node, rate: float, seed: Node, stream: int) -> Node:
    return sampling.dropout(wide(x), seed, stream, rate)


@lowers("graphkiln.dropout_backward")
def _dropout_backward(context: Context, grad: Node, rate: float, seed: Node, stream: int) -> Node:
    # Without the marker, CSE would keep forward's mask in memory until here.
    return _dropout(context, grad, rate, ops.recompute(seed, grad), stream)


@lowers("native_dropout")
def _native_dropout(context: Context, x: Node, rate: float, training: bool | None) -> tuple[Node, Node]:
    rate, stream = 0 if training is False else rate, context.new_stream()
    kept = sampling.bernoulli(context.seed, x.shape, stream, 1 - rate)
    return _dropout(context, x, rate, context.seed, stream), kept


def _unit(context: Context, dtype: DType) -> Node:
    return sampling.uniform(context.seed, context.shape, context.new_stream(), dtype)


@lowers("rand.default rand_like.default")
def _rand(context: Context, *_: Any) -> Node:
    return _unit(context, context.dtype)


@lowers("uniform.default")
def _uniform(context: Context, _: Node, low: float, high: float, generator: Any = None) -> Any:
    if generator or low > high:
        return NotImplemented
    values = wide(ops.cast(_rand(context) * (high - low) + low, context.dtype))
    return ops.select(values >= context.dtype.scalar(high), low, values)  # Rounding can reach the end.


@lowers("randn.default randn_like.default")
def _randn(context: Context, *_: Any) -> Node:
    return sampling.normal(context.seed, context.shape, context.new_stream(), context.new_stream(), context.dtype)


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def _normal(context: Context, mean: Operand, deviation: Operand, *_: Any, generator: Any = None) -> Any:
    if generator:
        return NotImplemented
    mean, deviation = (context.operand(operand, context.dtype.widened) for operand in (mean, deviation))
    context.effects.check(deviation >= 0, RuntimeError, "normal expects std >= 0.0")
    return _randn(context) * deviation + mean


@lowers("normal_functional")
def _normal_like(context: Context, _: Node, *moments: Operand, generator: Any = None) -> Any:
    return _normal(context, *moments, generator=generator)


@lowers("normal_.default")
def _normal_in_place(context: Context, *args: Any, generator: Any = None) -> Any:
    if generator:
        return NotImplemented
    context.writes[0] = _normal_like(context, *args)
    return None


@lowers("exponential.default")
def _exponential(context: Context, _: Node, rate: float, generator: Any = None) -> Any:
    """PyTorch's decomposition takes the logarithm of a uniform draw, which may be zero."""
    if generator or not (context.dtype.is_float and rate > 0):
        return NotImplemented
    return sampling.exponential(context.seed, context.shape, context.new_stream(), context.dtype) * (1 / rate)


@lowers("geometric.default")
def _geometric(context: Context, _: Node, probability: float, generator: Any = None) -> Any:
    if generator or not 0 < probability < 1:
        return NotImplemented
    wait = sampling.exponential(context.seed, context.shape, context.new_stream(), DType.F64)
    return ops.elementwise("ceil", wait / -math.log1p(-probability))


@lowers("cauchy.default")
def _cauchy(context: Context, _: Node, median: float, sigma: float, generator: Any = None) -> Any:
    if generator or not (context.dtype.is_float and sigma > 0):
        return NotImplemented
    return sampling.cauchy(context.seed, context.shape, context.new_stream(), context.dtype) * sigma + median


def _gamma(context: Context, concentration: Node, dtype: DType) -> Node:
    """As in eager, no draw is zero."""
    draws = sampling.gamma(context.seed, ops.cast(concentration, dtype), context.new_stream)
    return ops.elementwise("max", draws, torch.finfo(TORCH_DTYPES[dtype]).tiny)


@lowers("_standard_gamma")
def _standard_gamma(context: Context, concentration: Node, generator: Any = None) -> Any:
    if generator or not context.dtype.is_float or context.dtype.is_half:
        return NotImplemented
    return _gamma(context, concentration, context.dtype)


@lowers("_sample_dirichlet")
def _dirichlet(context: Context, concentration: Node, generator: Any = None) -> Any:
    if generator or not context.dtype.is_float or context.dtype.is_half or not concentration.rank:
        return NotImplemented
    draws, limits = _gamma(context, concentration, DType.F64), torch.finfo(TORCH_DTYPES[context.dtype])
    shares = ops.cast(draws / ops.reduce("add", draws, [-1], keep_axes=True), context.dtype)
    return ops.elementwise("min", ops.elementwise("max", shares, limits.tiny), 1 - limits.eps / 2)


@lowers("randint.low")
def _randint(context: Context, low: Number, high: Number, *_: Any) -> Any:
    if context.dtype is not DType.I64 and not all(_is_held(bound, context.dtype) for bound in (low, high)):
        return NotImplemented
    start, end = as_node(low, DType.I64), as_node(high, DType.I64)
    context.effects.check(start < end, RuntimeError, "random_ expects 'from' to be less than 'to'")
    return sampling.integers(context.seed, context.shape, context.new_stream(), start, end)


def _is_held(bound: Number, dtype: DType) -> bool:
    return isinstance(bound, int) and (dtype.scalar(bound) == bound or bound == dtype.highest + 1)


@lowers("randint.default")
def _randint_from_zero(context: Context, high: Number, *_: Any) -> Any:
    return _randint(context, 0, high)


@lowers("randint_like.default randint_like.low_dtype")
def _randint_like(context: Context, _: Node, *bounds: Number) -> Any:
    return _randint(context, *(0, *bounds)[-2:])


@lowers("bernoulli.default bernoulli.p bernoulli.Tensor")
def _bernoulli(context: Context, x: Node, probability: Node | float | None = None, generator: Any = None) -> Any:
    probability = x if probability is None else probability
    if generator or not (isinstance(probability, Node) or 0 <= probability <= 1):
        return NotImplemented
    if not isinstance(probability, Node):
        return sampling.bernoulli(context.seed, context.shape, context.new_stream(), probability)
    probability = context.operand(probability, probability.dtype)
    valid = (probability >= 0) & (probability <= 1)
    context.effects.check(valid, RuntimeError, "bernoulli expects probabilities in [0, 1]")
    return _unit(context, probability.dtype) < probability


@lowers("multinomial.default")
def _multinomial(context: Context, x: Node, count: Size, replaces: bool, generator: Any = None) -> Any:
    length, draws_again = x.shape[-1], replaces and count != 1
    fits = draws_again or at_most(count, length)
    if generator or not (fits and x.dtype.is_float and at_most(1, count) and at_most(1, length)):
        return NotImplemented
    x = ops.cast(x, DType.F64)
    is_valid = (x >= 0) & (x < math.inf) & (ops.reduce("add", x, [-1], keep_axes=True) > 0)
    context.effects.check(is_valid, RuntimeError, "multinomial takes finite probabilities >= 0 whose sum is not 0")
    if draws_again:
        unit = _unit(context, DType.F64)
        totals = ops.scan("add", x, -1)
        reached = (1 - unit) * ops.narrow(totals, -1, length - 1, 1)
        return sorting.insertion_points(context.effects, totals, reached, after_equals=False)
    # Each choice waits an exponential time, at its own rate, and the first to come are drawn.
    waits = sampling.exponential(context.seed, x.shape, context.new_stream(), DType.F64)
    return sorting.sorting_order(context.effects, x / waits, descending=True, count=count)
