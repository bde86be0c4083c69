"""Undoes PyTorch's 0/1 specialization: finds the dynamic sizes that need another exported graph at one or zero.

PyTorch takes a dynamic size to be at least two, so it records no guard for `if x.shape[0] == 1`, and gives `x[:2]` two
rows. So the comparisons that the model makes are noted, and the graph's shapes are inferred again at a size of one.
"""

import functools
import logging
import operator
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphkiln.compat import pytrees
from graphkiln.compat.dispatch import FakeTensorMode
from graphkiln.compat.symbolic_shapes import comparison_patch_points
from graphkiln.frontends.torch.aten.fx_graphs import body_of, example_of, examples_of

_SYMBOLIC = torch.SymInt, torch.SymFloat
_LAYERS = "torch.nn.", "torch.functional", "torch.distributions."  # The rest of PyTorch asks only about layouts.


class Comparison(NamedTuple):
    """A comparison of symbolic sizes that the model made while it was traced, and its result."""

    relation: Callable[[Any, Any], Any]
    difference: Any  # of its two sides, in the export's symbols
    outcome: bool

    def may_differ(self, symbol: Any, size: int, shape_env: ShapeEnv) -> bool:
        """At this size, for any positive values of the other symbols."""
        if symbol not in (difference := shape_env.replace(self.difference)).free_symbols:
            return False
        try:
            difference = difference.xreplace({symbol: sympy.Integer(size)})
        except ZeroDivisionError:
            return True
        return bool(self.relation(difference, 0) != sympy.S(self.outcome))


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, _SYMBOLIC) else sympy.Number(number + 0)


@contextmanager
def watching_comparisons() -> Iterator[list[Comparison]]:
    """Lists what the model's own code asks of sizes. SymPy may answer at once, so the question is noted whole."""
    comparisons: list[Comparison] = []

    def compare(relation: Callable[..., Any], stock: Callable[..., Any], left: Any, *others: Any) -> Any:
        result, caller = stock(left, *others), sys._getframe(2).f_globals.get("__name__", "")
        if caller.partition(".")[0] not in ("torch", "sympy") or caller.startswith(_LAYERS):
            outcome = result.node.hint if isinstance(result, torch.SymBool) else result
            if isinstance(outcome, bool):
                comparisons.append(Comparison(relation, _expression(left) - _expression(*others or [0]), outcome))
        return result

    relations = {"eq": sympy.Eq, "ne": sympy.Ne, "bool": sympy.Ne}
    relations |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
    with ExitStack() as patches:
        for name, relation in relations.items():
            for patch in comparison_patch_points(name):
                patches.enter_context(patch(functools.partial(compare, relation)))
        yield comparisons


@contextmanager
def tolerating_errors() -> Iterator[None]:
    """A model or an op may raise anything at such a size, and PyTorch would log it with a traceback."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(is_from_elsewhere := lambda record: record.thread != thread)
    try:
        with suppress(Exception):
            yield
    finally:
        log.removeFilter(is_from_elsewhere)


class _ShapeChecker(fx.Interpreter):
    """Runs a graph on fixed sizes, and raises where a shape or a number is not the traced one at those sizes."""

    def __init__(self, module: fx.GraphModule, sizes: Mapping[Any, Any]) -> None:
        super().__init__(module)
        self.extra_traceback, self._sizes = False, sizes

    def fixed(self, number: Any) -> Any:
        return number.node.expr.xreplace(self._sizes) if isinstance(number, _SYMBOLIC) else number

    def run_node(self, node: fx.Node) -> Any:
        if body := body_of(node):
            return _ShapeChecker(body, self._sizes).run
        result = super().run_node(node)
        if node.op == "call_function":
            for found, traced in zip(_numbers(result), map(self.fixed, _numbers(example_of(node))), strict=False):
                is_known = not isinstance(found, _SYMBOLIC) and not getattr(traced, "free_symbols", None)
                if is_known and float(found) != float(traced):
                    raise ValueError(f"{node} has {found} where it was traced with {traced}")
        return result


def _numbers(value: Any) -> Iterator[Any]:
    yield len(leaves := pytrees.tree_leaves(value))
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            yield from (leaf.ndim, *leaf.shape)
        elif isinstance(leaf, (int, float, *_SYMBOLIC)):
            yield leaf


def keeps_shapes(module: fx.GraphModule, sizes: Mapping[Any, int]) -> bool:
    """Whether each op has its traced shapes at these sizes, as a `squeeze` or a slice may not."""
    checker = _ShapeChecker(module, {symbol: sympy.Integer(size) for symbol, size in sizes.items()})

    def fixed(example: torch.Tensor) -> torch.Tensor:
        shape = [int(checker.fixed(size)) for size in example.shape]
        if example.is_contiguous():
            return torch.empty(shape, dtype=example.dtype, device=example.device)
        return torch.empty_strided(shape, example.stride(), dtype=example.dtype, device=example.device)

    with tolerating_errors(), FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        checker.run(*pytrees.tree_map_only(torch.Tensor, fixed, examples_of(module)), enable_io_processing=False)
        return True
    return False


def reshaping_symbols(
    module: fx.GraphModule, candidates: Collection[Any], least_sizes: Callable[[Collection[Any]], Mapping[Any, int]]
) -> set[Any]:
    """The symbols at which a size of one changes some shape, alone or together.

    `least_sizes` gives all symbols small values, and one to those that it is given.
    """
    found = {symbol for symbol in candidates if not keeps_shapes(module, least_sizes([symbol]))}
    rest = set(candidates) - found
    return found | rest if len(rest) > 1 and not keeps_shapes(module, least_sizes(rest)) else found
