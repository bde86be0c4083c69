"""`RNN`, `GRU` and `LSTM`, each as one loop over time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.activations import gate_functions
from graphkiln.frontends.onnx.lowerings.indexing import reverse_sequence
from graphkiln.frontends.onnx.lowerings.reductions import flipped
from graphkiln.frontends.onnx.lowerings.registry import chosen, clamp, lowers, moved, padded
from graphkiln.frontends.onnx.lowerings.sequences import stacked
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import indexing
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size

Activation = Callable[[Node], Node]


class Layer(NamedTuple):
    """`project(direction, x, first, count)` takes `[..., features]` to `[..., count, hidden]`, for a run of gates."""

    features: Size
    project: Callable[[int, Node, int, int], Node]


class _Cell(NamedTuple):
    """One direction's recurrent layer, its biases `[gates, hidden]`, and its peepholes."""

    project: Callable[[Node, int, int], Node]
    biases: Node
    peepholes: Node | None
    functions: Sequence[Activation]
    clipped: Activation

    def recur(self, state: Node, first: int, count: int) -> list[Node]:
        return _parts(self.project(state, first, count) + ops.narrow(self.biases, 0, first, count), 1)

    def activate(self, number: int, x: Node) -> Node:
        return self.functions[number](self.clipped(x))


def _parts(x: Node, axis: int) -> list[Node]:
    count: Any = x.shape[axis]
    return [ops.reshape(ops.narrow(x, axis, n, 1), with_axis(x.shape, axis)) for n in range(count)]


def _plain_step(cell: _Cell, gates: list[Node], hidden: Node) -> list[Node]:
    return [cell.activate(0, gates[0] + cell.recur(hidden, 0, 1)[0])]


def _gru_step(cell: _Cell, gates: list[Node], hidden: Node, linear_before_reset: int = 0) -> list[Node]:
    recurrent = cell.recur(hidden, 0, 3 if linear_before_reset else 2)
    update, reset = (cell.activate(0, gates[number] + recurrent[number]) for number in (0, 1))
    carried = reset * recurrent[2] if linear_before_reset else cell.recur(reset * hidden, 2, 1)[0]
    return [(1 - update) * cell.activate(1, gates[2] + carried) + update * hidden]


def _lstm_step(cell: _Cell, gates: list[Node], hidden: Node, memory: Node, input_forget: int = 0) -> list[Node]:
    sums = [given + recurrent for given, recurrent in zip(gates, cell.recur(hidden, 0, 4), strict=True)]

    def gate(number: int, seen: Node) -> Node:
        return cell.activate(
            0, sums[number] + _parts(cell.peepholes, 0)[number] * seen if cell.peepholes else sums[number]
        )

    admitted = gate(0, memory)
    memory = (1 - admitted if input_forget else gate(2, memory)) * memory + admitted * cell.activate(1, sums[3])
    return [gate(1, memory) * cell.functions[2](memory), memory]


class _Kind(NamedTuple):
    """What differs between `RNN`, `GRU` and `LSTM`."""

    step: Callable[..., list[Node]]
    gates: int
    states: int
    activations: list[str]


def _in_floats(kind: _Kind, context: Context, x: Node, *inputs: Any, **attributes: Any) -> list[Node]:
    width = attributes.get("hidden_size") or inputs[1].shape[2]
    sides = 1 + (attributes.get("direction") == "bidirectional")

    def layer(weights: Node, features: Size) -> Layer:
        stored = context.fit(weights, (sides, kind.gates * width, features))
        by_gate = _parts(ops.reshape(stored, (sides, kind.gates, width, features)), 0)

        def project(side: int, values: Node, first: int, count: int) -> Node:
            rows = "tb"[-(values.rank - 1) :]
            return ops.contract(f"{rows}k,ghk->{rows}gh", values, ops.narrow(by_gate[side], 0, first, count))

        return Layer(features, project)

    layers = layer(inputs[0], inputs[0].shape[2]), layer(inputs[1], width)
    return recurrent(kind, context, x, *layers, *inputs[2:], **attributes)


