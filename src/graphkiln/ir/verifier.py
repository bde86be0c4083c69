"""Checks a graph against the IR's rules."""

from graphkiln.ir.graph import Graph, GraphError, Node, require
from graphkiln.ir.ops.effects import ASSIGN, LOAD, UPDATE_STATE
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.types import TOKEN, Ref


def verify(graph: Graph, _verified: set[Graph] | None = None) -> None:
    """Raises `GraphError` at the first node that breaks a rule."""
    verified = set() if _verified is None else _verified
    defined: set[Node] = set()
    parameters = set(graph.parameters)
    require(len(parameters) == len(graph.parameters), "a parameter is listed twice")
    require(all(each.type == TOKEN for each in graph.effects), "an effect is not a token")
    last_write: dict[Node, Node] = {}
    for node in graph.nodes:
        try:
            require(defined.issuperset(node.inputs), "an operand comes after its user")
            require((node.op is PARAMETER) == (node in parameters), "parameters and the parameter list differ")
            inferred = node.op.infer(*(each.type for each in node.inputs), **node.attrs)
            require(inferred == node.type, f"its operands give {inferred}")
            _verify_state(node, last_write)
        except GraphError as error:
            raise GraphError(f"{node} from {node.source or 'no source line'}: {error}") from None
        if (body := node.attrs.get("body")) and body not in verified:
            verified.add(body)
            verify(body, verified)
        defined.add(node)


def _verify_state(node: Node, last_write: dict[Node, Node]) -> None:
    if node.op not in (LOAD, ASSIGN):
        require(not any(isinstance(each.type, Ref) for each in node.inputs), "only load and assign take a ref")
        return
    ref, token = node.inputs[0], node.inputs[-1]
    if ref in last_write:
        require(_follows(token, last_write[ref]), "its token does not follow the last write to its ref")
    if node.op is ASSIGN:
        last_write[ref] = node


def _follows(token: Node, write: Node) -> bool:
    pending, seen = [token], {token}
    while pending:
        node = pending.pop()
        if node is write:
            return True
        if node.op is UPDATE_STATE and node.serial > write.serial:
            pending += [each for each in node.inputs if each not in seen]
            seen.update(node.inputs)
    return False
