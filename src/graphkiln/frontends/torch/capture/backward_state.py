"""Python state that a custom backward or a tensor hook reads. Dynamo reads it early, at the forward call.

State that is older than the frame may be changed by the caller before it runs the backward pass. State that the frame
made itself, and any state in a whole step, can only be changed by code that is traced too.
"""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.misc import AutogradFunctionContextVariable

from graphkiln.frontends.torch.capture.custom_functions import is_library_object
from graphkiln.frontends.torch.capture.retrace import Retrace
from graphkiln.frontends.torch.fx_graphs import all_nodes, op_name
from graphkiln.frontends.torch.naming import is_library

_CONTAINERS = list, dict, set, deque
_DATA = int, float, complex, str, tuple, type(None), torch.Tensor, torch.dtype, np.ndarray, np.generic, *_CONTAINERS
_SYMBOLS = torch.SymInt, torch.SymFloat


def has_python_backward(module: fx.GraphModule) -> bool:
    return any(op_name(node) in ("autograd_function_apply", "register_hook") for node in all_nodes(module))


def _is_in_backward(tx: Any) -> bool:
    """Dynamo traces nothing else in its strict mode."""
    return tx.strict_checks_fn is not None


def _type_of(variable: Any) -> type:
    try:
        kind: type = variable.python_type()
    except NotImplementedError:
        return object
    return kind


def _is_holder(variable: Any) -> bool:
    is_object = isinstance(variable, UserDefinedObjectVariable) and not inspect.isroutine(variable.value)
    is_context = isinstance(variable, AutogradFunctionContextVariable)
    return (is_object and not is_context) or issubclass(_type_of(variable), _CONTAINERS)


def _identity(effects: Any, variable: Any) -> int:
    """That of the real object, if there is one: Dynamo forgets the variables that it first made inside a hook."""
    return next((key for key, tracked in effects.id_to_variable.items() if tracked is variable), id(variable))


def _is_users_namespace(variable: Any) -> bool:
    value = getattr(variable, "fn_cls", None) or getattr(variable, "value", None) or getattr(variable, "fn", None)
    return (inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)) and (
        not is_library_object(value)
    )


class BackwardState:
    def __init__(self, retrace: Retrace, caller_runs_backward: bool) -> None:
        self._retrace, self._caller_runs_backward = retrace, caller_runs_backward
        self._names: set[str] = set()  # of the attributes and globals that were read
        self._holders: dict[int, Any] = {}  # the cells and containers that were read
        self._attempt: Any = None
        self._is_changed = self._refuses_all = False
        retrace.patch(InstructionTranslatorBase, "step", self._step)
        retrace.patch(SideEffects, "store_attr", self._store_attr)
        retrace.patch(SideEffects, "mutation", self._mutation)
        retrace.patch(TensorVariable, "_method_register_hook", self._register_hook)

    def needs_another_trace(self, module: fx.GraphModule) -> bool:
        """What follows a graph break may change the frame's own state unseen."""
        reason: Any = module.compile_subgraph_reason
        is_exposed = self._is_changed or (bool(self._holders) and reason.graph_break)
        if is_exposed and self._retrace.may_break and not self._refuses_all:
            self._refuses_all = True
            return True
        if is_exposed and not self._retrace.may_break:
            self._retrace.refuse(
                "a custom backward or a hook reads Python state that may change after the forward call"
            )
        return False

    def _step(self, stock: Callable[[Any], bool], tx: Any) -> bool:
        if self._attempt is not tx.output:
            self._attempt, self._names, self._holders, self._is_changed = tx.output, set(), {}, False
        if not _is_in_backward(tx):
            return stock(tx)
        owner = tx.stack[-1] if tx.stack else None
        goes_on = stock(tx)
        if goes_on and tx.stack and tx.current_instruction.opname.startswith(("LOAD_", "BINARY_", "CALL", "UNPACK_")):
            self._note_load(tx, owner)
        return goes_on

    def _note_load(self, tx: Any, owner: Any) -> None:
        operation, name = tx.current_instruction.opname, tx.current_instruction.argval
        value = next((item.realize() for item in reversed(tx.stack) if _type_of(item) is not object), None)
        if value is None or (is_library(tx.f_code.co_filename) and operation in ("LOAD_GLOBAL", "LOAD_DEREF")):
            return
        is_data = _is_holder(value) or issubclass(_type_of(value), (*_DATA, *_SYMBOLS))
        is_from_outside = value.source or (operation.startswith("LOAD_") and "FAST" not in operation)
        if _is_holder(value) and is_from_outside:
            self._note_holder(value, is_old=value.source is not None, name=name)
        if operation == "LOAD_DEREF" and is_data:
            cell = tx.symbolic_locals[name]
            self._note_holder(cell, isinstance(cell.mutation_type, AttributeMutationExisting), name)
        elif operation == "LOAD_CONST" and isinstance(name, str):  # for `getattr`
            self._names.add(name)
        elif operation == "LOAD_GLOBAL":
            self._note_name(name, is_old=is_data)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and (_is_holder(owner) or _is_users_namespace(owner)):
            self._note_name(name, is_old=is_data and not _is_holder(owner))

    def _note_holder(self, holder: Any, is_old: bool, name: Any) -> None:
        self._holders[_identity(self._attempt.side_effects, holder)] = holder
        self._refuse_if(self._refuses_all or (is_old and self._caller_runs_backward), name)

    def _note_name(self, name: str, is_old: bool) -> None:
        self._names.add(name)
        self._refuse_if(is_old and self._caller_runs_backward, name)

    def _refuse_if(self, may_change: bool, name: Any) -> None:
        if may_change:
            state = f"`{name}`" if isinstance(name, str) else "Python state"
            self._retrace.refuse(f"a custom backward or a hook reads {state}, which may change after the forward call")

    def _store_attr(
        self, stock: Callable[..., None], effects: Any, item: Any, name: str, *args: Any, **kwargs: Any
    ) -> None:
        stock(effects, item, name, *args, **kwargs)
        if not isinstance(item, AutogradFunctionContextVariable):
            self._note_write(name in self._names or (name == "cell_contents" and self._was_read(effects, item)))

    def _mutation(self, stock: Callable[..., None], effects: Any, variable: Any) -> None:
        stock(effects, variable)
        self._note_write(self._was_read(effects, variable))

    def _was_read(self, effects: Any, variable: Any) -> bool:
        return bool(self._holders) and _identity(effects, variable) in self._holders

    def _note_write(self, was_read: bool) -> None:
        if was_read and not _is_in_backward(InstructionTranslator.current_tx().output.current_tx):
            self._is_changed = True

    def _register_hook(self, stock: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_used = bool(tensor.as_proxy().node.users)
        try:
            return stock(tensor, *args, **kwargs)
        except exc.Unsupported as error:
            error.skip_frame |= (
                is_used  # A hook on a graph's result misses the gradient from its uses inside the graph.
            )
            raise
