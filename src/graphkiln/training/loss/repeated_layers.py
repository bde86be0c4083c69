"""Dynamo traces one of a model's repeated layers, and the others get copies of its nodes and of its guards.

A copy is what a trace would have given, provided that:

- the layers are built alike, and all that the trace read of the first has the same value in the other;
- the arguments, PyTorch's global state and the objects that the call used are alike, and the call left them so;
- it reached neither layer from outside, as in `self is layers[-1]`.

Dynamo's own `nested_compile_region` does not guard the later layers, so it would miss a hook that one of them gains.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import fx

from graphkiln.compat import dynamo, dynamo_layers
from graphkiln.compat.dispatch import FakeTensor
from graphkiln.compat.dynamo import ConstantVariable, SymNodeVariable, TensorVariable
from graphkiln.compat.probes import IncompatibleTorchError
from graphkiln.compat.training_bytecode import TupleVariable, is_unread, object_of
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.tracing.trace_cache import cacheable_state
from graphkiln.training.loss.deferred_calls import deferred_count
from graphkiln.training.loss.twin_layers import Twins

_ITEM = re.compile(r".*\['?\d+'?\]")  # the source of an item of a list of modules
_MAX_KINDS = 4  # of layers that one line calls


class _Unlike(Exception):
    """The call must be traced."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unlike


def _metadata(x: Any) -> object:
    _require(type(x) is FakeTensor and x.layout is torch.strided)
    return str((x.shape, x.stride(), x.storage_offset())), x.dtype, x.device, x.requires_grad, x.is_leaf, x.is_conj()


def _outline(tx: Any, variable: Any, leaves: dict[fx.Node, Any]) -> object:
    """What a trace can learn of an argument. Its tensors and symbolic numbers are added to `leaves`."""
    if is_unread(variable):
        return "unread", variable.source.name
    kind = type(variable := variable.realize())
    if kind is ConstantVariable:
        return repr(variable.value)
    if kind is TupleVariable:
        return [_outline(tx, item, leaves) for item in variable.items]
    _require(kind in (TensorVariable, SymNodeVariable) and variable not in tx.output.side_effects.store_attr_mutations)
    leaves.setdefault(node := variable.as_proxy().node, variable)
    facts = _metadata(example_of(node)) if kind is TensorVariable else str(example_of(node))
    return list(leaves).index(node), variable.python_type(), facts


class _Call:
    """A call of a layer, as far as a trace depends on more than the layer."""

    def __init__(self, tx: Any, layer: Any, args: Any, kwargs: Any) -> None:
        self.layer, self.name, self.leaves = layer, layer.source.name, dict[fx.Node, Any]()
        _require((state := cacheable_state()) and not tx.symbolic_torch_function_state.mode_stack)
        self._facts = state, list(kwargs), [_outline(tx, x, self.leaves) for x in (*args, *kwargs.values())]
        effects = tx.output.side_effects
        old = (item for item in effects.id_to_variable.items() if dynamo.is_old(item[1]))
        self.changed = {key: _writes(tx, x) for key, x in old if effects.is_modified(x)}  # by the object's id

    def is_like(self, other: "_Call", objects: Iterable[int]) -> bool:
        """For a layer that uses these objects."""
        pairs = ((self.changed.get(key, {}), other.changed.get(key, {})) for key in objects)
        return self._facts == other._facts and all(ours is not None and ours == theirs for ours, theirs in pairs)


def _writes(tx: Any, variable: Any) -> dict[str, object] | None:
    """The constants that the trace has put in an object's attributes, or None if it has made other changes."""
    # Any use of an object puts it on the stack, where it is seen. That does not hold for a global or a cell.
    _require(isinstance(variable, dynamo.UserDefinedObjectVariable))
    with suppress(_Unlike):
        stores, leaves = tx.output.side_effects.store_attr_mutations.get(variable), dict[fx.Node, Any]()
        _require(stores and type(variable) is dynamo.UserDefinedObjectVariable)
        writes = {name: _outline(tx, value, leaves) for name, value in stores.items()}
        return None if leaves else writes
    return None


def _modules_in(value: Any) -> list[torch.nn.Module]:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    items = items if isinstance(items, list | tuple | set) else [value]
    return [module for item in items if isinstance(item, torch.nn.Module) for module in item.modules()]


