"""Instruments a graph with taps: host calls that pass the result of each of the user's ops to Python.

The instrumented graph compiles like any other, so a tapped value is right whatever is fused and whichever memory is
reused. State is written only after the last tap has run.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import DType, Graph, Kind, Node, Tensor, located, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.locations import BACKWARD, UPDATE, name_of
from graphkiln.ir.ops.collectives import VOTE, is_call
from graphkiln.ir.ops.control import CONTROL, regions_of
from graphkiln.ir.ops.effects import ASSIGN, HOST, LOAD
from graphkiln.ir.ops.regions import COMPOSITE, ITEM
from graphkiln.ir.ops.sources import CONSTANT, PARAMETER


@dataclass(frozen=True, eq=False)
class Point:
    """A watched value. Only its largest magnitude is computed, which reveals NaN, infinity and overflow alike."""

    name: str
    source: str | None
    tensor: Tensor
    is_given: bool  # No op of this graph makes it.
    operands: tuple["Point", ...] = ()
    has_infinite_constant: bool = False


class InstrumentedGraph:
    """A graph with taps. `peaks` and `values` map each tap to what it passes: largest magnitudes, or one tensor."""

    def __init__(self, graph: Graph, measures: bool, is_dumped: Callable[[str], bool]) -> None:
        self.peaks: dict[str, list[Point]] = {}
        self.values: dict[str, str] = {}
        self.names: list[str] = []  # of all that could be dumped
        self._measures, self._is_dumped = measures, is_dumped
        self._regions: dict[Graph, Graph] = {}
        self.graph = self._tapped(graph, None)

    def _tapped(self, graph: Graph, owner: Node | None) -> Graph:
        results = _results(graph)
        points = _points(graph, results) if self._measures else {}
        names = _dump_names(graph, [result for result in results if not owner or result.source != owner.source])
        self.names += names.values()
        token, waiting, votes = ops.update_state(), dict[Point, Node](), list[Node]()

        def hand_over(operands: list[Node]) -> str:
            nonlocal token
            call = f"tap {len(self.peaks) + len(self.values)}"
            token = ops.item(HOST(token, *operands, name="tap", call=call, sizes=(), results=()), 0)
            return call

        def flush() -> None:
            if waiting:
                self.peaks[hand_over(list(waiting.values()))] = list(waiting)
                waiting.clear()

        def tap(node: Node, value: Node) -> None:
            with located(None):
                if node in points:
                    waiting[points[node]] = ops.reduce("max", ops.elementwise("abs", value), range(value.rank))
                if node in names and self._is_dumped(names[node]):
                    saved = ops.cast(value, DType.F32) if value.dtype is DType.BF16 else value  # NumPy's files lack it.
                    self.values[hand_over([saved])] = names[node]

        def copy(node: Node, inputs: list[Node]) -> Node:
            nonlocal token
            if is_call(node, VOTE):
                return node.with_inputs(inputs)
            if node.op is ITEM and is_call(vote := inputs[0], VOTE):  # It moves behind the last tap.
                votes.append(vote)
                return vote.inputs[0]
            if node.op is not HOST and node.op not in CONTROL:
                tap(node, value := node.with_inputs(inputs))
                return value
            flush()  # A NaN could make this op raise, or loop for ever.
            if is_call(node, VOTE):
                points.clear()  # The other ranks are now sure to change their state, so this one must too.
            attrs = dict(node.attrs)
            if "regions" in attrs:
                attrs["regions"] = tuple(self._region(region, node) for region in regions_of(node))
            value = node.op(ops.update_state(inputs[0], token), *inputs[1:], **attrs)
            token = ops.item(value, 0)
            return value

        for parameter in graph.parameters:
            tap(parameter, parameter)
        copied = graph.rewritten(copy)
        flush()
        for vote in votes:
            token = ops.item(vote.with_inputs([token]), 0)
        return Graph(graph.parameters, copied.outputs, [*copied.effects, token])

    def _region(self, region: Graph, owner: Node) -> Graph:
        if region not in self._regions:
            self._regions[region] = self._tapped(region, owner)
        return self._regions[region]


def on_host_memory(operand: Any) -> Array:
    """A copy of a host call's operand, which on a GPU is a tensor."""
    if isinstance(operand, np.ndarray):
        return operand.copy()
    dtype = DType(str(operand.dtype).removeprefix("torch."))
    array: Array = (operand.float() if dtype is DType.BF16 else operand).numpy(force=True).astype(dtype.numpy)
    return array


