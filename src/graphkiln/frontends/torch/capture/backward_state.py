"""Python state that a custom backward or a tensor hook reads. Dynamo reads it early, at the forward call.

State that is older than the frame may be changed by the caller before it runs the backward pass. State that the frame
made itself, and any state in a whole step, can only be changed by code that is traced too.

A checkpoint's recomputation reads state late as well. Every model reads its settings there, so the graph breaks only
for state that the frame changes, or that the user's source reassigns. The backward pass checks the rest.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import fx

from graphkiln.compat import dynamo
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, op_name
from graphkiln.frontends.torch.aten.naming import is_library
from graphkiln.frontends.torch.capture.checkpoints import has_recomputation
from graphkiln.frontends.torch.capture.custom_functions import is_library_object
from graphkiln.frontends.torch.capture.reassignments import reassigned_names
from graphkiln.frontends.torch.capture.retrace import Retrace
from graphkiln.frontends.torch.capture.state_watch import (
    CONTAINERS,
    Reader,
    source_reader,
    watching,
    watching_recomputation,
)

_DATA = int, float, complex, str, tuple, type(None), torch.Tensor, torch.dtype, np.ndarray, np.generic, *CONTAINERS
_LOADS = "LOAD_", "BINARY_", "CALL", "UNPACK_"
_SYMBOLS = torch.SymInt, torch.SymFloat


def may_read_state_late(module: fx.GraphModule, translator: Any, caller_runs_backward: bool) -> bool:
    names, effects = set(map(op_name, all_nodes(module))), translator.output.side_effects
    changed = (variable for variable in effects.id_to_variable.values() if effects.is_modified(variable))
    changed = (variable for variable in changed if not _is_context_variable(variable))
    is_recomputed = has_recomputation(module) and (caller_runs_backward or any(map(dynamo.is_old, changed)))
    return is_recomputed or not names.isdisjoint(("autograd_function_apply", "register_hook"))


def _is_context_variable(variable: Any) -> bool:
    """transformers sets and resets one in every call, to collect outputs. No recomputed value depends on it."""
    return "ContextVar" in _type_of(variable).__name__


def _is_in_checkpoint(tx: Any) -> bool:
    return any("checkpoint" in str(target) for _, target in tx.output.current_tracer.source_fn_stack)


def _is_in_backward(tx: Any) -> bool:
    """Dynamo traces nothing else in its strict mode."""
    return tx.strict_checks_fn is not None


def _type_of(variable: Any) -> type:
    try:
        kind: type = variable.python_type()
    except (NotImplementedError, dynamo.GraphBreak):
        return object
    return kind


def _is_holder(variable: Any) -> bool:
    is_object = isinstance(variable, dynamo.UserDefinedObjectVariable) and not inspect.isroutine(variable.value)
    is_context = isinstance(variable, dynamo.AutogradFunctionContextVariable)
    return (is_object and not is_context) or issubclass(_type_of(variable), CONTAINERS)


def _identity(effects: Any, variable: Any) -> int:
    """That of the real object, if there is one: Dynamo forgets the variables that it first made inside a hook."""
    if not dynamo.is_old(variable):
        return id(variable)
    return next((key for key, tracked in effects.id_to_variable.items() if tracked is variable), id(variable))


def _users_namespace(variable: Any) -> Any:
    """The module, class or function that a variable stands for, unless it is a library's."""
    for value in (vars(variable).get(slot) for slot in ("fn_cls", "value", "fn")):
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            return None if is_library_object(value) else value
    return None


@dataclass
class _Accesses:
    """The reads and writes of Python state in one trace.

    An attribute or a global is known by its name, and a cell or a container by its identity.
    """

    output: Any
    read: dict[str | int, Any] = field(default_factory=dict)
    written: set[str | int] = field(default_factory=set)  # of what is older than the frame
    is_overwritten: bool = False  # after it was read
    reads_own_state: bool = False
    callers_state: list[Reader | None] = field(default_factory=list)  # None for what cannot be found again
    recomputed_state: set[str] = field(default_factory=set)  # the expressions for what checkpoints read


