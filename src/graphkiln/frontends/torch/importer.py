"""The second phase of a trace: turns recorded ATen ops into a pure IR graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.frontends.torch.aliases import Alias
from graphkiln.frontends.torch.fake_inputs import FakeInputs
from graphkiln.frontends.torch.fallbacks import Unsupported
from graphkiln.frontends.torch.host import Given, describe_call
from graphkiln.frontends.torch.layouts import Layout, dtype_of
from graphkiln.frontends.torch.lowerings import LOWERINGS, VIEWS, is_view
from graphkiln.frontends.torch.lowerings.registry import Context, Live, fit
from graphkiln.frontends.torch.recording import Call, Recording, Snapshot
from graphkiln.frontends.torch.schemas import by_name, leaves, map_leaves, positional_defaults, written_names
from graphkiln.frontends.torch.signature import Signature
from graphkiln.ir import Graph, Node, located, ops
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.symbolic import Expr, Size, at_most, product

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What these say is already in a result's layout.
_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


class Result(NamedTuple):
    """One result of the traced function. `value` and `memory` count the graph's outputs."""

    kind: str  # "constant" (None or a size), "number", "tensor", "input", or "view" of an input
    value: Any
    layout: Layout | None = None
    memory: int = -1  # for a "tensor", its whole storage
    position: int = -1  # of the input, or of the first result that is the same tensor


class Imported(NamedTuple):
    """A traced function. The parameters are the tensor inputs' memory, then the random seed."""

    graph: Graph
    signature: Signature
    results: tuple[Result, ...]
    mutations: tuple[tuple[int, int], ...]  # (an input's position, the output that holds its final memory)
    device: str  # the GPU, if any tensor lies on one

    def to_json(self) -> str:
        return to_json(self)

    @staticmethod
    def from_json(text: str) -> "Imported":
        graph, signature, results, *rest = from_json(text)
        results = [Result(kind, x, layout and Layout(*layout), *more) for kind, x, layout, *more in results]
        return Imported(graph, Signature.from_tuples(*signature), tuple(results), *rest)


def import_recording(recording: Recording, fakes: FakeInputs) -> Imported:
    return _Importer(recording, fakes).imported()


