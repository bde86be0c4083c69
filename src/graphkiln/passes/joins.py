"""Horizontal merging of sums, and concatenation without copies.

A sum of many equal contractions, such as the gradient of a recurrent weight, becomes one contraction of stacked
operands. A long concatenation becomes a `JOIN`: the kernel of each part stores straight into its slice of one buffer.
"""

from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.ops.maps import ADD, COPY
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.views import CONCAT, JOIN, RESHAPE, without_reshapes
from graphkiln.passes.lifetimes import typical_bytes

_FEWEST_TERMS = 3
_FEWEST_PARTS = 5  # A shorter concatenation is cheap enough as a view.
_LARGEST_TERM_BYTES = 1 << 18  # All the operands stay alive until the last one is made.


def _stacked(parts: list[Node]) -> Node:
    return ops.concat([ops.reshape(part, (1, *part.shape)) for part in parts], 0)


def _merged(terms: list[Node]) -> Node:
    first = terms[0]
    operands = [_stacked(list(parts)) for parts in zip(*(term.inputs for term in terms), strict=True)]
    if first.op is REDUCE:
        return ops.reduce("add", operands[0], [0, *(axis + 1 for axis in first.attrs["axes"])])
    return CONTRACT(
        *operands, **{**first.attrs, "left": "_" + first.attrs["left"], "right": "_" + first.attrs["right"]}
    )


def merge_sums(graph: Graph) -> Graph:
    """Turns a sum of equal contractions, or of equal sums, into one."""
    outputs = set(graph.outputs)
    new: dict[Node, Node] = {node: node for node in graph.parameters}

    def is_private(node: Node) -> bool:
        return len(graph.users[node]) == 1 and node not in outputs

    def is_inner_sum(node: Node) -> bool:
        return node.op is ADD and is_private(node) and graph.users[node][0].op is ADD

    def signature(term: Node) -> object:
        """Equal for terms that can merge."""
        while term.op is RESHAPE and is_private(term):
            term = term.inputs[0]
        is_sum = term.op is CONTRACT or (term.op is REDUCE and term.attrs["combiner"] == "add")
        if not is_sum or not is_private(term) or any(typical_bytes(x) > _LARGEST_TERM_BYTES for x in term.inputs):
            return None
        return term.op, tuple(term.attrs.items()), tuple(operand.type for operand in term.inputs)

    def regrouped(total: Node) -> Node | None:
        groups: dict[object, list[Node]] = {}
        pending = list(total.inputs)
        while pending:
            term = pending.pop()
            if is_inner_sum(term) and term.type == total.type and term.inputs[0] is not term.inputs[1]:
                pending += term.inputs
            else:
                groups.setdefault(signature(term) or term, []).append(term)
        merges = [key for key, terms in groups.items() if isinstance(key, tuple) and len(terms) >= _FEWEST_TERMS]
        if not merges:
            return None
        parts = [new[term] for key, terms in groups.items() if key not in merges for term in terms]
        for key in merges:
            parts.append(
                ops.reshape(_merged([without_reshapes(new[term]) for term in groups[key]]), groups[key][0].shape)
            )
        return ops.broadcast(sum(parts[1:], parts[0]), total.shape)

    def rule(node: Node, inputs: list[Node]) -> Node:
        new[node] = (node.op is ADD and not is_inner_sum(node) and regrouped(node)) or node.with_inputs(inputs)
        return new[node]

    return graph.rewritten(rule)


def join_long_concatenations(graph: Graph) -> Graph:
    """Runs after the last CSE, which would merge the copies that give each part a place of its own."""

    def join(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not CONCAT or (
            len(inputs) < _FEWEST_PARTS and (node.attrs["axis"] or len(inputs) < _FEWEST_TERMS)
        ):
            return None
        axis = node.attrs["axis"]
        order = [axis, *range(axis), *range(axis + 1, node.rank)]
        if len({part.type for part in inputs}) == 1:
            whole = ops.reshape(JOIN(*map(COPY, inputs)), (len(inputs), *inputs[0].shape))
            return ops.reshape(ops.transpose(whole, [*range(1, axis + 1), 0, *range(axis + 1, whole.rank)]), node.shape)
        whole = JOIN(*(COPY(ops.transpose(part, order)) for part in inputs))
        return ops.transpose(ops.reshape(whole, [node.shape[old] for old in order]), ops.inverse_order(order))

    return graph.rewritten(join) if any(node.op is CONCAT for node in graph.nodes) else graph