class BackwardState:
    """Follows Dynamo's trace, to find Python state that the backward pass reads and that may change before it runs."""

    def __init__(self, retrace: Retrace, caller_runs_backward: bool) -> None:
        self._retrace, self._caller_runs_backward = retrace, caller_runs_backward
        self._accesses, self._refuses_all = _Accesses(None), False
        files = {code.co_filename for code in dynamo.current_translator().output.tracing_context.traced_code}
        self._reassigned = reassigned_names(files) if caller_runs_backward and retrace.may_break else set()
        self._tx: Any = None  # of the function whose instruction is being traced
        dynamo.patch_until_compiled(dynamo.patch_instruction_step, self._step)
        dynamo.patch_until_compiled(dynamo.patch_attribute_store, self._store_attr)
        dynamo.patch_until_compiled(dynamo.patch_mutation, self._mutation)
        dynamo.patch_until_compiled(dynamo.patch_hook_registration, self._register_hook)

    def needs_another_trace(self, module: fx.GraphModule) -> bool:
        accesses, reason = self._accesses, cast(Any, module.compile_subgraph_reason)
        # What follows a graph break may change the frame's own state unseen.
        may_change = accesses.is_overwritten or (accesses.reads_own_state and reason.graph_break)
        if self._retrace.may_break:
            is_news, self._refuses_all = may_change and not self._refuses_all, may_change or self._refuses_all
            return is_news
        can_watch = all(accesses.callers_state) and accesses.written.isdisjoint(accesses.read)
        if may_change or (accesses.callers_state and not can_watch):
            self._refuse(None)
        return False

    def watched(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """For a graph that was kept whole, though its backward pass reads what the caller can change."""
        accesses, frame_name = self._accesses, self._accesses.output.root_tx.f_code.co_name
        if accesses.recomputed_state:
            run = watching_recomputation(run, sorted(accesses.recomputed_state), frame_name)
        if not (readers := list(filter(None, accesses.callers_state))):
            return run
        names = [key for key in accesses.read if isinstance(key, str)]
        return watching(run, readers, names, frame_name)

    def _refuse(self, name: Any) -> None:
        state = f"`{name}`" if isinstance(name, str) else "Python state"
        self._retrace.refuse(f"the backward pass reads {state}, which may change after the forward call")

    def _step(self, stock: Callable[[Any], bool], tx: Any) -> bool:
        if self._accesses.output is not tx.output:
            self._accesses = _Accesses(tx.output)
        caller, self._tx, operands = self._tx, tx, tx.stack[-2:]
        try:
            goes_on, operation = stock(tx), tx.current_instruction.opname
            if operation == "STORE_SUBSCR" and _type_of(operands[1]) is str:  # `nn.Module` sets attributes in this way.
                self._note_write(operands[0].realize(), operands[1].as_python_constant())
            elif goes_on and operation.startswith(_LOADS) and (_is_in_backward(tx) or _is_in_checkpoint(tx)):
                self._note_load(tx, operands[-1] if operands else None)
        finally:
            self._tx = caller
        return goes_on

    def _note_load(self, tx: Any, owner: Any) -> None:
        operation, name, effects = tx.current_instruction.opname, tx.current_instruction.argval, tx.output.side_effects
        value = next((item.realize() for item in reversed(tx.stack) if _type_of(item) is not object), None)
        if value is None or (is_library(tx.f_code.co_filename) and operation in ("LOAD_GLOBAL", "LOAD_DEREF")):
            return
        is_holder, read = _is_holder(value), self._accesses.read
        is_data = is_holder or issubclass(_type_of(value), (*_DATA, *_SYMBOLS))
        if self._caller_runs_backward and not _is_in_backward(tx) and (is_data or _users_namespace(value)):
            self._note_recomputed(tx, owner, value)
        if is_holder and (value.source or (operation.startswith("LOAD_") and "FAST" not in operation)):
            read[_identity(effects, value)] = value
            self._note_state(name, value.source is not None, lambda: source_reader(value.source))
        if operation == "LOAD_DEREF":
            cell = tx.symbolic_locals[name]
            read[_identity(effects, cell)] = cell
            if is_data:
                self._note_state(name, dynamo.is_old(cell), lambda: value.source and source_reader(value.source))
        elif operation == "LOAD_CONST" and isinstance(name, str):  # for `getattr`
            read[name] = None
        elif operation == "LOAD_GLOBAL":
            read[name], scope = None, tx.f_globals
            if is_data:
                self._note_state(name, True, lambda: lambda _: scope.get(name))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            namespace = _users_namespace(owner := owner.realize())
            if namespace or _is_holder(owner):
                read[name] = None
            if namespace and is_data:
                self._note_state(name, True, lambda: lambda _: getattr(namespace, name, None))

    def _note_recomputed(self, tx: Any, owner: Any, value: Any) -> None:
        operation, name, accesses = tx.current_instruction.opname, tx.current_instruction.argval, self._accesses
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            is_old, spelling = owner.realize().source is not None, f".{name}"
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            is_old, spelling = operation == "LOAD_GLOBAL" or dynamo.is_old(tx.symbolic_locals[name]), name
        else:  # A call or a subscript may give a value that the frame has since replaced at its source.
            is_old, spelling = not (operation.startswith("LOAD_") or accesses.written), None
        if is_old and spelling in self._reassigned:
            self._retrace.refuse(
                f"a checkpoint's recomputation reads `{name}`, which may change after the forward call"
            )
        if is_old and value.source and name not in accesses.written and not tx.output.side_effects.is_modified(value):
            accesses.recomputed_state.add(value.source.name)

    def _note_state(self, name: Any, is_old: bool, make_reader: Callable[[], Reader | None]) -> None:
        is_callers = is_old and self._caller_runs_backward and _is_in_backward(self._tx)
        if self._refuses_all or (is_callers and self._retrace.may_break):
            self._refuse(name)
        if is_callers:
            self._accesses.callers_state.append(make_reader())
        self._accesses.reads_own_state |= not is_old and _is_in_backward(self._tx)

    def _store_attr(
        self, stock: Callable[..., None], effects: Any, item: Any, name: str, *args: Any, **kwargs: Any
    ) -> None:
        stock(effects, item, name, *args, **kwargs)
        if not isinstance(item, dynamo.AutogradFunctionContextVariable):
            self._note_write(item, _identity(effects, item) if name == "cell_contents" else name)

    def _mutation(self, stock: Callable[..., None], effects: Any, variable: Any) -> None:
        stock(effects, variable)
        self._note_write(variable, _identity(effects, variable))

    def _note_write(self, holder: Any, key: str | int) -> None:
        accesses = self._accesses
        if self._tx and not (_is_in_backward(self._tx) or _is_in_checkpoint(self._tx) or _is_context_variable(holder)):
            accesses.is_overwritten |= key in accesses.read and (dynamo.is_old(holder) or accesses.reads_own_state)
            if dynamo.is_old(holder):
                accesses.written.add(key)

    def _register_hook(self, stock: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_used = bool(tensor.as_proxy().node.users)
        try:
            return stock(tensor, *args, **kwargs)
        except dynamo.GraphBreak as error:
            # A hook on a graph's result misses the gradient from its uses inside the graph.
            error.skip_frame |= is_used
            raise
