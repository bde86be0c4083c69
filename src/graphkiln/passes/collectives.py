"""Buckets collectives and overlaps them with computation: each bucket starts early and is awaited at its first use.

A bucket is one contiguous buffer that kernels store straight into. Which collectives share it, and the order in which
buckets start, follow only from the collectives themselves, so ranks with different plans still agree.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphkiln.ir import Graph, Kind, Node, Tensor, located, ops
from graphkiln.ir.graph import reachable
from graphkiln.ir.ops.collectives import (
    ALL_GATHER,
    ALL_TO_ALL,
    COLLECTIVES,
    IN_PLACE,
    result_type,
    start_call,
    start_sizes,
    wait_call,
)
from graphkiln.ir.ops.effects import HOST
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.ops.views import JOIN
from graphkiln.ir.symbolic import Size, divides

# A bucket is full at an eighth of its family's bytes, within these limits. Smaller ones start sooner, but each costs
# a round of latency.
_BUCKETS_WANTED, _FEWEST_BYTES, _MOST_BYTES = 8, 4 << 20, 64 << 20
_MOST_UNDER_WAY = 2  # of the buckets that hold two buffers, which are there to save memory
_LINE_BYTES = 64
_LIGHT = Kind.SOURCE, Kind.MAP, Kind.VIEW, Kind.STATE


@dataclass(eq=False)
class _Bucket:
    """Collectives that are sent as one message."""

    members: list[Node] = field(default_factory=list)
    nbytes: int = 0
    buffers: list[Node] = field(default_factory=list)  # Once it has started: its result's, then the others.
    ticket: int = -1
    wait: Node | None = None


def _family(node: Node) -> Hashable:
    return node if node.op is ALL_TO_ALL else (node.op, node.inputs[1].dtype, *node.attrs.items())


def _fixed_bytes(node: Node) -> int:
    """A symbol's typical value differs between ranks, so it cannot count."""
    nbytes = node.inputs[1].tensor.nbytes
    return nbytes if isinstance(nbytes, int) else 0


def _is_result(node: Node) -> bool:
    return node.op is ITEM and node.inputs[0].op in COLLECTIVES