class _Template:
    """The trace of one call."""

    def __init__(self, tx: Any, call: _Call, reads: dict[Any, tuple[Any, Any]]) -> None:
        self.call, self._tx, self._reads = call, tx, reads
        self._earlier_nodes, self._counts = set(tx.output.graph.nodes), self._effect_counts()
        self.seen: dict[int, Any] = {}  # the variables with a source that have been on the stack, by id

    def _effect_counts(self) -> object:
        return deferred_count(self._tx), len(self._tx.output.random_calls)

    def finish(self, call_again: _Call, result: Any) -> None:
        _require(self._effect_counts() == self._counts)
        nodes = (node for node in self._tx.output.graph.nodes if node not in self._earlier_nodes)
        self._nodes = dict.fromkeys(node for node in nodes if node.op != "placeholder")
        _require(not any(node.op == "get_attr" or node.meta.get("unbacked_bindings") for node in self._nodes))
        self._operands = {x for node in self._nodes for x in node.all_input_nodes if x not in self._nodes}
        others = self._operands - self.call.leaves.keys()
        _require(all(node.op == "placeholder" or isinstance(example_of(node), torch.SymInt) for node in others))
        self._result, results = result, dict[fx.Node, Any]()
        self._result_facts = _outline(self._tx, result, results)
        self._require_fresh([node for node in results if node not in self.call.leaves])
        values = (self._reads.get(variable.source, (object_of(variable),))[0] for variable in self.seen.values())
        self._objects = {id(value): set(map(id, _modules_in(value))) for value in values}  # with the modules in each
        _require(call_again.is_like(self.call, self._objects))

    def _require_fresh(self, results: list[fx.Node]) -> None:
        """A copy's results are clones, since each needs an example value of its own."""
        tensors = [x for x in map(example_of, {*self._operands, *self.call.leaves}) if isinstance(x, torch.Tensor)]
        for node in results:
            _require(node in self._nodes and isinstance(result := example_of(node), torch.Tensor))
            _require(_metadata(result) == _metadata(result.clone()))
            _require(all(result.untyped_storage() is not x.untyped_storage() for x in tensors))
            tensors.append(result)

    @functools.cached_property
    def _knowledge(self) -> tuple[list[Any], list[Any], list[Any], Callable[[Any], list[Any]]]:
        """The layer's guards, the dicts whose order matters, all its sources, and what these give for a layer."""
        name, output = self.call.name, self._tx.output
        guards = [guard for guard in output.guards if guard.originating_source and name in guard.name]
        key_orders = [source for source in output.guard_on_key_order if name in source.name]
        read = (source for source in self._reads if name in source.name)
        sources = list(dict.fromkeys([*(guard.originating_source for guard in guards), *read]))
        code = compile(f"[{', '.join(source.name.replace(name, 'layer') for source in sources)}]", "<layer>", "eval")
        scope = {**dynamo.guard_helpers(), "L": output.local_scope, "G": output.global_scope}
        return guards, key_orders, sources, lambda layer: eval(code, scope | {"layer": layer})

    def _paired(self, call: _Call) -> dict[Any, tuple[Any, Any]]:
        """What each source gives for the two layers."""
        first, second, twins = self.call.layer.value, call.layer.value, Twins()
        _require(call.is_like(self.call, self._objects) and twins.match(first, second))
        guards, _, sources, evaluate = self._knowledge
        try:
            values = dict(zip(sources, zip(evaluate(first), evaluate(second), strict=True), strict=True))
        except (AttributeError, LookupError):  # Some guards are about what is absent.
            raise _Unlike from None
        _require(all(twins.match(*pair) for pair in values.values()))
        compared = (values[guard.originating_source] for guard in guards if dynamo_layers.is_by_identity(guard))
        _require(all(ours is theirs for ours, theirs in compared))
        owners = {id(x): y.name for pair in twins.pairs.values() for x, y in zip(pair, (self.call, call), strict=True)}
        _require(owners.keys().isdisjoint((*call.changed, *twins.shared)))
        _require(all(key in twins.pairs or inside.isdisjoint(owners) for key, inside in self._objects.items()))
        for source, (value, _) in self._reads.items():  # What the first has of its own must have no other use.
            _require(value is first or value is second or owners.get(id(value), "") in source.name)
        return values

    def copy_for(self, call: _Call) -> Any:
        tx, values = self._tx, self._paired(call)
        rebased = dynamo_layers.rebasing(self.call.layer.source, call.layer.source)
        copies = dict(zip(self.call.leaves, call.leaves, strict=True))
        for source, (_, value) in values.items():
            ours = self._reads.get(source, (None, None))[1]
            if isinstance(value, torch.Tensor):
                theirs = dynamo_layers.read(tx, rebased(source), value)
                ours = ours or dynamo_layers.read(tx, source, values[source][0])
                _require(_outline(tx, ours, {}) == _outline(tx, theirs, {}))
                _require(copies.setdefault(ours.as_proxy().node, theirs.as_proxy().node) is theirs.as_proxy().node)
            elif isinstance(value, int | float):  # A symbol has its guards elsewhere.
                _require(not ours or is_unread(ours) or ours.is_python_constant())
        dynamo_layers.copy_guards(tx.output, *self._knowledge[:2], rebased)
        paths = [dynamo_layers.module_path(each.layer) for each in (self.call, call)]
        for node in self._nodes:
            dynamo_layers.copy_node(node, copies, *paths)
        return self._copied_result(self._result, copies, dict(call.leaves))

    def _copied_result(self, variable: Any, copies: dict[fx.Node, fx.Node], variables: dict[fx.Node, Any]) -> Any:
        if type(variable) is TupleVariable:
            return TupleVariable([self._copied_result(item, copies, variables) for item in variable.items])
        if is_unread(variable) or variable.is_python_constant():
            return variable
        if (node := copies[variable.as_proxy().node]) not in variables:
            output = self._tx.output
            clone = output.create_proxy("call_method", "clone", (fx.Proxy(node, output.current_tracer),), {})
            variables[node] = dynamo.wrap_fx_proxy(self._tx, clone)
        return variables[node]


