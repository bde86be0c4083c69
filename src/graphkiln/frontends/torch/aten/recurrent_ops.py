"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as one op for each layer and direction, whose length stays symbolic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from graphkiln.compat import dynamo, operators
from graphkiln.frontends.torch.aten.custom_ops import define
from graphkiln.ir.library.recurrent import CELLS

Tensor = torch.Tensor
_WEIGHTS = "Tensor input_weight, Tensor hidden_weight, Tensor? input_bias, Tensor? hidden_bias, Tensor? projection"
_OPTIONS = "str kind, bool reverse"


def _fake_layer(x: Tensor, h: Tensor, c: Tensor | None, _: Tensor, hidden: Tensor, *rest: Any) -> list[Tensor]:
    """The outputs, the last states, then what is saved."""
    states, wide = [h] if c is None else [h, c], torch.promote_types(x.dtype, torch.float32)
    widths = [hidden.shape[0]] * (1 if CELLS[rest[-2]].adds else 2) + [state.shape[1] for state in states]
    saved = [x.new_empty((*x.shape[:2], width), dtype=wide) for width in widths]
    return [h.new_empty((*x.shape[:2], h.shape[1])), *(state.new_empty(state.shape) for state in states), *saved]


def _fake_layer_backward(gradients: list[Tensor], saved: list[Tensor], x: Tensor, *rest: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in (x, *gradients[1:], *rest[:-2]) if operand is not None]


LAYER = define(f"recurrent(Tensor x, Tensor h, Tensor? c, {_WEIGHTS}, {_OPTIONS}) -> Tensor[]", _fake_layer)
LAYER_BACKWARD = define(
    f"recurrent_backward(Tensor[] gradients, Tensor[] saved, Tensor x, {_WEIGHTS}, {_OPTIONS}) -> Tensor[]",
    _fake_layer_backward,
)


class _Layer(torch.autograd.Function):
    """One layer in one direction, with its backward pass as one op."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, h: Tensor, c: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        results, count = LAYER(x, h, c, *rest), 2 if c is None else 3
        ctx.save_for_backward(x, *rest[:-2], *results[count:])
        ctx.options, ctx.given = rest[-2:], [operand is not None for operand in (x, h, c, *rest[:-2])]
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("graphkiln's recurrent layers have no second derivative")
        operands, saved = ctx.saved_tensors[:6], ctx.saved_tensors[6:]
        found = iter(LAYER_BACKWARD(gradients, saved, *operands, *ctx.options))
        return *(next(found) if is_given else None for is_given in ctx.given), None, None


def run_network(
    kind: str,
    x: Tensor,
    hx: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Takes and gives what `torch.lstm` and its like do."""
    states, directions = list(hx) if kind == "lstm" else [hx], 1 + bidirectional
    if torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        # On the CPU, eager narrows only the products, unless one kernel runs the whole layer.
        keeps_last = x.is_cpu and (kind == "gru" or states[0].shape[2] != states[-1].shape[2])
        states = [state if keeps_last and state is states[-1] else state.to(dtype) for state in states]
        x, parameters = x.to(dtype), [weight.to(dtype) for weight in parameters]
    elif any(operand.dtype is not x.dtype for operand in (*states, *parameters)):
        raise RuntimeError("a recurrent layer's input, states and weights must have one dtype")
    length = x.shape[1 if batch_first else 0]
    operators.check(length > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    x, count = x.transpose(0, 1) if batch_first else x, len(parameters) // (layers * directions)
    last = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer and training and dropout else x
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            input_weight, hidden_weight, *others = parameters[number * count : (number + 1) * count]
            optional = [*([] if has_biases else [None, None]), *others, None][:3]
            h, c = [*(state[number] for state in states), None][:2]
            reverse = bool(number % directions)
            output, *ends = _Layer.apply(x, h, c, input_weight, hidden_weight, *optional, kind, reverse)  # type: ignore[no-untyped-call]
            outputs.append(output)
            last.append(ends)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


KINDS: dict[Callable[..., Any], str] = {getattr(torch, kind): kind for kind in CELLS}


@contextmanager
def lengths_kept_symbolic() -> Iterator[None]:
    """While Dynamo finds a result's shape, PyTorch's own rule would unroll the network and so fix its length."""
    with ExitStack() as patches:
        for kind in CELLS:
            patches.enter_context(
                dynamo.patch_recurrent_rule(kind, lambda _, *args, kind=kind: run_network(kind, *args))
            )
        yield