def _is_given(node: Node) -> bool:
    return node.op.kind is Kind.SOURCE or node.op is LOAD


def _results(graph: Graph) -> list[Node]:
    """What each of the user's ops computes for other ops. What it keeps to itself may well be NaN on the way."""
    computed, outputs, results = set(), set(graph.outputs), []
    for node in graph.nodes:
        if not isinstance(node.type, Tensor) or _is_given(node) or node.op is CONSTANT:
            continue
        if not node.op.source_index or (node.inputs[0] in computed and node.inputs[0].source == node.source):
            computed.add(node)
            if node in outputs or any(x.source != node.source or x.op is ASSIGN for x in graph.users[node]):
                results.append(node)
    return results


def _holds_infinity(node: Node) -> bool:
    if node.op is COMPOSITE:
        return any(map(_holds_infinity, node.attrs["body"].nodes))
    return node.op is CONSTANT and math.isinf(node.attrs["value"])


def _points(graph: Graph, results: list[Node]) -> dict[Node, Point]:
    points, is_result = dict[Node, Point](), set(results)
    feeds: dict[Node, dict[Point, None]] = {}  # the nearest points behind each node
    infinite: set[Node] = set()
    for node in graph.nodes:
        only_orders = node.op.kind is Kind.STATE and node.op not in (ITEM, LOAD)
        if only_orders or (isinstance(node.type, Tensor) and not node.dtype.is_float):
            continue
        feeds[node] = {point: None for operand in node.inputs for point in feeds.get(operand, ())}
        if _holds_infinity(node) or not infinite.isdisjoint(node.inputs):
            infinite.add(node)
        # A loop's own ops are watched inside it, and rows that it never reached hold anything.
        is_given = _is_given(node) or (node.op is ITEM and node.inputs[0].op in CONTROL)
        if isinstance(node.type, Tensor) and (is_given or node in is_result) and (graph.users[node] or not is_given):
            home = node.inputs[0] if node.op is LOAD else node
            name = home.attrs["name"] if home.op is PARAMETER else name_of(node.source) or node.op.name
            points[node] = Point(name, node.source, node.type, is_given, tuple(feeds[node]), node in infinite)
            feeds[node] = {points[node]: None}
            infinite.discard(node)
    return points


def _dump_names(graph: Graph, results: list[Node]) -> dict[Node, str]:
    """An op's result has its name, and any others a number too. New state and gradients go by their parameters."""
    names, is_result, stored = dict[Node, str](), set(results), set[Node]()
    for node in graph.nodes:
        if node.op is ASSIGN:
            value = node.inputs[1]
            # An update's own views only put its result into the order of memory.
            while value.op.source_index and (value not in is_result or (value.source or "").endswith(UPDATE)):
                stored.add(value)
                value = value.inputs[0]
            if value in is_result or (value.source or "").endswith(UPDATE):
                names[value] = node.inputs[0].attrs["name"]
        elif node.source and node.source.endswith(UPDATE):
            gradients = (operand for operand in node.inputs if operand in is_result and operand.source != node.source)
            names |= dict.fromkeys(gradients, f"{node.source.removesuffix(UPDATE)}/grad")
    positions, uses = {node: number for number, node in reversed(list(enumerate(graph.outputs)))}, Counter[str]()

    def prominence(node: Node) -> int:
        """What an op saves for its gradient comes after its result."""
        others = [user for user in graph.users[node] if user.source != node.source]
        if any(user.source and not user.source.endswith(BACKWARD) for user in others):
            return -1
        return min(positions.get(user, len(graph.outputs)) for user in (node, *others))

    for node in sorted((result for result in results if result not in names and result not in stored), key=prominence):
        name = name_of(node.source) or node.op.name
        names[node] = f"{name}:{uses[name]}" if uses[name] else name
        uses[name] += 1
    return names
