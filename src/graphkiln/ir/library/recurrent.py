"""One direction of one RNN, GRU or LSTM layer, as a scan. Only the hidden-to-hidden product stays in the loop.

Sequences are `[time, batch, features]`, and weights are laid out as in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphkiln.ir import Builder, Node, ops
from graphkiln.ir.library.activations import relu, sigmoid, sigmoid_backward, tanh_backward


class Weights(NamedTuple):
    input: Node
    hidden: Node
    input_bias: Node | None
    hidden_bias: Node | None
    projection: Node | None


def _tanh(x: Node) -> Node:
    return ops.elementwise("tanh", x)


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [ops.narrow(x, -1, number * width, width) for number in range(count)]


class _Cell(NamedTuple):
    """`forward(from input, from state, *states)` gives the next states.

    `backward` takes the same and the next states' gradients. It gives those of the gates' two parts, and what flows
    straight to the states, or None. A cell that `adds` its gates' parts gets their sum as both.
    """

    forward: Callable[..., list[Node]]
    backward: Callable[..., tuple[list[Node], list[Node], list[Node | None]]]
    adds: bool = True


def _plain_cell(activate: Callable[[Node], Node], gradient: Callable[[Node, Node], Node]) -> _Cell:
    def backward(total: Node, _: Node, h: Node, dh: Node) -> tuple[list[Node], list[Node], list[Node | None]]:
        parts = [gradient(dh, activate(total))]
        return parts, parts, [None]

    return _Cell(lambda total, _, h: [activate(total)], backward)


def _lstm_parts(total: Node, c: Node) -> tuple[Node, ...]:
    i, f, g, o = _gates(total, 4)
    i, f, g, o = sigmoid(i), sigmoid(f), _tanh(g), sigmoid(o)
    return i, f, g, o, f * c + i * g


def _lstm(total: Node, _: Node, h: Node, c: Node) -> list[Node]:
    *_gate, o, following = _lstm_parts(total, c)
    return [o * _tanh(following), following]


def _lstm_backward(
    total: Node, _: Node, h: Node, c: Node, dh: Node, dc: Node
) -> tuple[list[Node], list[Node], list[Node | None]]:
    i, f, g, o, following = _lstm_parts(total, c)
    dc = dc + tanh_backward(dh * o, squashed := _tanh(following))
    parts = [
        sigmoid_backward(dc * g, i),
        sigmoid_backward(dc * c, f),
        tanh_backward(dc * i, g),
        sigmoid_backward(dh * squashed, o),
    ]
    return parts, parts, [None, dc * f]


def _gru_parts(from_input: Node, from_state: Node) -> tuple[Node, ...]:
    (input_r, input_z, input_n), (state_r, state_z, state_n) = _gates(from_input, 3), _gates(from_state, 3)
    r = sigmoid(input_r + state_r)
    return r, sigmoid(input_z + state_z), _tanh(input_n + r * state_n), state_n


def _gru(from_input: Node, from_state: Node, h: Node) -> list[Node]:
    _, z, n, _ = _gru_parts(from_input, from_state)
    return [(h - n) * z + n]


def _gru_backward(
    from_input: Node, from_state: Node, h: Node, dh: Node
) -> tuple[list[Node], list[Node], list[Node | None]]:
    r, z, n, state_n = _gru_parts(from_input, from_state)
    dn = tanh_backward(dh * (1 - z), n)
    dr, dz = sigmoid_backward(dn * state_n, r), sigmoid_backward(dh * (h - n), z)
    return [dr, dz, dn], [dr, dz, dn * r], [dh * z]


CELLS = {
    "lstm": _Cell(_lstm, _lstm_backward),
    "gru": _Cell(_gru, _gru_backward, adds=False),
    "rnn_tanh": _plain_cell(_tanh, tanh_backward),
    "rnn_relu": _plain_cell(relu, lambda grad, result: ops.select(result <= 0, 0, grad)),
}


def _flat(x: Node) -> Node:
    return ops.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def _linear(x: Node, weight: Node, bias: Node | None) -> Node:
    product = ops.contract("bi,oi->bo", x, weight)
    return product + bias if bias else product


def _side_by_side(parts: list[Node]) -> Node:
    """Each part is stored whole by the one kernel that computes them all, and then moved into place."""
    stacked = ops.concat([ops.reshape(part, (1, *part.shape)) for part in parts], 0)
    return ops.reshape(ops.transpose(stacked, [1, 0, 2]), (parts[0].shape[0], len(parts) * parts[0].shape[1]))


def layer(
    builder: Builder, kind: str, x: Node, states: Sequence[Node], weights: Weights, reverse: bool
) -> tuple[Node, list[Node], list[Node]]:
    """The outputs, the last states, and what `layer_backward` needs: the gates' two parts and the earlier states."""
    cell, (_, hidden, input_bias, hidden_bias, projection) = CELLS[kind], weights
    if cell.adds and input_bias and hidden_bias:
        input_bias, hidden_bias = input_bias + hidden_bias, None
    from_inputs = ops.reshape(_linear(_flat(x), weights.input, input_bias), (*x.shape[:2], hidden.shape[0]))

    def trip(*values: Node) -> tuple[list[Node], list[Node]]:
        *old, from_input = values
        from_state = _linear(old[0], hidden, hidden_bias)
        if cell.adds:
            from_input = from_state = from_input + from_state
        h, *rest = cell.forward(from_input, from_state, *old)
        h = _linear(h, projection, None) if projection else h
        return [h, *rest], [h, from_state, *old]

    last, (outputs, from_states, *earlier) = builder.scan(trip, states, [from_inputs], reverse=reverse)
    return outputs, last, [*[from_inputs] * (not cell.adds), from_states, *earlier]


