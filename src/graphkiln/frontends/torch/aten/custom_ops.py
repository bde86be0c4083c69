"""PyTorch ops for dropout and attention that take an explicit seed, so that backward needs no saved mask."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from graphkiln.frontends.torch.aten.devices import draw_seed
from graphkiln.frontends.torch.aten.layouts import DEVICE_TYPES
from graphkiln.frontends.torch.aten.schemas import Overload

_library = torch.library.Library("graphkiln", "DEF")
_defined: list[Overload] = []
_ATTENTION_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float? scale, bool causal, float rate, "
    "int stream"
)


def define(schema: str, fake: Any) -> Overload:
    """Declares an op whose only kernel is its lowering, compiled."""
    name = _library.define(schema)
    torch.library.register_fake(f"graphkiln::{name}", fake, lib=_library)
    _defined.append(op := getattr(torch.ops.graphkiln, name).default)
    return op


def register_kernels(run: Callable[..., Any]) -> None:
    """Has `run(op, *args)` run each op from `define` when it is called on real tensors."""
    for op, device_type in itertools.product(_defined, DEVICE_TYPES):
        _library.impl(op, functools.partial(run, op), device_type.upper())


def _fake_dropout(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _fake_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    output = torch.empty_permuted((*query.shape[:3], value.shape[3]), rest[-1], dtype=query.dtype, device=query.device)
    dtype = torch.promote_types(query.dtype, torch.float32)
    return output, *(query.new_empty((*query.shape[:3], 1), dtype=dtype) for _ in range(2))


def _fake_attention_backward(*args: Any) -> Any:
    return tuple(torch.empty_like(operand) for operand in args[4:7])


_library.define("seed() -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_library.impl("seed", draw_seed, "CompositeExplicitAutograd")
torch.library.register_fake("graphkiln::seed", lambda: torch.empty((), dtype=torch.int64, device="cpu"), lib=_library)
SEED = torch.ops.graphkiln.seed.default
_library.define("mark_checkpoint(Tensor x, bool is_output) -> ()")
_library.impl("mark_checkpoint", lambda x, is_output: None, "CompositeExplicitAutograd")
torch.library.register_fake("graphkiln::mark_checkpoint", lambda x, is_output: None, lib=_library)
MARK_CHECKPOINT = torch.ops.graphkiln.mark_checkpoint.default
DROPOUT = define("dropout(Tensor x, float rate, Tensor seed, int stream) -> Tensor", _fake_dropout)
DROPOUT_BACKWARD = define("dropout_backward(Tensor x, float rate, Tensor seed, int stream) -> Tensor", _fake_dropout)
# `order` lists the output's axes from outermost to innermost. The other results are the rows' statistics.
ATTENTION = define(f"attention({_ATTENTION_ARGUMENTS}, int[] order) -> (Tensor, Tensor, Tensor)", _fake_attention)
ATTENTION_BACKWARD = define(
    f"attention_backward(Tensor grad, Tensor output, Tensor shift, Tensor factor, {_ATTENTION_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    _fake_attention_backward,
)


def _save_dropout(ctx: Any, inputs: Any, output: Any) -> None:
    _, ctx.rate, seed, ctx.stream = inputs
    ctx.save_for_backward(seed)


def _dropout_gradient(ctx: Any, grad: torch.Tensor) -> Any:
    return DROPOUT_BACKWARD(grad, ctx.rate, *ctx.saved_tensors, ctx.stream), None, None, None


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:-1]


def _attention_gradient(ctx: Any, grad: torch.Tensor | None, *_: Any) -> Any:
    gradients = (None,) * 3 if grad is None else ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.options)
    return *gradients, *(None,) * 7


def _no_second_derivative(ctx: Any, *_: Any) -> Any:
    raise RuntimeError("graphkiln's attention has no second derivative; use sdpa_kernel(SDPBackend.MATH) for one")


for _op in (DROPOUT, DROPOUT_BACKWARD):
    torch.library.register_autograd(_op, _dropout_gradient, setup_context=_save_dropout, lib=_library)
torch.library.register_autograd(ATTENTION, _attention_gradient, setup_context=_save_attention, lib=_library)
torch.library.register_autograd(ATTENTION_BACKWARD, _no_second_derivative, lib=_library)
