"""Grouped-query attention: the heads that share keys and values become more rows of one head, which reads them once."""

from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.library.attention import Options, attention
from graphkiln.ir.ops.maps import CAST
from graphkiln.ir.ops.regions import OPERAND, is_composite
from graphkiln.ir.ops.views import source_index
from graphkiln.ir.symbolic import Shape, Symbol, of_atom, symbols_of
from graphkiln.passes.expand import replace_composites


def _repeats_heads(x: Node, group: int) -> bool:
    """Whether each run of so many heads shows the same elements."""
    batch, heads, length, features = x.shape
    limits = batch, heads // group, group, length, features
    at = [0 if n == 1 else of_atom(Symbol(f"i{axis}", limit=n)) for axis, n in enumerate(limits)]
    index: Shape = at[0], at[1] * group + at[2], *at[3:]
    while x.op.source_index or x.op is CAST:
        x, index = x.inputs[0], index if x.op is CAST else source_index(x, index)
    return all(symbols_of(position).isdisjoint(symbols_of(at[2])) for position in index)


def _folded(node: Node, inputs: list[Node]) -> list[Node] | None:
    if not is_composite(node, "attention"):
        return None
    *_, has_mask, _, seed, options = node.attrs["settings"]
    query, key, value, *mask, scale = inputs
    batch, heads, length, _ = query.shape
    if seed or Options(*options).causal or not isinstance(length, int):  # A mask's rows would need a division.
        return None
    if not isinstance(heads, int) or not isinstance(key_heads := key.shape[1], int):
        return None
    groups = (n for n in range(key_heads, 0, -1) if key_heads % n == 0)
    group = next(n for n in groups if _repeats_heads(key, n) and _repeats_heads(value, n))
    if (kept := key_heads // group) == heads:
        return None

    def with_rows(x: Node, count: int) -> Node:
        return ops.reshape(x, (batch, count, heads // count * length, x.shape[3]))

    key, value = (ops.narrow(x, 1, 0, kept, group) for x in (key, value))
    given = with_rows(mask[0], kept) if has_mask == OPERAND else None
    return [with_rows(x, heads) for x in attention(with_rows(query, kept), key, value, given, scale, None, Options())]


def fold_query_groups(graph: Graph) -> Graph:
    return replace_composites(graph, _folded)
