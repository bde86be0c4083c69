"""Folds batch norm into convolutions with constant weights, and lets more of them use Winograd's method."""

from collections.abc import Collection
from typing import NamedTuple

from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.library.spatial.convolution import Geometry, frozen_convolution
from graphkiln.ir.ops.maps import ADD, MUL, SUB
from graphkiln.ir.ops.regions import ITEM, is_composite
from graphkiln.ir.ops.views import BROADCAST
from graphkiln.passes.precision import before_widening
from graphkiln.passes.weights.constants import constant_nodes


class _Layer(NamedTuple):
    """`convolution(x, weight) * scale + shift`. The last two are `[1, channels, 1, ...]`."""

    call: Node
    scale: Node | None = None
    shift: Node | None = None

    def built(self) -> Node:
        (x, weight), (*_, geometry, counts) = self.call.inputs, self.call.attrs["settings"]
        stays_narrow = before_widening(weight) is not weight
        if self.scale and not stays_narrow:
            weight *= ops.reshape(self.scale, (weight.shape[0], *[1] * (weight.rank - 1)))
        result = frozen_convolution(x, weight, Geometry(*geometry), counts)
        result = result * self.scale if self.scale and stays_narrow else result
        return result + self.shift if self.shift else result

    def then(self, node: Node, vector: Node) -> "_Layer":
        if node.op in (ADD, SUB):
            alone = vector if node.op is ADD else -vector
            return self._replace(shift=self.shift + alone if self.shift else alone)
        return _Layer(self.call, self.scale * vector if self.scale else vector, self.shift and self.shift * vector)


def freeze_convolutions(graph: Graph, weights: Collection[Node], merging: bool) -> Graph:
    """Adds a last output, which is false if a merged factor is not finite. That could turn an infinity into NaN."""
    constants, outputs = constant_nodes(graph, weights), set(graph.outputs)
    layers: dict[Node, _Layer] = {}

    def extended(node: Node, inputs: list[Node], side: int) -> _Layer | None:
        before, operand, vector = node.inputs[side], node.inputs[1 - side], inputs[1 - side]
        if before not in layers or before in outputs or len(graph.users[before]) > 1 or node.dtype.is_half:
            return None
        if operand.op is BROADCAST:
            operand, vector = operand.inputs[0], vector.inputs[0]
        shape = (1, node.shape[1], *[1] * (node.rank - 2))
        if operand not in constants or ops.broadcast_shapes(vector.shape, shape) != shape:
            return None
        layer = layers.pop(before)
        return layer.then(node, ops.broadcast(vector, shape))

    def frozen(node: Node, inputs: list[Node]) -> Node | None:
        layer = None
        if node.op is ITEM and is_composite(call := node.inputs[0], "convolution"):
            layer = _Layer(inputs[0]) if call.inputs[1] in constants else None
        elif merging and node.op in (ADD, SUB, MUL):  # A division that merged would miss exact quotients.
            layer = extended(node, inputs, 0) or (extended(node, inputs, 1) if node.op in (ADD, MUL) else None)
        if not layer:
            return None
        layers[node] = layer
        return layer.built()

    new = graph.rewritten(frozen)
    scales = [ops.reshape(ops.cast(x.scale, DType.F32), (x.scale.numel,)) for x in layers.values() if x.scale]
    is_finite = ops.constant(True, DType.BOOL)
    for scale in scales:
        is_finite &= ops.reduce("min", ops.elementwise("abs", scale) < DType.F32.highest, [0])
    return Graph(new.parameters, [*new.outputs, is_finite], new.effects)