class _Importer:
    def __init__(self, recording: Recording, fakes: FakeInputs) -> None:
        self._recording, self._fakes = recording, fakes
        self._translator = fakes.translator()
        self._aliases: dict[Snapshot, Alias] = {}
        self._input_roots: dict[Alias, int] = {}
        self._parameters: list[Node] = []
        self._outputs: list[Node] = []
        self._device = "cpu"
        for position, given in enumerate(recording.inputs):
            if isinstance(given, Snapshot):
                layout = self._layout(given)
                self._parameters.append(ops.parameter(f"input{position}", layout.physical))
                self._aliases[given] = Alias.over(self._parameters[-1], layout)
                self._input_roots[self._aliases[given].root] = position
        self._context = Context()

    def imported(self) -> Imported:
        for call in self._recording.calls:
            with located(call.source):
                self._import(call)
        effects = self._context.effects
        for assertions in self._fakes.shape_env.deferred_runtime_asserts.values():
            for each in assertions:
                effects.check(self._translator.scalar(each.expr), RuntimeError, f"expected {each.expr}")
        results = self._results()
        mutations = tuple((i, self._output(root.read())) for root, i in self._input_roots.items() if root.writes)
        graph = Graph([*self._parameters, self._context.seed], self._outputs, effects.tokens())
        return Imported(graph, self._fakes.signature(self._translator), results, mutations, self._device)

    def _size(self, number: Any) -> Size:
        return number if type(number) is int else self._translator.size(number.node.expr)

    def _layout(self, tensor: Snapshot) -> Layout:
        shape, strides = tuple(map(self._size, tensor.shape)), tuple(map(self._size, tensor.strides))
        if tensor.device not in ("cpu", self._device):
            if self._device != "cpu":
                raise Unsupported(f"one graph has tensors on {self._device} and on {tensor.device}")
            self._device = tensor.device
        return Layout(dtype_of(tensor.dtype), shape, strides, self._size(tensor.offset), tensor.device)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Snapshot):
            return self._aliases[value].read()
        if not isinstance(value, _SYMBOLIC):
            return value
        try:
            return self._size(value)
        except Unsupported:
            return Live(self._translator.scalar(value.node.expr))

    def _import(self, call: Call) -> None:
        args = map_leaves(self._argument, call.args)
        args += positional_defaults(call.op)[len(args) :]
        layouts = [self._layout(each) if isinstance(each, Snapshot) else None for each in call.results]
        if is_view(call.op):
            self._import_view(call, args, layouts)
            return
        context, values = self._context, NotImplemented
        context.begin([each and each.tensor for each in layouts])
        if call.op in LOWERINGS:
            options = {name: each for name, each in call.kwargs.items() if name not in _PLACEMENT}
            values = LOWERINGS[call.op](context, *args, **map_leaves(self._argument, options))
        if values is NotImplemented:
            self._import_host_op(call, layouts)
            return
        for position, value in context.writes.items():
            self._write(call.args[position], value)
        for result, layout, value in zip(call.results, layouts, leaves(values), strict=False):
            if isinstance(result, _SYMBOLIC):
                self._translator.items[result.node._expr] = value
            elif layout and result not in self._aliases:
                value = ops.constant(0, layout.dtype) if value is None else ops.cast(value, layout.dtype)
                self._aliases[result] = Alias.holding(fit(value, layout.shape), layout)

    def _write(self, target: Snapshot, value: Node) -> None:
        alias = self._aliases[target]
        shape, strides = alias.layout.shape, alias.layout.strides
        if 0 not in shape and any(n != 1 and step == 0 for n, step in zip(shape, strides, strict=True)):
            raise Unsupported("an expanded tensor is written to")  # Eager raises, for most ops.
        alias.write(fit(ops.cast(value, alias.layout.dtype), alias.layout.shape))

    def _import_view(self, call: Call, args: list[Any], layouts: list[Any]) -> None:
        base = self._aliases[call.args[0]]
        if call.op in VIEWS:
            views = VIEWS[call.op](layouts, *args)
            aliases = [base.viewed(view, layout) for view, layout in zip(views, layouts, strict=True)]
        else:
            if any(layout.dtype is not base.root.layout.dtype for layout in layouts):
                raise Unsupported(f"{call.op} of a reinterpreted tensor is not supported")
            if call.op is aten.as_strided.default:
                self._require_inside(base, layouts[0], absolute=args[3] is not None)
            aliases = [base.restrided(layout) for layout in layouts]
        self._aliases.update(zip(call.results, aliases, strict=True))

    def _require_inside(self, base: Alias, layout: Layout, absolute: bool) -> None:
        if absolute and base.root in self._input_roots:
            raise Unsupported("as_strided gives an offset into the storage of an input")
        if not at_most(layout.offset + layout.span, product(base.root.layout.shape)):
            raise Unsupported("as_strided may reach outside its tensor")

    def _import_host_op(self, call: Call, layouts: list[Any]) -> None:
        operands: list[Node] = []
        sizes: list[Size] = []
        written: list[Snapshot] = []
        named = by_name(call.op, call.args, call.kwargs)
        targets = [each for name in written_names(call.op) for each in leaves(named.get(name)) if each]
        roots = [self._aliases[each].root for each in leaves(named) if isinstance(each, Snapshot)]
        if any(roots.count(self._aliases[each].root) > 1 for each in targets):
            raise Unsupported(f"{call.op} writes to a tensor that shares memory with another argument")
        if any(each is not None and not isinstance(each, Snapshot) for each in call.results):
            raise Unsupported(f"{call.op} returns a Python value")

        def given(original: Any) -> Any:
            value = self._argument(original)
            if isinstance(value, Expr):
                sizes.append(value)
                return Given("size", len(sizes) - 1)
            if not isinstance(value, Node | Live):
                return value
            operands.append(value.node if isinstance(value, Live) else value)
            if isinstance(value, Node) and original in targets:
                written.append(original)
                return Given("written", len(operands) - 1, original.device)
            if isinstance(value, Live):
                return Given("number", len(operands) - 1)
            return Given("tensor", len(operands) - 1, original.device)

        kept = [i for i, each in enumerate(call.results) if each and each not in self._aliases]
        text = describe_call(call.op, map_leaves(given, call.args), map_leaves(given, call.kwargs), kept)
        types = [layouts[i].tensor for i in kept] + [self._aliases[each].layout.tensor for each in written]
        values = self._context.effects.host(str(call.op), text, operands, types, sizes)
        for position, value in zip(kept, values, strict=False):
            self._aliases[call.results[position]] = Alias.holding(value, layouts[position])
        for target, value in zip(written, values[len(kept) :], strict=True):
            self._write(target, value)

    def _output(self, value: Node) -> int:
        self._outputs.append(value)
        return len(self._outputs) - 1

    def _results(self) -> tuple[Result, ...]:
        results: list[Result] = []
        memories: dict[Alias, int] = {}
        firsts: dict[Snapshot, int] = {}
        inputs: Sequence[Any] = self._recording.inputs
        for result in self._recording.results:
            value = self._argument(result)
            if isinstance(value, Live):
                results.append(Result("number", self._output(value.node)))
            elif not isinstance(value, Node):
                if not isinstance(value, int | float | Expr | None):
                    raise Unsupported(f"a result of type {type(value).__name__} is not supported")
                results.append(Result("constant", value))
            elif (position := self._input_roots.get((alias := self._aliases[result]).root)) is not None:
                kind = "input" if result is inputs[position] else "view"
                results.append(Result(kind, self._output(value), alias.layout, position=position))
            else:
                if alias.root not in memories:
                    memories[alias.root] = self._output(alias.memory().read())
                first = firsts.setdefault(result, len(results))
                results.append(Result("tensor", self._output(value), alias.layout, memories[alias.root], first))
        return tuple(results)
