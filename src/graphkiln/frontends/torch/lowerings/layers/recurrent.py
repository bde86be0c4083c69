"""Recurrent layers. Their states stay in float32 between steps, whatever the storage type."""

from typing import Any

from graphkiln.frontends.torch.aten import recurrent_ops  # noqa: F401
from graphkiln.frontends.torch.lowerings.registry import Context, fit, lowers, wide
from graphkiln.ir import Node
from graphkiln.ir.library import recurrent


def _weights(given: tuple[Node, ...]) -> recurrent.Weights:
    return recurrent.Weights(*(weight and wide(weight) for weight in given))


def _of_batch(state: Node, x: Node) -> Node:
    return fit(wide(state), (x.shape[1], state.shape[1]))


@lowers("graphkiln.recurrent")
def _layer(context: Context, x: Node, h: Node, c: Node | None, *rest: Any) -> list[Node]:
    states = [_of_batch(state, x) for state in (h, c) if state]
    outputs, last, saved = recurrent.layer(context.effects, rest[-2], wide(x), states, _weights(rest[:-2]), rest[-1])
    return [outputs, *last, *saved]


@lowers("graphkiln.recurrent_backward")
def _layer_backward(context: Context, gradients: list[Node], saved: list[Node], x: Node, *rest: Any) -> list[Node]:
    d_outputs, *saved = (fit(wide(value), (*x.shape[:2], value.shape[2])) for value in (gradients[0], *saved))
    given = [d_outputs, *(_of_batch(gradient, x) for gradient in gradients[1:])]
    dx, d_states, d_weights = recurrent.layer_backward(
        context.effects, rest[-2], given, wide(x), saved, _weights(rest[:-2]), rest[-1]
    )
    return [dx, *d_states, *filter(None, d_weights)]
