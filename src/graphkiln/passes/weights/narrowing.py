"""Post-training quantisation for `precision=`: stores weights as bfloat16, int8 or int4, and rewrites their users."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.library import quantized
from graphkiln.ir.library.indexing import along
from graphkiln.ir.ops.control import LOOP, SWITCH
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.regions import ITEM, is_composite
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.views import BROADCAST, GATHER, transpose_by_letters, view_chain
from graphkiln.ir.symbolic import hint_of, product
from graphkiln.passes.lifetimes import typical_bytes
from graphkiln.passes.precision import rounded
from graphkiln.passes.rewriter import Rule, rewrite
from graphkiln.passes.simplify import simplify
from graphkiln.passes.views import contract_with_one_matrix
from graphkiln.passes.weights.constants import constant_nodes

PRECISIONS = "bfloat16", "int8", "int4"
_FEWEST_WEIGHTS = 4096  # A smaller layer saves nothing, and is often the one that errors hurt most.
_CONVOLUTIONS = "convolution", "convolution_transposed"


class Narrowed(NamedTuple):
    """`make` takes the weights, and gives the new ones. `graph` takes the other parameters, then the new weights."""

    make: Graph
    graph: Graph


def narrow_weights(graph: Graph, weights: Sequence[Node], precision: str, is_fine: bool = False) -> Narrowed:
    """With `is_fine`, every block is of the shortest length, and a layer that is tied to a table keeps 8 bits."""
    narrowing = _Narrowing(precision, is_fine)
    graph = narrowing.rewritten(graph, {weight: weight for weight in weights})
    values = {weight: weight for weight in weights} | narrowing.made
    used = [node for node in Graph([], graph.outputs, graph.effects).nodes if node in values]
    make = simplify(Graph(weights, [values[node] for node in used]))  # Tied weights become one again.
    fresh = {value: ops.parameter("weight", value.type) for value in make.outputs}
    others = [node for node in graph.parameters if node not in values]
    graph = _rebound(graph, [*others, *used], [*others, *map(fresh.__getitem__, make.outputs)])
    return Narrowed(Graph(weights, list(fresh)), Graph([*others, *fresh.values()], graph.outputs, graph.effects))


def _rebound(graph: Graph, old: Sequence[Node], new: Sequence[Node]) -> Graph:
    ends = Graph(old, [*graph.outputs, *graph.effects]).inlined(new)
    return Graph(new, ends[: len(graph.outputs)], ends[len(graph.outputs) :])


class _Narrowing:
    """Replaces the weights of a graph and its regions by new parameters of lower precision."""

    def __init__(self, precision: str, is_fine: bool) -> None:
        self._precision, self._is_fine = precision, is_fine
        self._tables: set[Node] = set()  # the weights that lookups read
        self._matrices: set[Node] = set()  # the weights that contractions read
        self.made: dict[Node, Node] = {}  # for each new parameter, its value from the model's weights

    def _stored(self, value: Node) -> Node:
        self.made[parameter := ops.parameter("weight", value.type)] = value
        return parameter

    def rewritten(self, graph: Graph, weights: Mapping[Node, Node]) -> Graph:
        """`weights` gives the constant parameters in terms of the model's weights. The result may use new ones."""
        graph = rewrite(graph, [Rule((CONTRACT,), contract_with_one_matrix)])
        values, learned, constants = dict(weights), set(weights), constant_nodes(graph, weights)
        for node in graph.nodes:
            if node in constants and node not in values:
                values[node] = node.with_inputs([values[operand] for operand in node.inputs])
                learned.update([node] * (not learned.isdisjoint(node.inputs)))
            elif node.op is CONTRACT:
                self._matrices.update(view_chain(values[x])[-1] for x in node.inputs if x in learned)
            elif node.op is GATHER and node.inputs[0] in learned:
                self._tables.add(view_chain(values[node.inputs[0]])[-1])

        def narrowed(node: Node, inputs: list[Node]) -> Node | None:
            if node in constants:  # A product of constants would keep its wide weights in the file.
                is_product = node.op is CONTRACT and typical_bytes(node) < sum(map(typical_bytes, node.inputs))
                return self._stored(values[node]) if is_product else None
            known = [values[operand] if operand in learned else None for operand in node.inputs]
            if node.op in (SWITCH, LOOP):
                return self._control(node, inputs, known)
            if node.op is GATHER and known[0]:
                return self._lookup(node, inputs, known[0])
            if self._precision == "bfloat16":
                return self._in_bfloat16(node, inputs, known)
            if node.op is CONTRACT and known.count(None) == 1:
                return self._product(node, inputs, known)
            if node.op is ITEM and is_composite(call := node.inputs[0], *_CONVOLUTIONS) and call.inputs[1] in learned:
                return self._convolution(inputs[0], values[call.inputs[1]])
            return None

        return graph.rewritten(narrowed)

    def _control(self, node: Node, inputs: list[Node], known: list[Node | None]) -> Node:
        """The regions capture the new weights, and no longer those that they replace."""
        first = 1 + (node.op is SWITCH)
        fixed = node.attrs["carries"] + node.attrs["sequences"] if node.op is LOOP else 0
        regions = []
        for region in node.attrs["regions"]:
            pairs = zip(region.parameters[fixed:], known[first + fixed :], strict=True)
            regions.append(self.rewritten(region, {parameter: value for parameter, value in pairs if value}))
        used = dict.fromkeys(x for region in regions for x in Graph([], region.outputs, region.effects).nodes)
        new = [x for x in used if x.op is PARAMETER and x in self.made]
        kept = [
            number
            for number, value in enumerate(known[first:])
            if number < fixed or not value or any(region.parameters[number] in used for region in regions)
        ]

        def closed(region: Graph) -> Graph:
            own = [region.parameters[number] for number in kept]
            return _rebound(region, [*own, *new], [*own, *(ops.parameter("weight", x.type) for x in new)])

        operands = *inputs[:first], *(inputs[first + number] for number in kept), *new
        return node.op(*operands, **{**node.attrs, "regions": tuple(map(closed, regions))})

    def _rounded(self, x: Node, weight: Node | None) -> Node:
        if not weight:
            return rounded(x)
        *views, source = view_chain(weight)
        result = ops.cast(self._stored(ops.cast(source, DType.BF16)), x.dtype)
        for view in reversed(views):
            result = view.with_inputs([result])
        return result

    def _in_bfloat16(self, node: Node, inputs: list[Node], known: list[Node | None]) -> Node | None:
        is_product = node.op is CONTRACT or is_composite(node, *_CONVOLUTIONS)
        count = 3 if is_composite(node, "attention") else 2 if is_product else 0
        if not count or inputs[0].dtype is not DType.F32:
            return None
        return node.with_inputs([*map(self._rounded, inputs[:count], known), *inputs[count:]])

    def _quantized(self, rows: Node, bits: int) -> tuple[Node, Node, int]:
        codes, scales, block = quantized.quantized_rows(rows, bits, self._is_fine)
        return self._stored(codes), self._stored(scales), block

    def _lookup(self, node: Node, inputs: list[Node], table: Node) -> Node | None:
        """Rows of an embedding table are expanded after they are picked."""
        is_lookup = node.attrs["axes"] == (None, node.rank - 1) and table.shape[1:] == node.shape[-1:]
        if not is_lookup or inputs[1].op is not BROADCAST or (ids := inputs[1].inputs[0]).shape[-1] != 1:
            return None
        if not _is_worth_narrowing(table) or table.dtype is not DType.F32:
            return None

        def picked(rows: Node) -> Node:
            return ops.gather(rows, [ids, node.rank - 1], (*node.shape[:-1], rows.shape[1]))

        if self._precision == "bfloat16":
            return ops.cast(picked(self._stored(ops.cast(table, DType.BF16))), node.dtype)
        # A lookup reads few rows, so four bits gain it no speed. A tied table shares the layer's codes.
        is_tied = view_chain(table)[-1] in self._matrices and not self._is_fine
        codes, scales, block = self._quantized(table, 4 if self._precision == "int4" and is_tied else 8)
        return ops.narrow(quantized.dequantized(picked(codes), picked(scales), block), -1, 0, table.shape[1])

    def _product(self, node: Node, inputs: list[Node], known: list[Node | None]) -> Node | None:
        side = known.index(None)
        x, weight, result = inputs[side], known[1 - side], node.attrs["result"]
        term, own = (node.attrs[name] for name in (("left", "right"), ("right", "left"))[side])
        if not weight or not _is_worth_narrowing(weight):
            return None
        if any(letter in term and letter in result for letter in own):  # A batch of matrices.
            codes, scales = map(self._stored, quantized.quantized_slices(ops.cast(weight, DType.F32), weight.rank - 1))
            operands = [x, ops.cast(ops.cast(codes, DType.F32) * along(scales, 0, weight.rank), x.dtype)]
            return node.with_inputs(operands[:: -1 if side else 1])
        summed = [letter for letter in term if letter in own]
        sizes = dict(zip(term + own, x.shape + weight.shape, strict=True))

        def as_rows(y: Node, letters: str) -> Node:
            outer = [letter for letter in letters if letter in result]
            ordered = transpose_by_letters(ops.cast(y, DType.F32), letters, outer + summed)
            return ops.reshape(ordered, [product(sizes[letter] for letter in part) for part in (outer, summed)])

        is_spared = self._is_fine and view_chain(weight)[-1] in self._tables
        stored = self._quantized(as_rows(weight, own), 4 if self._precision == "int4" and not is_spared else 8)
        order = [letter for letter in term + own if letter in result]
        total = ops.reshape(quantized.quantized_matmul(as_rows(x, term), *stored), [sizes[letter] for letter in order])
        return ops.cast(transpose_by_letters(total, order, result), node.dtype)

    def _convolution(self, call: Node, weight: Node) -> Node | None:
        """Filters keep 8 bits, since a few taps share too little error to average out."""
        if not _is_worth_narrowing(weight) or weight.dtype is not DType.F32:
            return None
        codes, scales = map(self._stored, quantized.quantized_slices(weight, 1))
        x, wide = call.inputs[0], ops.cast(codes, DType.F32)
        if call.attrs["name"] == "convolution":
            return ops.item(call.with_inputs([x, wide]), 0) * along(scales, 1, x.rank)
        return ops.item(call.with_inputs([x * along(scales, 1, x.rank), wide]), 0)


def _is_worth_narrowing(weight: Node) -> bool:
    return weight.dtype.widened is DType.F32 and hint_of(view_chain(weight)[-1].numel) >= _FEWEST_WEIGHTS
