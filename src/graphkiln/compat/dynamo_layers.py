"""What it takes to repeat Dynamo's trace of one module for another: its sources, its guards and its node metadata."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from graphkiln.compat.patches import patch_point
from graphkiln.compat.probes import probe, require

with probe():
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

    patch_module_call = patch_point(UnspecializedNNModuleVariable, "call_function", "tx", "args", "kwargs")
    patch_read = patch_point(VariableBuilder, "__call__", "value")

    def read(tx: Any, source: Any, value: Any) -> Any:
        """The variable for an object, with its guards, and its placeholder if it is a tensor."""
        return VariableBuilder(tx, source)(value)

    def module_path(variable: Any) -> str:
        """As the metadata of nodes has it."""
        name = require(variable, "get_nn_module_stack_source")().name
        return re.sub(r"\._modules\['([^']+)'\]", r".\1", name)


with probe():
    from torch._dynamo.guards import install_guard
    from torch._guards import Guard, Source

    def rebasing(old: Any, new: Any) -> Callable[[Any], Any]:
        """Turns each source that leads through `old` into the one that leads through `new`."""
        old, new = _unwrapped(old), _unwrapped(new)

        @functools.cache
        def rebased(source: Any) -> Any:
            if not isinstance(source, Source) or old.name not in source.name:
                return source
            if _unwrapped(source) is source and source.name == old.name:
                return new
            parts = {name: rebased(part) for name, part in vars(source).items() if isinstance(part, Source)}
            return dataclasses.replace(source, **parts)

        return rebased

    def _unwrapped(source: Any) -> Any:
        while (base := getattr(source, "base", None)) and base.name == source.name:
            source = base
        return source

    def copy_guards(output: Any, guards: Iterable[Any], key_orders: Iterable[Any], rebased: Callable[..., Any]) -> None:
        """Reading a tensor guards it, so those guards are left out."""
        for guard in guards:
            check, kind = guard.create_fn, guard.create_fn_name()
            if kind == "DUPLICATE_INPUT":
                check = functools.partial(check.func, source_b=rebased(check.keywords["source_b"]))
            if kind != "TENSOR_MATCH":
                install_guard(Guard(rebased(guard.originating_source), check, user_stack=guard.user_stack))
        output.guard_on_key_order.update(map(rebased, key_orders))


def is_by_identity(guard: Any) -> bool:
    return guard.create_fn_name() in ("ID_MATCH", "NN_MODULE")


def copy_node(node: fx.Node, copies: dict[fx.Node, fx.Node], old_path: str, new_path: str) -> None:
    """The copy belongs to another module, and shares the node's example value."""
    copies[node] = copy = node.graph.node_copy(node, lambda operand: copies.get(operand, operand))
    modules = node.meta.get("nn_module_stack", {}).items()
    copy.meta["nn_module_stack"] = {key: (path.replace(old_path, new_path), kind) for key, (path, kind) in modules}
