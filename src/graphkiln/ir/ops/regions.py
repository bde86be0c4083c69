"""Ops that hold a nested graph (a region) and have no control flow: composite ops and fused kernels."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from graphkiln.ir.graph import Graph, Kind, Node, Op, located, require
from graphkiln.ir.ops.sources import parameter
from graphkiln.ir.symbolic import Size, Symbol, substitute, symbols_of
from graphkiln.ir.types import TOKEN, Tensor, Type

P = ParamSpec("P")
Results = TypeVar("Results", bound=Node | tuple[Node, ...])
SizeBindings = tuple[tuple[Size, Size], ...]  # (a symbol of the region, its value outside)


def bound_symbols(sizes: SizeBindings) -> dict[Symbol, Size]:
    return {atom: value for inner, value in sizes for atom in symbols_of(inner)}


def _outside(inner: Type, symbols: dict[Symbol, Size]) -> Type:
    if not symbols or not isinstance(inner, Tensor):
        return inner
    return Tensor(inner.dtype, tuple(substitute(size, symbols) for size in inner.shape))


def _infer_call(*operands: Type, body: Graph, sizes: SizeBindings = (), **_: Any) -> Type:
    symbols = bound_symbols(sizes)
    expected = tuple(_outside(inner.type, symbols) for inner in body.parameters)
    require(operands == expected, f"the region takes {expected}")
    return tuple(_outside(output.type, symbols) for output in body.outputs)


def _infer_ordered_call(token: Type, *operands: Type, **attrs: Any) -> Type:
    require(token == TOKEN, "the first operand is the token that it waits for")
    return _infer_call(*operands, **attrs)


ITEM = Op("item", Kind.STATE, lambda parts, position: parts[position], lambda parts, position: parts[position])
OPERAND = "@operand"
# A named function of primitives, such as layer norm. The expander opens it, unless a target takes it whole.
# `settings` holds the function's positional arguments, with OPERAND for each node.
COMPOSITE = Op("composite", Kind.OPAQUE, _infer_call, None)
# One generated function. Its body is canonical: `sizes` gives the values of the body's own symbols.
# Its `region` names its tile group: see `memory.buffers.tile_group_of`.
KERNEL = Op("kernel", Kind.OPAQUE, _infer_ordered_call, None)


def item(parts: Node, position: int) -> Node:
    return ITEM(parts, position=position)


def is_composite(node: Node, *names: str) -> bool:
    return node.op is COMPOSITE and node.attrs["name"] in names


def composite(function: Callable[P, Results]) -> Callable[P, Results]:
    """Makes a pure function of nodes one node, whose body is built once for each signature.

    Nodes are passed by position. All other arguments must be hashable.
    """

    @functools.lru_cache(maxsize=256)
    def body_for(arguments: tuple[Any, ...], options: tuple[tuple[str, Any], ...], _: str) -> tuple[Graph, bool]:
        with located(None):
            given = [parameter(f"x{i}", a) if isinstance(a, Tensor) else a for i, a in enumerate(arguments)]
            result = cast(Callable[..., Any], function)(*given, **dict(options))
        single = isinstance(result, Node)
        return Graph([x for x in given if isinstance(x, Node)], [result] if single else result), single

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> Results:
        signature = tuple(argument.type if isinstance(argument, Node) else argument for argument in arguments)
        # The text tells apart numbers that compare equal, such as 0.0 and -0.0.
        body, single = body_for(signature, tuple(options.items()), repr((signature, options)))
        operands = [argument for argument in arguments if isinstance(argument, Node)]
        settings = tuple(OPERAND if isinstance(argument, Node) else argument for argument in arguments)
        node = COMPOSITE(*operands, name=function.__name__, body=body, settings=settings)
        results = tuple(item(node, position) for position in range(len(body.outputs)))
        return cast(Results, results[0] if single else results)

    return call
