"""An interpreter for FX graphs, which tells a trace the user's source line for each op."""

import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import fx

from graphkiln.compat import autograd
from graphkiln.frontends.torch.aten.fx_graphs import op_name
from graphkiln.frontends.torch.aten.naming import source_of

current_source: ContextVar[str | None] = ContextVar("current_source", default=None)


def _leave_transforms(values: dict[fx.Node, Any]) -> None:
    """A graph enters and leaves each of `torch.func`'s transforms by separate nodes, and an error may come between."""
    exits: list[Callable[[], Any]] = []
    for node, value in values.items():
        name = op_name(node) if node.op == "call_function" else ""
        if name.endswith("_increment_nesting"):
            exits.append(autograd.transform_exit(name))
        elif name == "_enter_dual_level":
            exits.append(functools.partial(autograd.exit_dual_level, level=value))
        elif name.endswith(("_decrement_nesting", "_exit_dual_level")):
            exits.pop()
        elif name == "_saved_tensors_hooks_disable":
            autograd.enable_saved_tensors_hooks()
    for leave in reversed(exits):
        leave()


def run_graph(module: fx.GraphModule, *inputs: Any) -> Any:
    """The same as `module(*inputs)`. Use it inside a traced function, so that each op gets its source line."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    previous = current_source.set(None)
    try:
        for node in module.graph.nodes:
            args: Any
            kwargs: Any
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            current_source.set(source_of(node))
            match node.op:
                case "call_function":
                    values[node] = node.target(*args, **kwargs)
                case "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                case "call_module":
                    values[node] = module.get_submodule(node.target)(*args, **kwargs)
                case "get_attr":
                    values[node] = operator.attrgetter(node.target)(module)
                case "output":
                    return args[0]
    except Exception:
        _leave_transforms(values)
        raise
    finally:
        current_source.reset(previous)
