"""Structured control flow, and data-dependent sizes. `ir/builder.py` makes these nodes.

Like a host op, each takes a token and then tensors, and gives a token and then tensors. Its `regions` are nested
graphs, which see every size that is in scope. `defines` lists the symbols that it gives a value to.
"""

from collections.abc import Sequence
from typing import Any

from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Graph, Kind, Node, Op, reachable, require
from graphkiln.ir.symbolic import Shape, Size, Symbol
from graphkiln.ir.types import TOKEN, Tensor, Type

INDEX = Tensor(DType.I64, ())


def types_of(nodes: Sequence[Node]) -> tuple[Tensor, ...]:
    return tuple(node.tensor for node in nodes)


def defined_sizes(patterns: Sequence[Tensor], shapes: Sequence[Sequence[Any]], defines: Shape) -> dict[Size, Any]:
    """The value that these shapes give each symbol of `defines`, which stands alone as an axis of a pattern."""
    pairs = zip(patterns, shapes, strict=True)
    axes = (axis for pattern, shape in pairs for axis in zip(pattern.shape, shape, strict=True))
    return {symbol: size for symbol, size in axes if symbol in defines}


def _require_fit(actual: Sequence[Type], patterns: Sequence[Tensor], defines: Shape, what: str) -> None:
    def fits(given: Type, pattern: Tensor) -> bool:
        if not isinstance(given, Tensor) or (given.dtype, len(given.shape)) != (pattern.dtype, len(pattern.shape)):
            return False
        return all(size == wanted or wanted in defines for size, wanted in zip(given.shape, pattern.shape, strict=True))

    is_fit = len(actual) == len(patterns) and all(map(fits, actual, patterns))
    require(is_fit, f"{what} {list(actual)}, but {list(patterns)} is expected")


def _infer_switch(
    token: Type, index: Type, *operands: Type, regions: tuple[Graph, ...], results: tuple[Tensor, ...], defines: Shape
) -> Type:
    require(token == TOKEN and index == INDEX and bool(regions), "takes a token, an int64 and at least one branch")
    for number, branch in enumerate(regions):
        _require_fit(operands, types_of(branch.parameters), (), f"branch {number} gets")
        _require_fit(types_of(branch.outputs), results, defines, f"branch {number} gives")
    return (TOKEN, *results)


def row_of(sequence: Tensor) -> Tensor:
    return Tensor(sequence.dtype, sequence.shape[1:])


def _infer_loop(
    token: Type,
    *operands: Tensor,
    regions: tuple[Graph],
    carries: int,
    sequences: int,
    trips: Size | None,
    conditional: bool,
    reverse: bool,
    defines: Shape,
) -> Type:
    taken, given = types_of(regions[0].parameters), types_of(regions[0].outputs)
    walked, captured = operands[carries : carries + sequences], operands[carries + sequences :]
    require(token == TOKEN, "the first operand is a token")
    _require_fit(operands[:carries], taken[:carries], defines, "the loop starts from")
    _require_fit(given[:carries], taken[:carries], defines, "the body gives")
    require(all(sequence.shape[:1] == (trips,) for sequence in walked), f"each sequence needs {trips} rows")
    _require_fit((*map(row_of, walked), *captured), taken[carries:], (), "the body gets")
    require(not conditional or taken[:carries][:1] == (INDEX,), "a conditional loop first carries an int64")
    if trips is None:
        require(
            conditional and len(given) == carries, "a loop with no trip count needs a condition, and stacks nothing"
        )
        return (TOKEN, *taken[:carries])
    return (TOKEN, *taken[:carries], *(Tensor(row.dtype, (trips, *row.shape)) for row in given[carries:]))


def _infer_call(token: Type, *operands: Type, name: str, regions: tuple[Graph], depth_limit: int) -> Type:
    require(token == TOKEN and depth_limit > 0, "takes a token, and a depth limit above zero")
    _require_fit(operands, types_of(regions[0].parameters), (), f"{name} gets")
    return (TOKEN, *types_of(regions[0].outputs))


def _infer_recurse(token: Type, *operands: Type, name: str, results: tuple[Tensor, ...]) -> Type:
    require(token == TOKEN, "the first operand is a token")
    return (TOKEN, *results)


def _infer_read_size(token: Type, value: Type, defines: Shape) -> Type:
    require(token == TOKEN and value == INDEX and len(defines) == 1, "takes a token and an int64, for one symbol")
    return (TOKEN,)


# Runs one branch on the operands. An index out of range picks the last: add a `check` where it must raise.
SWITCH = Op("switch", Kind.OPAQUE, _infer_switch, None, effects=True)
# The operands are the carries, the sequences whose rows the trips take, and what every trip reads. The body gives the
# next carries, then rows to stack. A conditional loop ends once its first carry is zero; rows it never reached hold
# anything.
LOOP = Op("loop", Kind.OPAQUE, _infer_loop, None, effects=True)
CALL = Op("call", Kind.OPAQUE, _infer_call, None, effects=True)
# Runs the enclosing call of this name again, with new values for its leading operands.
RECURSE = Op("recurse", Kind.OPAQUE, _infer_recurse, None, effects=True)
READ_SIZE = Op("read_size", Kind.OPAQUE, _infer_read_size, None, effects=True)
CONTROL = frozenset({SWITCH, LOOP, CALL, RECURSE, READ_SIZE})


def too_deep(call: Node) -> str:
    return f"{call.attrs['name'].rpartition('_')[0]} recursed past its depth_limit of {call.attrs['depth_limit']}"


def regions_of(node: Node) -> tuple[Graph, ...]:
    regions: tuple[Graph, ...] = (node.attrs["body"],) if "body" in node.attrs else node.attrs.get("regions", ())
    return regions


def all_nodes(graph: Graph) -> list[Node]:
    """Those of a graph and of the regions of its control flow, at any depth. A shared region counts once."""

    def nested(outer: Graph) -> list[Graph]:
        return [region for node in outer.nodes if node.op in CONTROL for region in regions_of(node)]

    return [node for region in reachable([graph], nested) for node in region.nodes]


def late_symbols(graph: Graph) -> set[Symbol]:
    """The sizes that data decides, so that no caller can give them."""
    return symbols_in(tuple(node.attrs["defines"] for node in all_nodes(graph) if "defines" in node.attrs))


def has_late_outputs(graph: Graph) -> bool:
    return not late_symbols(graph).isdisjoint(symbols_in(types_of(graph.outputs)))