def layer_backward(
    builder: Builder,
    kind: str,
    gradients: Sequence[Node],
    x: Node,
    saved: Sequence[Node],
    weights: Weights,
    reverse: bool,
) -> tuple[Node, list[Node], Weights]:
    """From the gradients of the outputs and the last states, those of the input, the first states and the weights."""
    cell, (d_outputs, *d_last), projection = CELLS[kind], gradients, weights.projection
    count = len(d_last)

    def trip(*values: Node) -> tuple[list[Node], list[Node]]:
        (dh, *d_rest), d_output, rows = values[:count], values[count], values[count + 1 :]
        given, dh = (rows[0], *rows) if cell.adds else rows, dh + d_output
        d_inner = ops.contract("bo,oi->bi", dh, projection) if projection else dh
        input_parts, state_parts, (to_h, *to_rest) = cell.backward(*given, d_inner, *d_rest)
        d_gates = list(map(_side_by_side, [state_parts] if cell.adds else [input_parts, state_parts]))
        through = ops.contract("bo,oi->bi", d_gates[-1], weights.hidden)
        projected = [dh, cell.forward(*given)[0]] if projection else []
        return [through + to_h if to_h else through, *filter(None, to_rest)], [*d_gates, *projected]

    d_states, stacks = builder.scan(trip, d_last, [d_outputs, *saved], reverse=not reverse)
    stacks = list(map(_flat, stacks))
    d_from_inputs, d_from_states = stacks[0], stacks[0 if cell.adds else 1]
    d_weights = Weights(
        ops.contract("bo,bi->oi", d_from_inputs, _flat(x)),
        ops.contract("bo,bi->oi", d_from_states, _flat(saved[-count])),
        weights.input_bias and ops.reduce("add", d_from_inputs, [0]),
        weights.hidden_bias and ops.reduce("add", d_from_states, [0]),
        projection and ops.contract("bo,bi->oi", *stacks[-2:]),
    )
    return ops.reshape(ops.contract("bo,oi->bi", d_from_inputs, weights.input), x.shape), d_states, d_weights
