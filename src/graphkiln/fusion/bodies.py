"""Canonicalises the body of a kernel, so that clusters that compute the same thing share one compiled kernel."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from graphkiln.ir import Graph, Node, located
from graphkiln.ir.attributes import map_sizes, symbols_in
from graphkiln.ir.ops.chunks import index_among
from graphkiln.ir.ops.maps import RECOMPUTE
from graphkiln.ir.ops.regions import SizeBindings, item
from graphkiln.ir.ops.sources import CONSTANT, PARAMETER, RANDOM
from graphkiln.ir.ops.views import REMAP, is_axis_symbol, without_reshapes
from graphkiln.ir.symbolic import (
    CALLS,
    Atom,
    Binary,
    Size,
    Symbol,
    constant_term,
    hint_of,
    of_atom,
    product,
    symbol,
    terms_of,
)
from graphkiln.passes.lifetimes import data_inputs

_VECTOR = 8


class Instance(NamedTuple):
    """A canonical body, with the arguments and sizes that one cluster calls it with."""

    body: Graph
    arguments: list[Node]
    sizes: SizeBindings


class _Symbols:
    """Names a body's symbols by their first appearance."""

    def __init__(self) -> None:
        self.bindings: list[tuple[Size, Size]] = []
        self._renamed: dict[Atom, Size] = {}

    def promote(self, value: Size, low: int = 0, hint: int = 64) -> Size:
        inner = symbol(f"n{len(self.bindings):02}", low, hint)
        self.bindings.append((inner, value))
        return inner

    def promote_offset(self, offset: int) -> Size:
        """Keeps it visible that a slice starts at a whole vector."""
        return self.promote(offset) if offset % _VECTOR else _VECTOR * self.promote(offset // _VECTOR)

    def rename(self, size: Size) -> Size:
        return sum(factor * product(map(self._rename_atom, monomial)) for monomial, factor in terms_of(size))

    def _rename_atom(self, atom: Atom) -> Size:
        if atom not in self._renamed:
            size = of_atom(atom)
            if isinstance(atom, Symbol):
                renamed = size if is_axis_symbol(atom) else self.promote(size, atom.low, atom.hint)
            elif _is_chunk_height(atom):
                renamed = self.promote(size, hint=hint_of(size))
            else:
                renamed = CALLS[atom.function](self.rename(atom.left), self.rename(atom.right))
            self._renamed[atom] = renamed
        return self._renamed[atom]


def _is_chunk_height(call: Binary) -> bool:
    """As an argument it is known not to be negative, like any other size."""
    symbols = of_atom(call).symbols
    return call.function == "min" and bool(index_among(symbols)) and not any(map(is_axis_symbol, symbols))


def _canonical_attrs(node: Node, symbols: _Symbols, inside: set[Node]) -> dict[str, Any]:
    """Random streams and slice offsets become arguments: they are all that differs between repeated layers."""
    attrs = {name: map_sizes(value, symbols.rename) for name, value in node.attrs.items()}
    if node.op is RANDOM:
        attrs["stream"] = symbols.promote(node.attrs["stream"])
    elif node.op is REMAP and without_reshapes(node.inputs[0]) not in inside:
        offsets = map(constant_term, attrs["index"])
        attrs["index"] = tuple(
            index - offset + symbols.promote_offset(offset) if offset > 0 else index
            for index, offset in zip(attrs["index"], offsets, strict=True)
        )
    return attrs


def _parts(node: Node) -> list[Node]:
    return [item(node, n) for n in range(len(node.type))] if isinstance(node.type, tuple) else [node]


def own_symbols(body: Graph) -> dict[str, Symbol]:
    """Those that a kernel takes as arguments, by name."""
    found = symbols_in(tuple(attribute for node in body.nodes for attribute in node.attrs.values()))
    return {variable.name: variable for variable in sorted(found, key=str) if not is_axis_symbol(variable)}


class Bodies:
    """Interns kernel bodies: structurally equal ones become the same graph."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Graph] = {}

    def instance(self, inside: set[Node], outputs: Sequence[Node]) -> Instance:
        symbols = _Symbols()
        arguments: list[Node] = []
        numbers: dict[Node, int] = {}
        steps: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = []

        def visit(node: Node) -> None:
            if node in inside:
                operands = tuple(numbers[operand] for operand in data_inputs(node))
                if node.op is RECOMPUTE:
                    numbers[node] = operands[0]
                    return
                steps.append((node.op, operands, _canonical_attrs(node, symbols, inside)))
            else:
                attrs = {"name": f"x{len(arguments)}", "type": map_sizes(node.type, symbols.rename)}
                steps.append((PARAMETER, (), attrs))
                arguments.append(node)
            numbers[node] = len(steps) - 1

        # Depth first from the outputs, since the order in which shared nodes were made differs between layers.
        pending = list(reversed(outputs))
        while pending:
            node = pending[-1]
            missing = [operand for operand in data_inputs(node) if operand not in numbers] if node in inside else []
            pending += reversed(missing)
            if not missing and pending.pop() not in numbers:
                visit(node)
        results = tuple(numbers[output] for output in outputs)
        key = (
            results,
            *((op, ins, repr(attrs) if op is CONSTANT else None, *attrs.items()) for op, ins, attrs in steps),
        )
        if key not in self._known:
            nodes: list[Node] = []
            with located(None):
                for op, operands, attrs in steps:
                    nodes.append(op(*(nodes[number] for number in operands), **attrs))
                ends = [part for number in results for part in _parts(nodes[number])]
            self._known[key] = Graph([node for node in nodes if node.op is PARAMETER], ends)
        return Instance(self._known[key], arguments, tuple(symbols.bindings))
