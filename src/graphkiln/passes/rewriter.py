"""The pattern rewrite engine: applies rules bottom-up to a fixed point, with common subexpression elimination (CSE)."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.graph import OPS, Op
from graphkiln.ir.ops.sources import CONSTANT

Rewrite = Callable[[Node], Node | None]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the ops on which it is tried."""

    ops: tuple[Op, ...]
    rewrite: Rewrite


class Rules(list[Rule]):
    """A list of rules, which the decorator `on` adds to."""

    def on(self, *targets: Op | Kind) -> Callable[[Rewrite], Rewrite]:
        """Adds a rule for some ops or classes of op. It returns a node of the same type, or None."""

        def add(rewrite: Rewrite) -> Rewrite:
            self.append(Rule(tuple(op for op in OPS.values() if op in targets or op.kind in targets), rewrite))
            return rewrite

        return add


def _identity(node: Node) -> Hashable:
    # Text keeps 0.0 and -0.0 apart, and lets NaN equal itself. Source locations are no part of it.
    attrs = (repr(node.attrs["value"]), node.type) if node.op is CONSTANT else tuple(node.attrs.items())
    return node.op, node.inputs, attrs


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    by_op: dict[Op, list[Rewrite]] = defaultdict(list)
    for rule in rules:
        for op in rule.ops:
            by_op[op].append(rule.rewrite)
    settled = set(graph.parameters)
    known: dict[Hashable, Node] = {}

    def settle(node: Node) -> Node:
        """Recurses only through the few nodes that one rule has just made."""
        if node in settled:
            return node
        if not settled.issuperset(node.inputs):
            node = node.with_inputs([settle(operand) for operand in node.inputs])
        identity = node if node.op.effects else _identity(node)
        if identity not in known:
            known[identity] = apply_rules(node)
        return known[identity]

    def apply_rules(node: Node) -> Node:
        for rule in by_op[node.op]:
            if replacement := rule(node):
                assert replacement.type == node.type, f"{rule.__name__} turned {node} into {replacement}"
                return settle(replacement)
        settled.add(node)
        return node

    return graph.rewritten(lambda node, inputs: settle(node.with_inputs(inputs)))
