"""Side effects, ordered by token edges: loads and stores of state, run-time checks, and calls to the host (Python)."""

from collections.abc import Sequence
from typing import Any

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Node, Op, require
from graphkiln.ir.ops.regions import item
from graphkiln.ir.symbolic import Shape, Size
from graphkiln.ir.types import TOKEN, Ref, Tensor, Token, Type

CHECK_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (IndexError, RecursionError, RuntimeError, ValueError, ZeroDivisionError)
}


def _infer_load(ref: Type, token: Type) -> Tensor:
    require(isinstance(ref, Ref) and token == TOKEN, "takes a ref and a token")
    assert isinstance(ref, Ref)
    return ref.tensor


def _infer_assign(ref: Type, value: Type, token: Type) -> Token:
    require(_infer_load(ref, token) == value, "the value does not fit the ref")
    return TOKEN


def _infer_check(condition: Tensor, error: str, message: str) -> Token:
    require(condition.dtype is DType.BOOL and error in CHECK_ERRORS, "takes bools and a known error")
    return TOKEN


def _infer_host(token: Type, *operands: Type, name: str, call: str, sizes: Shape, results: tuple[Tensor, ...]) -> Type:
    require(token == TOKEN and all(isinstance(operand, Tensor) for operand in operands), "takes a token, then tensors")
    return (TOKEN, *results)


LOAD = Op("load", Kind.STATE, _infer_load, None)
ASSIGN = Op("assign", Kind.STATE, _infer_assign, None, effects=True)
UPDATE_STATE = Op("update_state", Kind.STATE, lambda *after: TOKEN, lambda *after: None)
CHECK = Op("check", Kind.MAP, _infer_check, None, cost=2)
# Marks an input or output of the code that the user wants recomputed for the backward pass.
CHECKPOINT = Op("checkpoint", Kind.STATE, lambda x, is_output: TOKEN, lambda x, is_output: None)
HOST = Op("host", Kind.OPAQUE, _infer_host, None, effects=True)


def update_state(*after: Node) -> Node:
    """A token that follows all of its operands."""
    return UPDATE_STATE(*after)


class Effects:
    """Threads tokens while a graph is built: one chain for each ref, and one for host calls."""

    def __init__(self) -> None:
        self._start = update_state()
        self._host_chain = self._start
        self._chains: dict[Node, Node] = {}
        self._unordered: list[Node] = []

    def load(self, ref: Node) -> Node:
        token = self._chains.get(ref, self._start)
        value = LOAD(ref, token)
        self._chains[ref] = update_state(token, value)
        return value

    def assign(self, ref: Node, value: Node) -> None:
        self._chains[ref] = ASSIGN(ref, value, self._chains.get(ref, self._start))

    def check(self, condition: Node, error: type[Exception], message: str) -> None:
        """Raises at run time, before any ref changes, unless every element is true."""
        self._unordered.append(CHECK(condition, error=error.__name__, message=message))

    def include(self, tokens: Sequence[Node]) -> None:
        """The effects of a graph that has been inlined."""
        self._unordered += tokens

    def mark_checkpoint(self, x: Node, is_output: bool) -> None:
        self._unordered.append(CHECKPOINT(x, is_output=is_output))

    def host(
        self,
        name: str,
        call: str,
        operands: Sequence[Node],
        results: Sequence[Tensor],
        sizes: Sequence[Size] = (),
    ) -> list[Node]:
        """Runs an op outside generated code. `call` and the values of `sizes` go to the host handler as they are."""
        return self.in_host_order(HOST, *operands, name=name, call=call, sizes=tuple(sizes), results=tuple(results))

    def in_host_order(self, op: Op, /, *operands: Node, **attrs: Any) -> list[Node]:
        """Adds an op that takes a token first and gives one first, and returns its other results."""
        node = op(self._host_chain, *operands, **attrs)
        assert isinstance(node.type, tuple)
        self._host_chain, *results = (item(node, position) for position in range(len(node.type)))
        return results

    def tokens(self) -> list[Node]:
        """What to give `Graph` as its effects."""
        return [*self._unordered, self._host_chain, *self._chains.values()]