def _with_buckets(graph: Graph) -> list[Node | _Bucket]:
    """The graph in an order that can run. What needs a bucket that is still filling is put off until it closes."""
    totals: Counter[Hashable] = Counter()
    for node in graph.nodes:
        if node.op in COLLECTIVES:
            totals[_family(node)] += _fixed_bytes(node)
    order: list[Node | _Bucket] = []
    filling: dict[Hashable, _Bucket] = {}
    put_off: dict[Node, None] = {}
    purpose = None

    def close_all() -> None:
        order.extend([*filling.values(), *(waiting for waiting in put_off if waiting.op not in COLLECTIVES)])
        filling.clear()
        put_off.clear()

    for node in graph.nodes:
        operands = node.inputs[1:] if node.op in COLLECTIVES else node.inputs
        must_wait = any(operand in put_off for operand in operands)
        if node.op is HOST or (node.op in COLLECTIVES and (must_wait or node.attrs["purpose"] != purpose)):
            close_all()  # A host op may communicate too, so it keeps its place.
        if node.op in COLLECTIVES:
            family, purpose, put_off[node] = _family(node), node.attrs["purpose"], None
            bucket = filling.setdefault(family, _Bucket())
            bucket.members.append(node)
            bucket.nbytes += _fixed_bytes(node)
            if bucket.nbytes >= min(max(totals[family] // _BUCKETS_WANTED, _FEWEST_BYTES), _MOST_BYTES):
                order.append(filling.pop(family))
        elif must_wait and put_off:
            put_off[node] = None
        else:
            order.append(node)
    close_all()
    return order


def _earliest_actions(order: list[Node | _Bucket]) -> dict[int, list[Node | _Bucket]]:
    """After which position each member is stored and each bucket starts. Light work on the way there moves along."""
    actions: dict[int, list[Node | _Bucket]] = defaultdict(list)
    ready: dict[Node, int] = {}
    host = started = 0
    for position, entry in enumerate(order):
        if isinstance(entry, _Bucket):
            times = [max(ready[operand] for operand in member.inputs[1:]) for member in entry.members]
            started = max(started, host, *times)
            for member, time in zip(entry.members, times, strict=True):
                actions[max(time, host) if time else started].append(member)
            actions[started].append(entry)
        elif entry.op.kind in _LIGHT and not _is_result(entry):
            ready[entry] = max((ready[operand] for operand in entry.inputs), default=0)
        else:
            ready[entry] = position
            host = position if entry.op is HOST else host
    return actions


class _Lowering:
    """Rebuilds a graph with host ops that start and await each bucket in place of the collectives."""

    def __init__(self, graph: Graph) -> None:
        order = _with_buckets(graph)
        self._positions = {entry: position for position, entry in enumerate(order)}
        self._buckets = {member: entry for entry in order if isinstance(entry, _Bucket) for member in entry.members}
        self._new = {node: node for node in graph.parameters}
        self._stored: dict[Node, list[Node]] = {}
        self._under_way: list[_Bucket] = []
        self._started, self._chain = 0, ops.update_state()
        actions = _earliest_actions(order)
        for position, step in enumerate(order):
            if isinstance(step, Node) and not _is_result(step):
                self._value(step)
            for action in actions.get(position, ()):
                if isinstance(action, _Bucket):
                    self._start(action)
                else:
                    with located(action.source):
                        self._stored[action] = [COPY(self._value(operand)) for operand in action.inputs[1:]]
        ends = list(map(self._value, graph.outputs)), list(map(self._value, graph.effects))
        self._wait_for_all()
        self.graph = Graph(graph.parameters, ends[0], [*ends[1], self._chain])

    def _value(self, wanted: Node) -> Node:
        needed = reachable([wanted], lambda node: () if node in self._new or _is_result(node) else node.inputs)
        for node in sorted((node for node in needed if node not in self._new), key=self._positions.__getitem__):
            with located(node.source):
                self._new[node] = self._result(node) if _is_result(node) else self._copy(node)
        return self._new[wanted]

    def _copy(self, node: Node) -> Node:
        inputs = [self._new[operand] for operand in node.inputs]
        if node.op is not HOST:
            return node.with_inputs(inputs)
        self._wait_for_all()
        host = node.with_inputs([self._chain, *inputs[1:]])
        self._chain = ops.item(host, 0)
        return host

    def _host(self, name: str, call: str, operands: list[Node], results: list[Tensor], *sizes: Size) -> Node:
        host = HOST(self._chain, *operands, name=name, call=call, sizes=sizes, results=tuple(results))
        self._chain = ops.item(host, 0)
        return host

    def _start(self, bucket: _Bucket) -> None:
        members, first = bucket.members, bucket.members[0]
        if first.op not in IN_PLACE:
            for earlier in [pending for pending in self._under_way if len(pending.buffers) > 1][: 1 - _MOST_UNDER_WAY]:
                self._wait(earlier)
        # Those that fill whole cache lines go first, and so stay aligned.
        members.sort(key=lambda member: not divides(_LINE_BYTES, member.inputs[1].tensor.nbytes))
        operands = [JOIN(*parts) for parts in zip(*map(self._stored.__getitem__, members), strict=True)]
        result = Tensor(operands[0].dtype, (sum(result_type(member).numel for member in members),))
        results = [] if first.op in IN_PLACE else [result]
        bucket.ticket, self._started = self._started, self._started + 1
        with located(first.source):
            start = self._host(
                first.op.name, start_call(first, bucket.ticket), operands, results, *start_sizes(members)
            )
        bucket.buffers = [ops.item(start, 1), *operands] if results else operands
        self._under_way.append(bucket)

    def _wait(self, bucket: _Bucket) -> Node:
        if not bucket.wait:
            self._under_way.remove(bucket)
            wait = self._host("wait", wait_call(bucket.ticket), bucket.buffers, [bucket.buffers[0].tensor])
            bucket.wait = ops.item(wait, 1)
        return bucket.wait

    def _wait_for_all(self) -> None:
        for bucket in list(self._under_way):
            self._wait(bucket)

    def _result(self, part: Node) -> Node:
        member = part.inputs[0]
        bucket = self._buckets[member]
        whole = self._wait(bucket)
        if not isinstance(part.type, Tensor):
            return self._chain
        # A gathered bucket holds all of one rank's members, then all of the next one's.
        copies = member.attrs["ranks"] if member.op is ALL_GATHER else 1
        lengths = [result_type(member).numel // copies for member in bucket.members]
        number = bucket.members.index(member)
        rows = ops.reshape(whole, (copies, sum(lengths)))
        return ops.reshape(ops.narrow(rows, 1, sum(lengths[:number]), lengths[number]), part.shape)


def fuse_collectives(graph: Graph) -> Graph:
    """Runs after the last CSE, which would merge the copies that give each member a place in its bucket."""
    return _Lowering(graph).graph if any(node.op in COLLECTIVES for node in graph.nodes) else graph
