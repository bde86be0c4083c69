"""Custom autograd functions that are differentiated in other ways than by one backward pass.

Under `torch.func` and forward mode, Dynamo inlines `forward` and drops the custom rules. For a second derivative, its
copy of `backward` has lost the history of the saved tensors. So the graph gets a call of the function itself.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from graphkiln.compat import autograd, dynamo
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, example_of, op_name
from graphkiln.frontends.torch.capture.retrace import Retrace

_METHODS = "forward", "setup_context", "backward", "vjp", "jvp", "vmap"


def is_library_object(value: Any) -> bool:
    """A module, function or class of PyTorch, NumPy or Python itself."""
    if not (inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)):
        return False
    package = str(value.__name__ if inspect.ismodule(value) else value.__module__).partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _is_transforming() -> bool:
    return autograd.are_transforms_active() or autograd.is_forward_mode_active()


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def may_be_transformed(module: fx.GraphModule, translator: Any) -> bool:
    names = set(map(op_name, all_nodes(module)))
    if not _is_transforming() and not any(name.endswith(("increment_nesting", "dual_level")) for name in names):
        return False
    forwards = {getattr(function.forward, "__code__", None) for function in _subclasses(torch.autograd.Function)}
    is_inlined = not forwards.isdisjoint(translator.output.tracing_context.traced_code)
    return is_inlined or "trampoline_autograd_apply" in names


def _is_self_contained(function: Any) -> bool:
    """Whether its methods name nothing but PyTorch and `math`. Dynamo guards nothing that an opaque call reads."""
    methods = [getattr(function, name) for name in _METHODS]
    own = [method for method in methods if not is_library_object(method)]
    if not all(map(inspect.isfunction, own)):
        return False
    codes = [method.__code__ for method in own]
    if any(inspect.iscode(constant) for code in codes for constant in code.co_consts):
        return False
    named = [inspect.getclosurevars(method) for method in own]
    values = [value for names in named for value in (*names.globals.values(), *names.nonlocals.values())]
    return all(inspect.ismodule(value) and value.__name__.partition(".")[0] in ("torch", "math") for value in values)


def _apply(
    retrace: Retrace, builds_graph: bool, stock: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if not (builds_graph or _is_transforming()):
        return stock(variable, tx, args, kwargs)
    if not _is_self_contained(variable.fn_cls):
        retrace.refuse(f"{variable.fn_cls.__name__} uses outside names, under torch.func or a second derivative")
    return dynamo.opaque_apply(variable, tx, args, kwargs)


def apply_whole_if_transformed(stock: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch 2.15 fails on a custom function under `vmap` before any backend is called."""
    if _is_transforming():
        return dynamo.opaque_apply(variable, tx, args, kwargs)
    return stock(variable, tx, args if _may_tell_views_apart(variable.fn_cls) else _distinct(tx, args), kwargs)


def _may_tell_views_apart(function: Any) -> bool:
    codes = [getattr(getattr(function, name), "__code__", None) for name in ("forward", "setup_context", "backward")]
    steps = (step for code in filter(None, codes) for step in dis.get_instructions(code))
    return any(step.opname == "IS_OP" or step.argval in ("id", "mark_dirty") for step in steps)


def _distinct(tx: Any, args: Any) -> list[Any]:
    """Dynamo refuses a tensor that is passed twice, so a view of it takes the second place."""
    seen: set[int] = set()

    def distinct(argument: Any) -> Any:
        if not isinstance(argument, dynamo.TensorVariable):
            return argument
        if (key := id(example_of(argument.as_proxy().node))) in seen:
            return argument.call_method(tx, "view_as", [argument], {})
        seen.add(key)
        return argument

    return list(map(distinct, args))


def keep_derivatives(retrace: Retrace, module: fx.GraphModule) -> None:
    gradients = [node for node in all_nodes(module) if node.target is torch.autograd.grad]
    builds_graph = any(node.kwargs.get("create_graph") or any(node.args[4:5]) for node in gradients)
    dynamo.patch_until_compiled(dynamo.patch_function_apply, functools.partial(_apply, retrace, builds_graph))
