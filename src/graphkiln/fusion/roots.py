"""Decides which values are computed once, and which are duplicated into each consumer.

A root is computed once, by one kernel. Its tree is the nodes between it and the roots and inputs that it depends on.
"""

from collections.abc import Collection

from graphkiln.ir import Graph, Kind, Node, Tensor
from graphkiln.ir.ops.chunks import CHUNKS
from graphkiln.ir.ops.effects import ASSIGN, CHECK, HOST, LOAD
from graphkiln.ir.ops.maps import ADD, COPY, RECOMPUTE, is_widening_cast
from graphkiln.ir.ops.reductions import CONTRACT, REPAIR
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.ops.sources import CONSTANT, RANDOM
from graphkiln.ir.ops.updates import STORED_ROWS, UPDATED, early_stores
from graphkiln.ir.ops.views import GATHER, JOIN, PLACE, RESHAPE, TRANSPOSE, without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.lifetimes import data_inputs

_DEAREST_CLONE = 20  # vector instructions for each element
_LARGEST_TREE = 96
_ALWAYS_ROOTS = Kind.REDUCE, Kind.CONTRACT, Kind.SCAN, Kind.SCATTER
_MANY = object()  # the context of a value that one loop needs at more than one index


def is_in_memory(node: Node) -> bool:
    """Inputs and non-scalar constants (tensor promotion) are kernel parameters, as are a host op's results."""
    return node.op.kind is Kind.SOURCE or node.op in (LOAD, ITEM, JOIN, CHUNKS)


def is_whole(node: Node) -> bool:
    """A target's own kernel, such as a library call. It takes no epilogue, and may have several results."""
    return node.op.kind is Kind.CONTRACT and node.op is not CONTRACT


def with_own_buffers(graph: Graph) -> Graph:
    """Adds copies, so that some kernel computes each output, each assigned value and each chunk of a result."""

    def computed(value: Node, taken: bool = False) -> Node:
        source = without_reshapes(value)
        return COPY(value) if taken or is_in_memory(source) or source.op is RECOMPUTE else value

    if any(node.op is CHUNKS for node in graph.nodes):
        graph = graph.rewritten(lambda node, inputs: node.with_inputs([COPY(*inputs)]) if node.op is CHUNKS else None)
    outputs, sources = [], set()
    for value in graph.outputs:
        outputs.append(computed(value, taken=without_reshapes(value) in sources))
        sources.add(without_reshapes(value))
    # Assigns come last, after every copy that reads an old value.
    early = early_stores(graph)
    values = {x: computed(x.inputs[1]) for x in graph.effects if x.op is ASSIGN and x not in early}
    effects = [
        effect.with_inputs([effect.inputs[0], values[effect], effect.inputs[2]]) if effect in values else effect
        for effect in graph.effects
    ]
    return Graph(graph.parameters, outputs, effects)


def _turns_rows(node: Node, users: list[Node]) -> bool:
    """Reading through such a transpose is a gather, which is too slow to repeat."""
    # A batch of matrices that stay whole is on its way to a contraction, whose packing turns them well.
    if node.op is not TRANSPOSE or all(user.op is RESHAPE and user.shape[-2:] == node.shape[-2:] for user in users):
        return False
    moved = [axis for axis in node.attrs["order"] if node.inputs[0].shape[axis] != 1]
    return bool(moved) and moved[-1] != max(moved)


def free_to_clone(graph: Graph) -> set[Node]:
    """Shape-op splitting: views, widening casts, and short arithmetic on scalars and indices."""
    costs: dict[Node, float] = {}  # for values that read no tensor
    free = set()
    for node in graph.nodes:
        if not isinstance(node.type, Tensor):
            continue
        if (node.op.kind is Kind.MAP and node.op is not COPY) or node.op.source_index:
            parts = [costs.get(operand, 0 if operand.numel == 1 else _DEAREST_CLONE + 1) for operand in node.inputs]
            if (cost := node.op.cost + sum(parts)) <= _DEAREST_CLONE:
                costs[node] = cost
                free.add(node)
        pads = node.op is PLACE and node.inputs[0].op is CONSTANT
        is_cheap_view = node.op.source_index and not _turns_rows(node, graph.users[node])
        if is_widening_cast(node) or pads or is_cheap_view or node.op in (RECOMPUTE, UPDATED):
            free.add(node)
    return free


def _context_below(node: Node, operand: Node, context: object) -> object:
    """Names the index at which `node` reads `operand`."""
    if node.op.kind is Kind.CONTRACT or node.op in (RANDOM, RECOMPUTE, UPDATED, STORED_ROWS) or context == _MANY:
        return _MANY
    if node.op.kind in _ALWAYS_ROOTS or node.op is CHECK:
        return context
    if (node.op is GATHER and operand is node.inputs[0]) or (node.op is REPAIR and operand is not node.inputs[0]):
        return _MANY
    if node.numel != operand.numel and hint_of(node.numel) > 1.5 * hint_of(operand.numel):
        return _MANY
    return context if node.op.kind is Kind.MAP or node.op is RESHAPE else node


def accumulates(node: Node) -> bool:
    """Each contraction adds to a running sum as it goes, so that the terms are never all in memory."""
    return node.op is ADD and any(without_reshapes(operand).op.kind is Kind.CONTRACT for operand in node.inputs)


def choose_roots(graph: Graph, preferred: Collection[Node], free: Collection[Node]) -> set[Node]:
    """Those in `free` are cloned into each user, unless they are `preferred` as roots."""
    roots = {without_reshapes(output) for output in graph.outputs}
    contexts: dict[Node, object] = {}
    for node in reversed(graph.nodes):
        if node.op in (JOIN, CHUNKS):
            roots.update(node.inputs)
        elif node.op in (ASSIGN, HOST):
            operands = map(without_reshapes, data_inputs(node))
            roots.update([node], (x for x in operands if not is_in_memory(x) and x.op is not STORED_ROWS))
            if node.op is ASSIGN and node.inputs[1].op is STORED_ROWS:
                contexts[node.inputs[1]] = node
        elif node.op is CHECK or is_whole(node) or ((node in contexts or node in roots) and not is_in_memory(node)):
            repeated = contexts.get(node) == _MANY and node not in free
            if repeated or node in preferred or accumulates(node) or node.op.kind in _ALWAYS_ROOTS or node.op is CHECK:
                roots.add(node)
            context = node if node in roots else contexts[node]
            for operand in data_inputs(node):
                below = _context_below(node, operand, context)
                contexts[operand] = below if contexts.get(operand, below) == below else _MANY
    _cut_large_trees(graph, roots, contexts)
    return roots


def _cut_large_trees(graph: Graph, roots: set[Node], needed: dict[Node, object]) -> None:
    trees: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        if node in needed and node not in roots and not is_in_memory(node):
            tree = frozenset([node]).union(*(trees.get(operand, ()) for operand in data_inputs(node)))
            if len(tree) > _LARGEST_TREE and node.op is not RESHAPE:
                roots.add(node)
            else:
                trees[node] = tree