class _Layers:
    """Follows the traces of one frame."""

    def __init__(self) -> None:
        self._output: Any = None
        self._may_copy = True

    def _follow(self, tx: Any) -> None:
        if tx.output is not self._output:
            self._output, self._has_copied = tx.output, False
            self._reads: dict[Any, tuple[Any, Any]] = {}  # the value and the variable of each source
            self._templates: dict[Any, list[_Template]] = defaultdict(list)
            self._open: list[_Template] = []

    def read(self, stock: Callable[..., Any], builder: Any, value: Any) -> Any:
        self._follow(builder.tx)
        self._reads[builder.source] = value, (variable := stock(builder, value))
        return variable

    def step(self, stock: Callable[..., bool], tx: Any) -> bool:
        self._follow(tx)
        for template in self._open:
            if tx.stack and getattr(tx.stack[-1], "source", None):
                template.seen[id(tx.stack[-1])] = tx.stack[-1]
        return stock(tx)

    def call_torch(self, stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value is torch.autograd.grad:  # It follows the example values, which copies share.
            self._may_copy = False
            if self._has_copied:
                dynamo.restart_trace("the loss function differentiates through repeated layers")
        return stock(function, tx, args, kwargs)

    def call_module(self, stock: Callable[..., Any], layer: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_layer = layer.source and _ITEM.fullmatch(layer.source.name) and any(True for _ in layer.value.children())
        if not (is_layer and self._may_copy and tx.output.is_root_tracer()):
            return stock(layer, tx, args, kwargs)
        try:
            call = _Call(tx, layer, args, kwargs)
        except _Unlike:
            call = None
        if not call:
            return stock(layer, tx, args, kwargs)
        templates = self._templates[tx, tx.instruction_pointer]
        for template in reversed(templates[-_MAX_KINDS:]):
            with suppress(_Unlike):
                result, self._has_copied = template.copy_for(call), True
                return result
        self._open.append(template := _Template(tx, call, self._reads))
        try:
            result = stock(layer, tx, args, kwargs)
        finally:
            self._open.pop()
        with suppress(_Unlike):
            template.finish(_Call(tx, layer, args, kwargs), result)
            templates.append(template)
        return result


@contextmanager
def layers_traced_once() -> Iterator[None]:
    layers = _Layers()
    with ExitStack() as patches:
        with suppress(IncompatibleTorchError):
            patches.enter_context(dynamo_layers.patch_read(layers.read))
            patches.enter_context(dynamo.patch_instruction_step(layers.step))
            patches.enter_context(dynamo.patch_torch_call(layers.call_torch))
            patches.enter_context(dynamo_layers.patch_module_call(layers.call_module))
        yield
