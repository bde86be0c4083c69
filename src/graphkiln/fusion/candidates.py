"""Fusion candidates: a root, the producers that are inlined into it, and its access pattern for each operand."""

from dataclasses import dataclass, field

from graphkiln.fusion.roots import is_in_memory, is_whole
from graphkiln.ir import Kind, Node
from graphkiln.ir.ops.chunks import CHUNKS
from graphkiln.ir.ops.effects import ASSIGN, CHECK, HOST
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, REPAIR, row_length
from graphkiln.ir.ops.sources import RANDOM
from graphkiln.ir.ops.updates import STORED_ROWS, store_behind, stored_count
from graphkiln.ir.ops.views import BROADCAST, GATHER, JOIN, PLACE, RESHAPE
from graphkiln.ir.symbolic import Size, product
from graphkiln.passes.lifetimes import data_inputs

# At flat position `p` of its loop, a candidate reads position `p // access`. None is any other pattern.
Access = Size | None


@dataclass(eq=False)
class Candidate:
    """The smallest piece that fusion places in a kernel: a root, and the expression tree that computes it."""

    root: Node
    extent: Size  # the number of positions in its loop
    tree: dict[Node, None] = field(default_factory=dict)
    reads: dict[Node, set[Access]] = field(default_factory=dict)


def _trailing_repeats(view: Node) -> Access:
    source = view.inputs[0].shape
    kept = max((axis + 1 for axis, size in enumerate(source) if size != 1), default=0)
    return product(view.shape[kept:]) if source[:kept] == view.shape[:kept] else None


def walks_operand(root: Node) -> bool:
    """Whether the root's loop runs over its operand's positions, not its own."""
    return root.op in (ASSIGN, CHECK, BLOCK_REDUCE) or row_length(root) is not None


def _access_below(node: Node, position: int, operand: Node, access: Access) -> Access:
    if access is None or node.op is RANDOM:
        return None
    if walks_operand(node) or node.op is RESHAPE:
        return access
    if node.op.kind is Kind.MAP:
        return access if operand.rank else access * node.numel
    if node.op is BROADCAST:
        repeats = _trailing_repeats(node)
        return None if repeats is None else access * repeats
    aligned = (node.op is GATHER and position > 0) or (node.op in (PLACE, REPAIR) and position == 0)
    return access if aligned else None


def make_candidate(root: Node, roots: set[Node]) -> Candidate:
    extent = 0 if root.op is HOST or is_whole(root) else (data_inputs(root)[0] if walks_operand(root) else root).numel
    if root.op is ASSIGN and root.inputs[1].op is STORED_ROWS:
        extent = stored_count(root.inputs[1])
    candidate = Candidate(root, extent)
    pending: list[tuple[Node, Access]] = [(root, None if root.op is HOST or root.op.kind is Kind.CONTRACT else 1)]
    seen = set(pending)
    while pending:
        node, access = pending.pop()
        candidate.tree[node] = None
        for position, operand in enumerate(data_inputs(node)):
            below = _access_below(node, position, operand, access)
            if operand in roots or is_in_memory(operand):
                candidate.reads.setdefault(operand, set()).add(below)
                for part in operand.inputs if operand.op in (JOIN, CHUNKS) else ():
                    candidate.reads[part] = {None}
                if store := store_behind(operand):
                    candidate.reads[store] = {None}
            elif (operand, below) not in seen:
                seen.add((operand, below))
                pending.append((operand, below))
    return candidate
