"""Attention: graphkiln's own op, and PyTorch's CPU flash attention."""

from typing import Any

from graphkiln.frontends.torch.aten import custom_ops  # noqa: F401
from graphkiln.frontends.torch.lowerings.registry import Context, fit, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic
from graphkiln.ir.library.attention import Options, attention, attention_backward
from graphkiln.ir.library.masks import hides_later_keys


def _operands(query: Node, key: Node, value: Node) -> tuple[Node, Node, Node]:
    """Widened, and with one form for each size."""
    key = ops.reshape(key, (query.shape[0], *key.shape[1:3], query.shape[3]))
    return wide(query), wide(key), wide(ops.reshape(value, (*key.shape[:3], value.shape[3])))


def _mask_and_scale(query: Node, key: Node, mask: Node | None, scale: float | None) -> tuple[Node | None, Node]:
    dtype, features = query.dtype.widened, query.shape[3]
    if mask:
        mask = fit(mask if mask.dtype is DType.BOOL else ops.cast(mask, dtype), (*query.shape[:3], key.shape[2]))
    if scale is None and isinstance(features, int) and features:
        scale = features**-0.5
    if scale is None:
        return mask, arithmetic.rsqrt(arithmetic.size_as(features, dtype))
    return mask, ops.constant(scale, dtype)


def _options(mask: Node | None, *given: Any) -> Options:
    return Options(*given)._replace(mask_is_causal=bool(mask and hides_later_keys(mask)))


@lowers("graphkiln.attention")
def _attention(
    context: Context, query: Node, key: Node, value: Node, mask: Any, seed: Any, scale: Any, *options: Any
) -> tuple[Node, Node, Node]:
    mask, scale = _mask_and_scale(query, key, mask, scale)
    return attention(*_operands(query, key, value), mask, scale, seed, _options(mask, *options[:3]))


@lowers("graphkiln.attention_backward")
def _attention_backward(context: Context, grad: Node, output: Node, shift: Node, factor: Node, *rest: Any) -> Any:
    query, key, value, mask, seed, scale, *options = rest
    grad, output = (fit(wide(x), (*query.shape[:3], value.shape[3])) for x in (grad, output))
    mask, scale = _mask_and_scale(query, key, mask, scale)
    operands = _operands(query, key, value)
    return attention_backward(grad, *operands, output, shift, factor, mask, scale, seed, _options(mask, *options))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(context: Context, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    query, key, value, dropout_rate, causal = args
    if dropout_rate:
        return NotImplemented  # Eager raises.
    output, shift, factor = _attention(context, query, key, value, attn_mask, None, scale, causal)
    log_sum_exp = ops.select(factor.equals(0), 0, shift - ops.elementwise("log", factor))
    return output, ops.reshape(log_sum_exp, query.shape[:3])


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_attention_backward(context: Context, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    grad, query, key, value, output, log_sum_exp, _, causal = args
    shift, factor = ops.reshape(log_sum_exp, (*query.shape[:3], 1)), ops.constant(1, log_sum_exp.dtype)
    return _attention_backward(context, grad, output, shift, factor, query, key, value, attn_mask, None, scale, causal)
