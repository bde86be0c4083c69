"""Makes a graph from a file safe to run.

The compiler trusts a graph: that sizes are not negative, that a reshape keeps the count, that an index map stays in its
operand. This derives what each node relies on. What the inputs' shapes decide becomes a condition for the session to
check; what data decides becomes a check in the graph; an index map with no exact bounds is clamped.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from graphkiln.frontends.limits import MOST_AXES, MOST_ELEMENTS, require_tame
from graphkiln.frontends.model import Condition
from graphkiln.ir import Builder, DType, Graph, Node, Tensor, ops
from graphkiln.ir.attributes import map_sizes, symbols_in
from graphkiln.ir.graph import require
from graphkiln.ir.ops.control import CONTROL, LOOP, SWITCH, regions_of, types_of
from graphkiln.ir.ops.regions import COMPOSITE
from graphkiln.ir.ops.views import GATHER, REMAP, RESHAPE, axis_symbol
from graphkiln.ir.symbolic import (
    Binary,
    Expr,
    Size,
    Symbol,
    at_most,
    atoms_of,
    hint_of,
    maximum,
    minimum,
    of_atom,
    product,
    substitute,
    symbols_of,
    terms_of,
)
from graphkiln.serving.kiln.ranges import extremes, is_affine

_LARGEST_INDEX = 1 << 62
_NEGATIVE = "a tensor has a negative size"


class _Need(NamedTuple):
    """A proof obligation: `size` is not negative or, with `is_ceiling`, computing it cannot overflow."""

    size: Size
    reason: str
    is_local: bool = False  # It matters only if its node runs. A size itself is planned for even if not.
    is_ceiling: bool = False


def secured(graph: Graph) -> tuple[Graph, list[Condition]]:
    """Raises `GraphError` if no sizes make the graph safe. Its parameters stay the same nodes."""
    graph, needs = _Securer().graph(graph, symbols_in(tuple(operand.type for operand in graph.parameters)))
    return graph, [
        Condition(_LARGEST_INDEX - _magnitude(need.size) if need.is_ceiling else need.size, need.reason)
        for need in needs
    ]


def _magnitude(size: Size, leaf: Any = of_atom, larger: Any = maximum) -> Any:
    """A bound on each value that computing the size passes through."""

    def of(atom: Symbol | Binary) -> Any:
        if isinstance(atom, Symbol):
            return leaf(atom)
        return larger(_magnitude(atom.left, leaf, larger), _magnitude(atom.right, leaf, larger))

    return sum(functools.reduce(operator.mul, map(of, atoms), abs(factor)) for atoms, factor in terms_of(size))


def _holds(need: _Need) -> Node:
    if not need.is_ceiling:
        return ops.size_value(need.size) >= 0

    def leaf(atom: Symbol) -> Node:
        return ops.cast(ops.size_value(of_atom(atom)), DType.F64)

    bound: Node = _magnitude(need.size, leaf, functools.partial(ops.elementwise, "max"))
    return bound <= _LARGEST_INDEX


def _lengths(node: Node) -> dict[Symbol, Size]:
    return {axis_symbol(axis): size for axis, size in enumerate(node.shape)} if node.op is REMAP else {}


def _size_needs(size: Size, lengths: dict[Symbol, Size], unless_empty: Size) -> Iterator[_Need]:
    """That compiled code computes the expression as Python does."""
    yield _Need(substitute(_magnitude(size), lengths), "a size is too large", is_ceiling=True)
    for atom in atoms_of(size):
        if isinstance(atom, Binary) and atom.function == "//":
            require(symbols_of(atom.right).isdisjoint(lengths), "an index map divides by an index")
            idle = unless_empty if lengths else maximum(atom.left, -atom.left)
            yield _Need(maximum(atom.right - 1, minimum(atom.right, -idle)), "a size is divided by zero")


def _index_needs(node: Node) -> Iterator[tuple[Size, str]]:
    """Slacks that must not be negative unless the node is empty."""
    source, lengths = node.inputs[0], _lengths(node)
    if node.op is GATHER:
        for size, axis in zip(source.shape, node.attrs["axes"], strict=True):
            if axis is not None:
                yield size - node.shape[axis], "a gather reaches outside its operand"
        return
    for size, index in zip(source.shape, node.attrs["index"], strict=True):
        ends = extremes(index, lengths) if is_affine(index, lengths) else (0, 0)
        assert ends
        yield from ((slack, "a slice reaches outside its operand") for slack in (ends[0], size - 1 - ends[1]))


def _clamped_index(node: Node) -> tuple[Size, ...]:
    def clamped(index: Size, size: Size) -> Size:
        if is_affine(index, lengths):
            return index
        ends = extremes(index, lengths)
        return (
            index
            if ends and at_most(0, ends[0]) and at_most(ends[1], size - 1)
            else maximum(minimum(index, size - 1), 0)
        )

    lengths = _lengths(node)
    return tuple(map(clamped, node.attrs["index"], node.inputs[0].shape))


def _needs(node: Node) -> Iterator[_Need]:
    lengths = _lengths(node)
    sizes: dict[Size, Size] = {}
    map_sizes((node.type, *node.attrs.values()), lambda size: sizes.setdefault(size, size))
    for size in (*sizes, *node.attrs.get("starts", ())):
        yield from _size_needs(size, lengths if symbols_of(size) & lengths.keys() else {}, product(lengths.values()))
    for name in ("trips", "count"):
        if (size := node.attrs.get(name)) is not None:
            yield _Need(size, _NEGATIVE)
    if not isinstance(node.type, Tensor):
        return
    require_tame(node.shape, 2 * MOST_AXES)
    yield from (_Need(size, _NEGATIVE) for size in node.shape)
    if isinstance(node.numel, Expr):
        yield _Need(MOST_ELEMENTS - node.numel, "a tensor has more elements than the limit of 2**40")
        yield _Need(node.numel, "a size is too large", is_ceiling=True)
    if node.op is RESHAPE and (excess := node.numel - node.inputs[0].numel) != 0:
        yield _Need(-maximum(excess, -excess), "a reshape changes the number of elements", is_local=True)
    elif node.op in (REMAP, GATHER):
        for slack, reason in _index_needs(node):
            yield _Need(slack if at_most(0, slack) else maximum(slack, -node.numel), reason, is_local=True)


def _is_proved(need: _Need) -> bool:
    if isinstance(need.size, int):
        require(abs(need.size) <= _LARGEST_INDEX if need.is_ceiling else need.size >= 0, need.reason)
        return True
    require(hint_of(need.size) >= 0 or need.reason != _NEGATIVE, f"at its typical sizes, {need.reason}")
    return not need.is_ceiling and at_most(0, need.size)


def _require_one_value_each(node: Node) -> None:
    """Whatever gives a branch's results or a loop's carries their sizes must agree with itself on each symbol."""
    defines, regions = node.attrs.get("defines", ()), regions_of(node)
    if node.op is LOOP:
        count, (body,) = node.attrs["carries"], regions
        patterns, sources = types_of(body.parameters[:count]), [node.inputs[1:], body.outputs]
        fixed = symbols_in((node.attrs["trips"], *types_of(body.outputs[count:])))
        require(fixed.isdisjoint(symbols_in(defines)), "a loop's trips or rows change size as it runs")
    else:
        patterns, sources = node.attrs.get("results", ()), [region.outputs for region in regions]
    for values in sources:
        axes = {
            pair for x, value in zip(patterns, values, strict=False) for pair in zip(x.shape, value.shape, strict=True)
        }
        given = [symbol for symbol, _ in axes if symbol in defines]
        require(len(given) == len(defines), "a size that control flow defines gets no value, or two")
        others = symbols_in(tuple(size for size, _ in axes if size not in defines))
        require(others.isdisjoint(symbols_in(defines)), "a size that control flow defines is part of another")


class _Securer:
    """Collects a graph's proof obligations, and inserts run-time checks for those that depend on data."""

    def __init__(self) -> None:
        self._bodies: dict[Graph, tuple[Graph, list[_Need]]] = {}
        self._defined: set[Symbol] = set()
        self._open_needs: dict[Any, list[_Need]] = {}

    def graph(self, graph: Graph, known: Set[Symbol], is_branch: bool = False) -> tuple[Graph, list[_Need]]:
        """Also gives what it leaves to the graph around it. Only a branch keeps some: work may move out of a loop."""
        known, homes = set(known), dict[Symbol, Node]()
        placed: dict[Node | None, dict[Any, _Need]] = defaultdict(dict)  # by the node that defines its latest size
        changed: dict[Node, dict[str, Any]] = {}
        for node in graph.nodes:
            defines = symbols_in(node.attrs.get("defines", ()))
            require(defines.isdisjoint(known) and defines.isdisjoint(self._defined), "a size is defined twice")
            self._defined |= defines
            known |= defines
            homes |= dict.fromkeys(defines, node)
            for need in self._node(node, known, changed):
                require(symbols_of(need.size) <= known, "a size is used where it has no value")
                home = max(filter(None, map(homes.get, symbols_of(need.size))), key=lambda n: n.serial, default=None)
                placed[home].setdefault((need.size, need.is_local, need.is_ceiling), need)
        outer = list(placed.pop(None, {}).values())
        first = [need for need in outer if need.is_local and is_branch]
        if placed or first or changed:
            graph = _rebuilt(graph, first, {node: list(checks.values()) for node, checks in placed.items()}, changed)
        return graph, [need for need in outer if not (need.is_local and is_branch)]

    def _node(self, node: Node, known: Set[Symbol], changed: dict[Node, dict[str, Any]]) -> list[_Need]:
        if node.op is COMPOSITE:
            if (body := node.attrs["body"]) not in self._bodies:
                self._bodies[body] = self.graph(body, known)
            safe, needs = self._bodies[body]
            if safe is not body:
                changed[node] = {"body": safe, "name": "clamped"}
            return needs
        needs = []
        if node.op in CONTROL:
            _require_one_value_each(node)
            inside = known if node.op is LOOP else known - symbols_in(node.attrs.get("defines", ()))
            regions = [self.graph(region, inside, is_branch=node.op is SWITCH) for region in regions_of(node)]
            changed[node] = {"regions": tuple(region for region, _ in regions)} if regions else {}
            needs = [need for _, found in regions for need in found]
        elif node.op is REMAP and (index := _clamped_index(node)) != node.attrs["index"]:
            changed[node] = {"index": index}
        # Layers repeat, and so does what they rely on.
        key = node.op, node.type, *(operand.type for operand in node.inputs[:1]), *node.attrs.values()
        if key not in self._open_needs:
            self._open_needs[key] = [need for need in dict.fromkeys(_needs(node)) if not _is_proved(need)]
        return needs + self._open_needs[key]


def _rebuilt(graph: Graph, first: list[_Need], after: dict[Any, list[_Need]], changed: dict[Node, Any]) -> Graph:
    builder = Builder()

    def insist(needs: list[_Need]) -> None:
        """One check for each reason, and one stop for all."""
        by_reason: dict[str, list[Node]] = defaultdict(list)
        for need in needs:
            by_reason[need.reason].append(_holds(need))
        for number, (reason, conditions) in enumerate(by_reason.items(), 1):
            check = builder.require if number == len(by_reason) else builder.check
            check(functools.reduce(operator.and_, conditions), ValueError, f"with the sizes that data gave, {reason}")

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        new = node.op(*inputs, **{**node.attrs, **changed[node]}) if changed.get(node) else node.with_inputs(inputs)
        insist(after.get(node, []))
        return new

    insist(first)
    graph = graph.rewritten(rebuild)
    return Graph(graph.parameters, graph.outputs, [*graph.effects, *builder.tokens()])
