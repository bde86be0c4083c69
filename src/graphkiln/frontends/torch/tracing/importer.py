"""The second phase of a trace: turns recorded ATen ops into a pure IR graph."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphkiln.compat.operators import print_op
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.layouts import Layout, dtype_of
from graphkiln.frontends.torch.aten.schemas import (
    by_name,
    integer_names,
    leaves,
    map_leaves,
    positional_defaults,
    written_names,
)
from graphkiln.frontends.torch.lowerings import LOWERINGS, VIEWS, is_view
from graphkiln.frontends.torch.lowerings.indexing import checked_index
from graphkiln.frontends.torch.lowerings.registry import Body, Context, Live, fit, node_of
from graphkiln.frontends.torch.lowerings.views import picked, resolved_start, slice_length
from graphkiln.frontends.torch.tracing.aliases import Alias
from graphkiln.frontends.torch.tracing.control_state import BodyState
from graphkiln.frontends.torch.tracing.fake_inputs import FakeInputs
from graphkiln.frontends.torch.tracing.host import SECOND_HALF, Given, describe_call
from graphkiln.frontends.torch.tracing.recorded_ops import Assumption, RecordedOp, Recording, Snapshot
from graphkiln.frontends.torch.tracing.signature import Signature
from graphkiln.frontends.torch.tracing.unbacked_symbols import SYMBOLIC, UNKNOWN_OFFSET, UnbackedSymbols
from graphkiln.ir import DType, Graph, Node, Tensor, located, ops
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import Expr, Size, at_most, product

aten = torch.ops.aten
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


def import_recording(recording: Recording, fakes: FakeInputs, names: Sequence[str] = ()) -> Imported:
    return _Importer(recording, fakes, names).imported()


def _placed(layout: Layout) -> Layout:
    if layout.offset == UNKNOWN_OFFSET:
        raise Unsupported("a view by strides starts at a position that data decides")
    return layout


class _Importer:
    """Lowers the calls of a recording in order, and tracks views and mutation through `Alias`."""

    def __init__(self, recording: Recording, fakes: FakeInputs, names: Sequence[str]) -> None:
        self._recording, self._fakes = recording, fakes
        self._translator = fakes.translator()
        self._context = Context()
        self._unbacked = UnbackedSymbols(fakes.shape_env, self._translator, self._context.effects)
        self._aliases: MutableMapping[Snapshot, Alias] = {}
        self._fixed_roots: set[Alias] = set()  # those that the current body may not change
        self._variables: dict[int, Node] = {}  # by storage
        self._input_roots: dict[Alias, int] = {}
        self._parameters: list[Node] = []
        self._outputs: list[Node] = []
        self._device = "cpu"
        for position, given in enumerate(recording.inputs):
            if isinstance(given, Snapshot):
                layout = self._layout(given)
                self._parameters.append(
                    ops.parameter(names[position] if names else f"input{position}", layout.physical)
                )
                self._aliases[given] = Alias.over(self._parameters[-1], layout)
                self._input_roots[self._aliases[given].root] = position

    def imported(self) -> Imported:
        self._import_all(self._recording)
        effects = self._context.effects
        results = self._results()
        mutations = tuple((i, self._output(root.read())) for root, i in self._input_roots.items() if root.writes)
        graph = Graph([*self._parameters, self._context.seed], self._outputs, effects.tokens())
        return Imported(graph, self._fakes.signature(self._translator), results, mutations, self._device)

    def _import_all(self, recording: Recording) -> None:
        for call in recording.calls:
            if isinstance(call, RecordedOp) and call.op is aten.select.int:
                self._unbacked.expect_index(call.args[0].shape[call.args[1]], call.args[2])
        for call in recording.calls:
            if isinstance(call, Assumption):
                self._unbacked.assume(call.condition)
            else:
                with located(call.source):
                    self._import(call)

    def _body(self, recording: Recording, state: BodyState) -> Body:
        def run(*values: Node) -> list[Node]:
            outer = self._aliases, self._fixed_roots
            self._aliases, self._fixed_roots = ChainMap({}, self._aliases), state.fixed
            with self._unbacked.inside_body():
                state.fetch()
                self._bind(recording.inputs, values)
                self._import_all(recording)
                state.store()
                results = [node_of(self._argument(result)) for result in recording.results if result is not None]
            self._aliases, self._fixed_roots = outer
            return results

        draws = any(torch.Tag.nondeterministic_seeded in getattr(x.op, "tags", ()) for x in recording.all_calls())
        return Body(run, [result is None for result in recording.results], draws)

    def _import_control(self, call: RecordedOp) -> None:
        bodies = [argument for argument in call.args if isinstance(argument, Recording)]
        state = BodyState(bodies, self._aliases, self._context.effects, self._variables)
        args = [self._body(x, state) if isinstance(x, Recording) else map_leaves(self._argument, x) for x in call.args]
        state.store()
        values = LOWERINGS[call.op](self._context, *args)
        state.fetch()
        self._bind(call.results, values)

    def _layout(self, tensor: Snapshot) -> Layout:
        shape, strides = (
            tuple(map(self._unbacked.size, tensor.shape)),
            tuple(map(self._unbacked.stride, tensor.strides)),
        )
        if tensor.device not in ("cpu", self._device):
            if self._device != "cpu":
                raise Unsupported(f"one graph has tensors on {self._device} and on {tensor.device}")
            self._device = tensor.device
        offset, fake = self._unbacked.offset(tensor.offset), tensor.fake
        return Layout(dtype_of(tensor.dtype), shape, strides, offset, tensor.device, fake.is_complex(), fake.is_conj())

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Snapshot):
            return self._aliases[value].read()
        if not isinstance(value, SYMBOLIC):
            return value
        try:
            return self._translator.size(value.node.expr)
        except Unsupported:
            return Live(self._translator.scalar(value.node.expr))

    def _import(self, call: RecordedOp) -> None:
        if any(isinstance(argument, Recording) for argument in call.args):
            self._import_control(call)
            return
        if call.op is not aten.select.int:
            named = by_name(call.op, call.args, call.kwargs)
            for number in leaves([named.get(name) for name in sorted(integer_names(call.op))]):
                if isinstance(number, torch.SymInt) and free_unbacked_symbols(number):
                    self._unbacked.size(number)
        args = map_leaves(self._argument, call.args)
        args += positional_defaults(call.op)[len(args) :]
        if is_view(call.op):
            self._import_view(call, args)
            return
        context, values = self._context, NotImplemented
        context.begin([self._known_type(result) for result in call.results])
        if call.op in LOWERINGS and not call.on_host:
            options = {name: option for name, option in call.kwargs.items() if name not in _PLACEMENT}
            values = LOWERINGS[call.op](context, *args, **map_leaves(self._argument, options))
        if values is NotImplemented:
            self._import_host_op(call)
            return
        for position, value in context.writes.items():
            self._write(call.args[position], value)
        self._bind(call.results, list(leaves(values)))

    def _known_type(self, result: Any) -> Tensor | None:
        if not isinstance(result, Snapshot) or self._unbacked.waits_for_data(result):
            return None
        return Tensor(dtype_of(result.dtype), tuple(map(self._unbacked.size, result.shape)))

    def _bind(self, results: Sequence[Any], values: Sequence[Any]) -> None:
        for result, value in zip(results, values, strict=False):
            if isinstance(result, SYMBOLIC):
                self._unbacked.define(result, value)
            elif isinstance(result, Snapshot) and result not in self._aliases:
                if self._unbacked.waits_for_data(result):
                    self._unbacked.define_shape(result, value.shape)
                layout = self._layout(result)
                value = ops.constant(0, layout.dtype) if value is None else ops.cast(value, layout.dtype)
                self._aliases[result] = Alias.holding(fit(value, layout.shape), layout)

    def _write(self, target: Snapshot, value: Node) -> None:
        alias = self._aliases[target]
        if alias.root in self._fixed_roots:
            raise Unsupported("an op in a branch or loop changes a tensor that its schema calls read-only")
        if (layout := alias.layout).may_overlap:  # Eager raises, or its result depends on the order of its loop.
            raise Unsupported("an expanded or overlapping tensor is written to")
        value = fit(ops.cast(value, layout.dtype), layout.shape)
        if alias.has_repeating_base:
            alias = alias.restrided(_placed(layout))
            value = value if layout.dtype is alias.root.layout.dtype else ops.bitcast(value, alias.root.layout.dtype)
        alias.write(value)

    def _import_view(self, call: RecordedOp, args: list[Any]) -> None:
        base, x = self._aliases[call.args[0]], args[0]
        if call.op is aten.slice.Tensor and free_unbacked_symbols([call.results[0].offset, call.results[0].shape]):
            axis = args[1] % x.rank
            length = slice_length(args[2], args[3], args[4], x.shape[axis])
            self._unbacked.define_shape(call.results[0], (*x.shape[:axis], length, *x.shape[axis + 1 :]))
            self._define_offset(call, ops.size_value(resolved_start(args[2], x.shape[axis])))
        layouts = list(map(self._layout, call.results))
        if call.op is aten.select.int and free_unbacked_symbols([call.args[2], call.args[0].shape[args[1]]]):
            index = checked_index(self._context, node_of(args[2]), x.shape[args[1]], IndexError, wraps=True)
            self._define_offset(call, index)
            aliases = [base.viewed(picked(args[1] % x.rank, index), layouts[0])]
        elif call.op in VIEWS:
            views = VIEWS[call.op](layouts, *args)
            aliases = [base.viewed(view, layout) for view, layout in zip(views, layouts, strict=True)]
        else:
            if any(layout.dtype is not base.root.layout.dtype for layout in layouts):
                raise Unsupported(f"{call.op} of a reinterpreted tensor is not supported")
            if call.op is aten.as_strided.default:
                self._require_inside(base, layouts[0], absolute=args[3] is not None)
            aliases = [base.restrided(_placed(layout)) for layout in layouts]
        self._aliases.update(zip(call.results, aliases, strict=True))

    def _define_offset(self, call: RecordedOp, start: Node) -> None:
        """For a view that starts at this index along the axis in its second argument."""
        (base, axis, *_), (view,) = (*call.args, 0), call.results
        if isinstance(view.offset, torch.SymInt):
            offset, stride = (node_of(self._argument(number)) for number in (base.offset, base.strides[axis]))
            self._unbacked.define(view.offset, offset + start * stride)

    def _require_inside(self, base: Alias, layout: Layout, absolute: bool) -> None:
        if absolute and base.root in self._input_roots:
            raise Unsupported("as_strided gives an offset into the storage of an input")
        if not at_most(layout.offset + layout.span, product(base.root.layout.shape)):
            raise Unsupported("as_strided may reach outside its tensor")

    def _import_host_op(self, call: RecordedOp) -> None:
        operands: list[Node] = []
        sizes: list[Size] = []
        written: list[Snapshot] = []
        named = by_name(call.op, call.args, call.kwargs)
        targets = [leaf for name in written_names(call.op) for leaf in leaves(named.get(name)) if leaf]
        roots = [self._aliases[leaf].root for leaf in leaves(named) if isinstance(leaf, Snapshot)]
        if any(roots.count(self._aliases[target].root) > 1 for target in targets):
            raise Unsupported(f"{call.op} writes to a tensor that shares memory with another argument")
        if any(result is not None and not isinstance(result, Snapshot) for result in call.results):
            raise Unsupported(f"{call.op} returns a Python value")

        def given(original: Any) -> Any:
            value = self._argument(original)
            if isinstance(value, Expr):
                sizes.append(value)
                return Given("size", len(sizes) - 1)
            if not isinstance(value, Node | Live):
                return value
            operands.append(value.node if isinstance(value, Live) else value)
            if isinstance(value, Live):
                return Given("number", len(operands) - 1)
            tensor = Given("tensor", len(operands) - 1, original.device, is_complex=original.fake.is_complex())
            if original in targets:
                written.append(original)
                return tensor._replace(kind="written")
            layout = self._aliases[original].layout
            if (order := layout.memory_order) is None:
                sizes.extend(layout.strides)
                return tensor._replace(strides=tuple(range(len(sizes) - value.rank, len(sizes))))
            operands[-1] = ops.transpose(value, order)  # as it lies in memory, so a transposed weight is not copied
            return tensor._replace(axes=ops.inverse_order(order))

        made = {
            position: result for position, result in enumerate(call.results) if result and result not in self._aliases
        }
        late = [position for position, result in made.items() if self._unbacked.waits_for_data(result)]
        kept = {
            position: (position not in late and self._layout(result).memory_order) or tuple(range(len(result.shape)))
            for position, result in made.items()
        }
        name, effects = "print" if call.op is print_op else str(call.op), self._context.effects
        text = describe_call(name, map_leaves(given, call.args), map_leaves(given, call.kwargs), kept, late)
        if late:
            self._learn_shapes([call.results[position] for position in late], name, text, operands, sizes)
            text, operands, sizes = SECOND_HALF, [], []
        types = [self._layout(tensor).tensor for tensor in (*made.values(), *written)]
        for number, order in enumerate(kept.values()):
            types[number] = Tensor(types[number].dtype, tuple(types[number].shape[axis] for axis in order))
        values = effects.host(name, text, operands, types, sizes)
        self._bind([*made.values()], list(map(ops.transpose, values, map(ops.inverse_order, kept.values()))))
        for target, value in zip(written, values[len(kept) :], strict=True):
            self._write(target, value)

    def _learn_shapes(
        self, late: list[Snapshot], name: str, text: str, operands: list[Node], sizes: list[Size]
    ) -> None:
        numbers = [number for tensor in late for number in tensor.shape]
        found = self._context.effects.host(name, text, operands, [Tensor(DType.I64, ())] * len(numbers), sizes)
        for number, value in zip(numbers, found, strict=True):
            if isinstance(number, torch.SymInt):
                self._unbacked.define(number, value)

    def _output(self, value: Node) -> int:
        self._outputs.append(value)
        return len(self._outputs) - 1

    def _final_layout(self, result: Snapshot) -> Layout:
        layout = self._aliases[result].layout
        return layout._replace(offset=self._unbacked.size(result.offset)) if layout.offset == UNKNOWN_OFFSET else layout

    def _results(self) -> tuple[Result, ...]:
        results: list[Result] = []
        memories: dict[Alias, int] = {}
        firsts: dict[Snapshot, int] = {}
        inputs: Sequence[Any] = self._recording.inputs
        for result in self._recording.results:
            value = self._argument(result)
            if isinstance(result, Snapshot) and result.fake.is_complex():
                if not self._fakes.takes_complex_results:
                    raise Unsupported("a session has no complex results; return `view_as_real` of this one")
                if result.fake.is_conj():
                    value = ops.select(ops.iota(value.shape, -1).equals(0), value, -value)
            if isinstance(value, Live) or (isinstance(value, Expr) and free_unbacked_symbols(result)):
                results.append(Result("number", self._output(node_of(value))))
            elif not isinstance(value, Node):
                if not isinstance(value, int | float | Expr | None):
                    raise Unsupported(f"a result of type {type(value).__name__} is not supported")
                results.append(Result("constant", value))
            elif (position := self._input_roots.get((alias := self._aliases[result]).root)) is not None:
                kind = "input" if result is inputs[position] else "view"
                results.append(Result(kind, self._output(value), self._final_layout(result), position=position))
            else:
                if alias.root not in memories:
                    memories[alias.root] = self._output(alias.memory().read())
                first = firsts.setdefault(result, len(results))
                results.append(
                    Result("tensor", self._output(value), self._final_layout(result), memories[alias.root], first)
                )
        return tuple(results)
