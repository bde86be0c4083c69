"""The IR verifier: checks types, definition before use, the order of effects, and the scopes of sizes."""

from collections.abc import Mapping

from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.graph import Graph, GraphError, Node, reachable, require
from graphkiln.ir.ops.control import CALL, CONTROL, RECURSE, late_symbols, regions_of, types_of
from graphkiln.ir.ops.effects import ASSIGN, LOAD, UPDATE_STATE
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.symbolic import Symbol
from graphkiln.ir.types import TOKEN, Ref


def verify(graph: Graph) -> None:
    """Raises `GraphError` at the first node that breaks a rule."""
    _verify_region(graph, set(), {})
    if late := late_symbols(graph):
        _verify_sizes(graph, late, set())


def _verify_sizes(graph: Graph, unknown: set[Symbol], verified: set[Graph]) -> None:
    """A size that data decides is used only after its definition, and only in that region."""
    verified.add(graph)
    for node in graph.nodes:
        unknown = unknown - symbols_in(node.attrs["defines"]) if "defines" in node.attrs else unknown
        early = sorted(symbol.name for symbol in symbols_in((node.type, *node.attrs.values())) & unknown)
        require(not early, f"{node} from {node.source or 'no source line'}: {', '.join(early)} has no value here")
        for region in regions_of(node) if node.op in CONTROL else ():
            if region not in verified:
                _verify_sizes(region, unknown, verified)


def _verify_recursion(node: Node, callers: Mapping[str, Graph]) -> None:
    function, given = callers[node.attrs["name"]], types_of(node.inputs[1:])
    require(types_of(function.parameters[: len(given)]) == given, "the function takes other types")
    require(types_of(function.outputs) == node.attrs["results"], f"the function gives {types_of(function.outputs)}")


def _verify_region(graph: Graph, verified: set[Graph], callers: Mapping[str, Graph]) -> None:
    verified.add(graph)
    defined: set[Node] = set()
    parameters = set(graph.parameters)
    require(len(parameters) == len(graph.parameters), "a parameter is listed twice")
    require(all(effect.type == TOKEN for effect in graph.effects), "an effect is not a token")
    last_write: dict[Node, Node] = {}
    for node in graph.nodes:
        try:
            require(defined.issuperset(node.inputs), "an operand comes after its user")
            require((node.op is PARAMETER) == (node in parameters), "parameters and the parameter list differ")
            inferred = node.op.infer(*(operand.type for operand in node.inputs), **node.attrs)
            require(inferred == node.type, f"its operands give {inferred}")
            _verify_state(node, last_write)
            if node.op is RECURSE and node.attrs["name"] in callers:  # A function's body is also verified alone.
                _verify_recursion(node, callers)
        except GraphError as error:
            raise GraphError(f"{node} from {node.source or 'no source line'}: {error}") from None
        for region in regions_of(node):
            if region not in verified:
                inner = {**callers, node.attrs["name"]: region} if node.op is CALL else callers
                _verify_region(region, verified, inner)
        defined.add(node)


def _verify_state(node: Node, last_write: dict[Node, Node]) -> None:
    if node.op not in (LOAD, ASSIGN):
        require(not any(isinstance(operand.type, Ref) for operand in node.inputs), "only load and assign take a ref")
        return
    ref, token = node.inputs[0], node.inputs[-1]
    if ref in last_write:
        require(_follows(token, last_write[ref]), "its token does not follow the last write to its ref")
    if node.op is ASSIGN:
        last_write[ref] = node


def _follows(token: Node, write: Node) -> bool:
    def joined(node: Node) -> tuple[Node, ...]:
        return node.inputs if node.op is UPDATE_STATE and node.serial > write.serial else ()

    return write in reachable([token], joined)