def recurrent(
    kind: _Kind,
    context: Context,
    x: Node,
    from_input: Layer,
    from_state: Layer,
    *optional: Node | None,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **options: int,
) -> list[Node]:
    backwards = chosen(direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    biases, lengths, *given, peepholes = padded(optional, 3 + kind.states)
    x, *given = (moved(operand, 1, 0) if operand and layout else operand for operand in (x, *given))
    width, sides, each_side = from_state.features, len(backwards), len(kind.activations)
    x = context.fit(x, (*x.shape[:2], from_input.features))

    def by_side(tensor: Node | None, split: tuple[int, ...], *sizes: Any) -> list[Node]:
        """One part for each direction, whose first axis is split by gate."""
        whole = (sides, *split, *sizes)
        stored = (sides, math.prod(split) * sizes[0], *sizes[1:])
        return _parts(ops.reshape(context.fit(tensor, stored), whole) if tensor else ops.constant(0, x.dtype, whole), 0)

    def clipped(value: Node) -> Node:
        return value if clip is None else clamp(value, -clip, clip)

    def turned(sequence: Node) -> Node:
        return reverse_sequence(context, sequence, lengths) if lengths else flipped(sequence, 0)

    functions = list(gate_functions(activations or kind.activations * sides, activation_alpha, activation_beta))
    results = []
    for side, is_backward in enumerate(backwards):
        input_bias, recurrent_bias = _parts(by_side(biases, (2, kind.gates), width)[side], 0)
        cell = _Cell(
            functools.partial(from_state.project, side),
            recurrent_bias,
            peepholes and by_side(peepholes, (3,), width)[side],
            functions[side * each_side :],
            clipped,
        )
        gates = from_input.project(side, turned(x) if is_backward else x, 0, kind.gates) + input_bias
        states = [by_side(state, (), x.shape[1], width)[side] for state in given]
        outputs, *last = _over_time(context, functools.partial(kind.step, cell, **options), gates, states, lengths)
        results.append([turned(outputs) if is_backward else outputs, *last])
    outputs, *last = (stacked(context, parts, -3) for parts in zip(*results, strict=True))
    return [moved(outputs, 2, 0), *(moved(state, 1, 0) for state in last)] if layout else [outputs, *last]


def _over_time(
    context: Context, step: Callable[..., list[Node]], gates: Node, states: list[Node], lengths: Node | None
) -> list[Node]:
    """The outputs, which are zero past a sequence's length, and then the last states."""
    lengths = lengths and indexing.along(ops.cast(context.fit(lengths, gates.shape[1:2]), DType.I64), 0, 2)

    def trip(*values: Node) -> tuple[list[Node], list[Node]]:
        *old, row, time = values
        new = step(_parts(row, 1), *old)
        if not lengths:
            return new, new[:1]
        kept = [ops.select(time < lengths, *pair) for pair in zip(new, old, strict=True)]
        return kept, [ops.select(time < lengths, new[0], 0)]

    last, (outputs,) = context.builder.scan(trip, states, [gates, ops.iota(gates.shape[:1])])
    # The last state of an empty sequence is not defined, and ONNX Runtime gives zeros.
    has_steps = (lengths or ops.size_value(gates.shape[0])) > 0
    return [outputs, *(ops.select(has_steps, state, 0) for state in last)]


KINDS = {
    "RNN": _Kind(_plain_step, 1, 1, ["tanh"]),
    "GRU": _Kind(_gru_step, 3, 1, ["sigmoid", "tanh"]),
    "LSTM": _Kind(_lstm_step, 4, 2, ["sigmoid", "tanh", "tanh"]),
}
for _name, _kind in KINDS.items():
    lowers(_name, since=7, widens=True)(functools.partial(_in_floats, _kind))
