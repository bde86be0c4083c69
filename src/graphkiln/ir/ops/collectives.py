"""Collective communication ops, such as all-reduce. The host ops' token chain orders them, identically on every rank.

`group` names a process group of `ranks` members. Only collectives with equal attributes may share a bucket, so the
attribute `purpose` keeps unrelated collectives in separate buckets.
"""

import json
from typing import Any

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Node, Op, require
from graphkiln.ir.ops.effects import HOST, Effects
from graphkiln.ir.symbolic import Size, product
from graphkiln.ir.types import TOKEN, Tensor, Type

COMBINERS = "sum", "avg", "product", "min", "max", "band", "bor", "bxor"
# The host calls that collectives become. Their handler works on the program's own memory, not on copies.
PREFIX = "collective:"
START, WAIT, VOTE, SETTLE = (PREFIX + name for name in ("start", "wait", "vote", "settle"))


def _infer_all_reduce(token: Type, x: Tensor, combiner: str, **_: Any) -> Type:
    require(token == TOKEN and combiner in COMBINERS, "takes a token, a tensor and a known combiner")
    return TOKEN, x


def _infer_all_gather(token: Type, x: Tensor, ranks: int, **_: Any) -> Type:
    require(token == TOKEN, "takes a token, then a tensor")
    return TOKEN, Tensor(x.dtype, (ranks, *x.shape))


def _infer_reduce_scatter(token: Type, x: Tensor, ranks: int, combiner: str, **_: Any) -> Type:
    require(x.shape[:1] == (ranks,), "the first axis must have one entry for each rank")
    return _infer_all_reduce(token, Tensor(x.dtype, x.shape[1:]), combiner)


def _infer_broadcast(token: Type, x: Tensor, ranks: int, source: int, **_: Any) -> Type:
    require(token == TOKEN and 0 <= source < ranks, "takes a token, a tensor and a rank of the group")
    return TOKEN, x


def _infer_all_to_all(token: Type, x: Tensor, counts: Tensor, ranks: int, rows: Size, **_: Any) -> Type:
    require(token == TOKEN and bool(x.shape), "takes a token, then rows")
    require(counts == Tensor(DType.I64, (2, ranks)), "needs the rows that go to each rank, then those that come")
    return TOKEN, Tensor(x.dtype, (rows, *x.shape[1:]))


ALL_REDUCE = Op("all_reduce", Kind.OPAQUE, _infer_all_reduce, None, effects=True)
ALL_GATHER = Op("all_gather", Kind.OPAQUE, _infer_all_gather, None, effects=True)
REDUCE_SCATTER = Op("reduce_scatter", Kind.OPAQUE, _infer_reduce_scatter, None, effects=True)
BROADCAST_FROM = Op("broadcast_from", Kind.OPAQUE, _infer_broadcast, None, effects=True)
ALL_TO_ALL = Op("all_to_all", Kind.OPAQUE, _infer_all_to_all, None, effects=True)
COLLECTIVES = ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST_FROM, ALL_TO_ALL
HOSTED = HOST, *COLLECTIVES
IN_PLACE = ALL_REDUCE, BROADCAST_FROM


def result_type(node: Node) -> Tensor:
    assert isinstance(node.type, tuple) and isinstance(node.type[1], Tensor)
    return node.type[1]


def start_call(node: Node, ticket: int) -> str:
    """It takes a flat bucket, and gives another unless it works in place. That is ready after the ticket's wait."""
    detail = node.attrs.get("combiner", node.attrs.get("source"))
    return f"{START} {json.dumps([ticket, node.op.name, node.attrs['group'], detail])}"


def wait_call(ticket: int) -> str:
    """Its one result lies where its first operand does. Any others only have to stay alive until then."""
    return f"{WAIT} {json.dumps([ticket])}"


def start_sizes(members: list[Node]) -> tuple[Size, ...]:
    """The elements in a row of an all-to-all, and otherwise in each member of the bucket."""
    if members[0].op is ALL_TO_ALL:
        return (product(members[0].inputs[1].shape[1:]),)
    return tuple(member.inputs[1].numel for member in members)


def is_call(node: Node, kind: str) -> bool:
    return node.op is HOST and node.attrs["call"].startswith(kind)


class Group:
    """Adds collectives on one process group to a graph."""

    def __init__(self, effects: Effects, name: str, ranks: int, purpose: str = "") -> None:
        self._effects, self._name = effects, name
        self._attrs = {"group": name, "ranks": ranks, "purpose": purpose}

    def _add(self, op: Op, *operands: Node, **attrs: Any) -> Node:
        return self._effects.in_host_order(op, *operands, **self._attrs, **attrs)[0]

    def all_reduce(self, x: Node, combiner: str = "sum") -> Node:
        return self._add(ALL_REDUCE, x, combiner=combiner)

    def all_gather(self, x: Node) -> Node:
        """Stacks every rank's tensor."""
        return self._add(ALL_GATHER, x)

    def reduce_scatter(self, x: Node, combiner: str = "sum") -> Node:
        """Rank `r` gets the combination of every rank's `x[r]`."""
        return self._add(REDUCE_SCATTER, x, combiner=combiner)

    def broadcast(self, x: Node, source: int) -> Node:
        return self._add(BROADCAST_FROM, x, source=source)

    def all_to_all(self, x: Node, counts: Node, rows: Size) -> Node:
        """Sends `counts[0, r]` rows to each rank `r` in turn, and gets `counts[1, r]` from it, `rows` in all."""
        return self._add(ALL_TO_ALL, x, counts, rows=rows)

    def vote(self) -> None:
        """Follows all checks, and raises unless every rank has got this far. The commit waits for no later call."""
        self._effects.host("vote", f"{VOTE} {json.dumps([self._name])}", [], [])
