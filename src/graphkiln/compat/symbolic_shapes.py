"""The internals of PyTorch's symbolic sizes, and of `torch.export`'s description of them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphkiln.compat.patches import PatchPoint, patch_point, patched
from graphkiln.compat.probes import probe, require

with probe():
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    def interpret(expression: Any, values: dict[Any, Any]) -> Any:
        """Evaluates a SymPy expression with Python's operators, so the values may be FX proxies."""
        return sympy_interp(PythonReferenceAnalysis, values, expression)


with probe():
    from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

    def visit_dynamic_shapes(
        visit: Callable[[Any, Any], None], module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
    ) -> None:
        """Calls `visit` with each input and its part of `torch.export`'s `dynamic_shapes`."""
        named = _combine_args(module, args, kwargs)
        inputs = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
        _tree_map_with_path(lambda _, leaf, dims: visit(leaf, dims), inputs, dynamic_shapes, tree_name="inputs")


with probe():
    patch_guard_production = patch_point(ShapeEnv, "produce_guards_verbose", "guards")
patch_float_truncation = patch_point(torch.SymFloat, "__int__")


with probe():
    from torch.fx.experimental.sym_node import SymNode

    _has_proxy_mode = functools.partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY)
    _OPERATIONS = "add", "sub", "mul", "int_floordiv", "sym_max", "eq", "ne", "lt", "le", "gt", "ge"

    def _operation(results: dict[Any, Any], stock: Callable[..., Any], left: Any, right: Any) -> Any:
        if type(right) is not SymNode or left.pytype is not int or right.pytype is not int or _has_proxy_mode():
            return stock(left, right)
        key = left.shape_env, left._expr, right._expr, left._hint, right._hint
        return results.get(key) or results.setdefault(key, stock(left, right))

    def _constant(results: dict[Any, Any], stock: Callable[..., Any], node: Any, number: int) -> Any:
        key = node.shape_env, type(number), number
        return results.get(key) or results.setdefault(key, stock(node, number))

    @contextmanager
    def arithmetic_remembered() -> Iterator[None]:
        """Each fake tensor computes its size in bytes with SymPy, and repeated layers ask for the same sums."""
        with ExitStack() as patches:
            for name in _OPERATIONS:
                patches.enter_context(patch_point(SymNode, name)(functools.partial(_operation, {})))
            patches.enter_context(patch_point(SymNode, "wrap_int")(functools.partial(_constant, {})))
            yield


def failed_exports_unprinted() -> AbstractContextManager[None]:
    """`torch.export` prints its whole graph so far when data decides a size."""

    def trace(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError as error:
            vars(error).pop("partial_fx_graph", None)
            raise

    return patched(torch.fx.Tracer, "trace", trace)


def comparison_patch_points(name: str) -> list[PatchPoint]:
    """For an operator of symbolic ints and floats, such as "lt"."""
    return [patch_point(kind, f"__{name}__") for kind in (torch.SymInt, torch.SymFloat)]


def original_expression(number: Any) -> Any:
    """A symbolic number's expression as it was made, before any symbol was replaced by an equal one."""
    return require(number.node, "_expr")
