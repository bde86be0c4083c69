"""Turns an ONNX model into a graph with symbolic sizes."""

import dataclasses
import functools
import itertools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.frontends.errors import MALFORMED, ModelError
from graphkiln.frontends.limits import MOST_NODES, require_tame
from graphkiln.frontends.model import Condition, Model, Port, typical_size
from graphkiln.frontends.onnx.assumptions import Assumptions, NeedsHints, suitable_hints
from graphkiln.frontends.onnx.context import Context, NeedsValue, Value
from graphkiln.frontends.onnx.folding import LARGEST_FOLDED
from graphkiln.frontends.onnx.lowerings import EXTENSIONS, LOWERINGS
from graphkiln.frontends.onnx.lowerings.registry import constant_node
from graphkiln.frontends.onnx.schemas import function_of, has_body, schema_of
from graphkiln.frontends.onnx.source import Block, LocalFunction, Operation, Reference, Source
from graphkiln.frontends.onnx.weights import is_visible, weights_of
from graphkiln.ir import DType, Graph, Node, Tensor, located, ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.graph import require
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import Shape, Size, Symbol, hint_of, substitute, symbol

_MOST_ATTEMPTS = 16
_MOST_FALLBACKS = 16
# Such a name says only "free".
_PLACEHOLDER = re.compile(r"\W*|-1|none|null|unk|unknown|any|dyn|dynamic", re.IGNORECASE)


class NeedsExample(Exception):
    """The graph's structure depends on what a call brings. The message says on what."""


def import_model(source: Source, examples: Sequence[Array] | None = None, flags: Mapping[int, int] = {}) -> Model:
    """With `examples`, the graph holds for those inputs, and for as many others as its structure allows.

    Without them, `flags` may give the values of inputs of one integer or bool, by position.
    """
    by_name, by_axis = (_input_shapes(source, examples, trusts_names) for trusts_names in (True, False))
    try:
        model = _settled(source, by_name, examples, flags=flags).model
    except (ModelError, NeedsExample):
        if by_name == by_axis:
            raise
        model = _settled(source, by_axis, examples, flags=flags).model
    if examples is not None:
        return model
    return dataclasses.replace(model, fallbacks=functools.partial(_fallbacks, source, model))


class _Settled(NamedTuple):
    """The result of a successful import, with the guesses that specialised it."""

    model: Model
    shapes: Sequence[Shape]  # with the hints that decided its guesses
    guesses: Sequence[Size]
    flags: Mapping[int, int]


def _fallbacks(source: Source, usual: Model) -> Iterator[Model]:
    """Graphs for the inputs that the usual one guessed against: one for each structure that sizes and flags can pick.

    For each outcome of the flags, a graph that is made for the usual sizes comes before the general ones.
    """
    by_name, by_axis = (_input_shapes(source, None, trusts_names) for trusts_names in (True, False))
    pending: list[tuple[Sequence[Shape], Mapping[int, int], bool]] = [(by_axis, {}, True)]
    described, seen, problem = {_description(usual)}, set[object](), None
    if not symbols_in(tuple(by_axis)) and not usual.premises:
        return
    pending[:0] = [(by_name, {}, False)] * bool(usual.premises)
    for shapes, flags, is_general in pending:
        try:
            model, hinted, guesses, flags = _settled(source, shapes, None, is_general, flags)
        except (ModelError, NeedsExample) as error:
            if is_general and shapes == by_axis:  # Other shapes are such as the model cannot take.
                problem = problem or error
                pending += [(by_axis, flags, False)] * (by_axis != by_name)
            continue
        if (structure := (frozenset(map(str, guesses)), model.premises, is_general)) in seen:
            continue
        if len(seen) == _MOST_FALLBACKS:
            raise ModelError(f"its inputs pick between more than {_MOST_FALLBACKS} graphs")
        seen.add(structure)
        start = by_axis if is_general else by_name
        pending += [(start, other, is_general) for other in _other_flags(source, model, flags)]
        for slack in guesses if is_general else ():
            if hints := suitable_hints(-slack - 1, 0):
                pending.append((_with_hints(hinted, hints), flags, True))
        if (description := _description(model)) not in described:
            described.add(description)
            yield model
    if problem:
        raise ModelError(str(problem)) from problem


def _description(model: Model) -> str:
    return to_json((model.graph, model.conditions, model.premises))


def _other_flags(source: Source, model: Model, flags: Mapping[int, int]) -> Iterator[Mapping[int, int]]:
    """Hints that break one premise each."""
    for premise in model.premises:
        dtype = source.interface.inputs[premise.position].dtype
        for value in (premise.high + 1, premise.low - 1, premise.low, premise.high):
            if dtype.lowest <= value <= dtype.highest and not premise.holds(value):
                yield {**flags, premise.position: value}


def _settled(
    source: Source,
    shapes: Sequence[Shape],
    examples: Sequence[Array] | None,
    is_general: bool = False,
    flags: Mapping[int, int] = {},
) -> _Settled:
    """Imports until the hints suit the model and all that its structure needs is known."""
    labelled, attempts = functools.partial(_with_labels, source.interface.inputs, shapes), itertools.count()
    pinned: dict[int, Array] = {}
    first: _Settled | None = None
    flags = {position: x.item() for position, x in enumerate(examples or ()) if x.size == 1} or flags
    while True:
        assumptions = Assumptions(symbols_in(tuple(shapes)), examples is not None, is_general, flags)
        importer = _Importer(source, shapes, pinned, assumptions)
        try:
            model = importer.imported()
        except ModelError as error:
            raise ModelError(labelled(str(error))) from error.__cause__
        except NeedsHints as need:
            if not need.hints or next(attempts) > _MOST_ATTEMPTS:
                raise NeedsExample(labelled(str(need))) from None
            shapes = _with_hints(shapes, need.hints)
            continue
        except NeedsValue as need:
            reason = f"{assumptions.place} needs to know {need}"
            inputs, free = importer.causes_of(need.node)
            if not inputs and not free:
                raise ModelError(f"{reason}, which only running the model gives") from None
            if examples is None:
                raise NeedsExample(reason) from None
            if any(examples[position].size > LARGEST_FOLDED for position in inputs):
                raise ModelError(f"{reason}, which depends on a large input") from None
            pinned |= {position: examples[position].copy() for position in inputs}
            shapes = _substituted(shapes, {size: size.hint for size in free})
            continue
        is_final = first is not None or not assumptions.learned
        first = first or _Settled(model, shapes, list(assumptions.guesses), assumptions.flags)
        if is_final:
            conditions = tuple(Condition(slack, labelled(reason)) for slack, reason in model.conditions)
            return first._replace(model=dataclasses.replace(model, conditions=conditions))
        shapes = _substituted(shapes, assumptions.learned)


def _with_labels(ports: Sequence[Port], shapes: Sequence[Shape], message: str) -> str:
    """Calls the symbols in a message what the model calls them."""
    labels = {
        str(size): str(port.shape[axis] if port.shape and port.shape[axis] else f"{port.name}[{axis}]")
        for port, shape in zip(ports, shapes, strict=True)
        for axis, size in enumerate(shape)
    }
    return re.sub(r"\bsize\d+\b", lambda found: labels.get(found[0], found[0]), message)


def _substituted(shapes: Sequence[Shape], values: Mapping[Symbol, Size]) -> list[Shape]:
    return [tuple(substitute(size, values) for size in shape) for shape in shapes]


def _with_hints(shapes: Sequence[Shape], hints: Mapping[Symbol, int]) -> list[Shape]:
    return _substituted(shapes, {atom: symbol(atom.name, atom.low, hint) for atom, hint in hints.items()})


def _input_shapes(source: Source, examples: Sequence[Array] | None, trusts_names: bool) -> list[Shape]:
    """That axes of one name are equal is only a guess, since ONNX Runtime does not hold a call to it."""
    symbols: dict[Any, Size] = {}
    typical: dict[Any, int] = {}

    def size_of(position: int, axis: int, declared: int | str | None) -> Size:
        if isinstance(declared, int):
            return declared
        name = (position, axis) if not declared or _PLACEHOLDER.fullmatch(declared) else declared
        hint = typical.setdefault(name, typical_size(axis)) if examples is None else examples[position].shape[axis]
        key = name if trusts_names else (position, axis), hint
        return symbols.setdefault(key, symbol(f"size{len(symbols)}", hint=hint)) if hint else 0

    shapes = []
    for position, port in enumerate(source.interface.inputs):
        if (shape := port.shape) is None:
            if examples is None:
                raise NeedsExample(f"input {port.name!r} has no declared rank")
            shape = [None] * examples[position].ndim
        shapes.append(tuple(size_of(position, axis, size) for axis, size in enumerate(shape)))
    return shapes


def _unconstrained(parameter: Node, position: int) -> Node:
    """For an input that nothing reads, such as the empty past of a merged decoder's first call."""
    sizes = enumerate(parameter.shape)
    shape = (n if isinstance(n, int) else symbol(f"unread{position}_{axis}", hint=hint_of(n)) for axis, n in sizes)
    return ops.parameter(parameter.attrs["name"], Tensor(parameter.dtype, tuple(shape)))


class _Frame(NamedTuple):
    """The scope of a graph or function body: the values, opsets and attributes that its nodes can refer to."""

    values: MutableMapping[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any]
    caller: str = ""  # the op that an ONNX-defined function stands for


class _Importer:
    """One attempt to translate a model, for given input shapes and pinned input values."""

    def __init__(
        self, source: Source, shapes: Sequence[Shape], pinned: Mapping[int, Array], assumptions: Assumptions
    ) -> None:
        self._source, self._pinned = source, pinned
        self._weights = {
            ops.parameter(f"weight{number}", Tensor(DType(array.dtype.name), array.shape)): array
            for number, array in enumerate(weights_of(source))
        }
        self._nodes = {id(array): node for node, array in self._weights.items()}
        self._operations, self._read = itertools.count(), set[Value]()
        self.context = Context(assumptions, {node: x for node, x in self._weights.items() if is_visible(x)})
        self.context.inputs = self.inputs = [
            ops.parameter(port.name, Tensor(port.dtype, shape))
            for port, shape in zip(source.interface.inputs, shapes, strict=True)
        ]

    def imported(self) -> Model:
        source, context = self._source, self.context
        given = [constant_node(self._pinned[n]) if n in self._pinned else x for n, x in enumerate(self.inputs)]
        values = self._block(source.main, given, _Frame({}, source.opsets, {}))
        outputs = []
        for port, value in zip(source.interface.outputs, values, strict=True):
            if not isinstance(value, Node) or value.dtype is not port.dtype:
                found = value.type if isinstance(value, Node) else "no tensor"
                raise ModelError(f"output {port.name!r:.80} is declared as {port}, but the graph gives {found}")
            outputs.append(value)
        effects = context.builder.tokens()
        used = set(Graph([], outputs, effects).nodes)
        weights = {node: array for node, array in self._weights.items() if node in used}
        inputs = [
            x if x in self._read or n in self._pinned else _unconstrained(x, n) for n, x in enumerate(self.inputs)
        ]
        graph = Graph([*inputs, *[context.seed] * (context.seed in used), *weights], outputs, effects)
        model = Model(graph, source.interface, tuple(weights.values()), context.assumptions.conditions, self._pinned)
        return dataclasses.replace(model, premises=tuple(context.assumptions.premises), is_seeded=context.is_seeded)

    def causes_of(self, value: Node) -> tuple[list[int], set[Symbol]]:
        """The inputs and the free sizes that would make a value known."""
        upstream = set(Graph([], [value]).nodes)
        used = symbols_in(tuple(attribute for node in upstream for attribute in node.attrs.values()))
        if not used <= (free := symbols_in(tuple(parameter.type for parameter in self.inputs))):
            upstream |= set(Graph([], self.context.size_sources).nodes)
            used = free
        return [position for position, parameter in enumerate(self.inputs) if parameter in upstream], used

    def _tensor(self, array: Array) -> Node:
        return self._nodes.get(id(array)) or constant_node(array)

    def _block(self, block: Block, arguments: Sequence[Value], frame: _Frame) -> list[Value]:
        values = frame.values
        values.update((name, self._tensor(array)) for name, array in block.initializers.items())
        require(len(arguments) <= len(block.inputs), f"a graph takes {len(block.inputs)} inputs, not {len(arguments)}")
        values.update(itertools.zip_longest(block.inputs, arguments))
        for operation in block.operations:
            if next(self._operations) > MOST_NODES:
                raise ModelError(f"with its loops unrolled, the model has more nodes than the limit of {MOST_NODES:,}")
            place = frame.caller or str(operation)
            try:
                with located(place):
                    results = self._operation(operation, frame, place)
                require(not any(operation.outputs[len(results) :]), f"it gives only {len(results)} outputs")
                for result in results:
                    if isinstance(result, Node):
                        require_tame(result.shape)
            except ModelError:
                raise
            except MALFORMED as error:
                problem = error if isinstance(error, ValueError) else f"its operands do not suit it ({error})"
                raise ModelError(f"{place}: {problem}") from error
            values.update(zip(operation.outputs, results, strict=False))
        self._read.update(results := [values.get(name) for name in block.outputs])
        return results

    def _operation(self, operation: Operation, frame: _Frame, place: str) -> Sequence[Value]:
        for name in filter(None, operation.inputs):
            require(name in frame.values, f"no earlier node gives its input {name!r:.80}")
        inputs: list[Any] = [frame.values[name] if name else None for name in operation.inputs]
        self._read.update(inputs)
        attributes = {
            name: frame.attributes[value.name] if isinstance(value, Reference) else value
            for name, value in operation.attributes.items()
            if not isinstance(value, Reference) or value.name in frame.attributes
        }
        if function := self._source.functions.get(operation.function_name):
            return self._call(function, inputs, attributes, "")
        opset, results = frame.opsets.get(operation.domain, 0), NotImplemented
        if schema := None if operation.domain else schema_of("", operation.kind, opset):
            lowering = LOWERINGS[operation.kind].function if operation.kind in LOWERINGS else None
        elif not (lowering := EXTENSIONS.get((operation.domain, operation.kind))):
            raise ValueError(f"it needs the op {operation.kind}, which is not in opset {opset}")
        if operation.kind == "Constant" and isinstance(value := attributes.get("value"), np.ndarray):
            return [self._tensor(value)]
        if lowering:
            context, version = self.context, schema.since_version if schema else opset
            context.version, context.outputs, context.assumptions.place = version, operation.outputs, place
            context.run_block = lambda block, arguments: self._subgraph(block, arguments, frame)
            results = lowering(context, *inputs, **attributes)
        if results is not NotImplemented:
            return results if isinstance(results, list) else [results]
        called = operation._replace(attributes=attributes)
        if not has_body(schema) or not (function := function_of(schema, called, inputs, opset)):
            raise ValueError(f"this use of {operation.kind} is not supported")
        return self._call(function, inputs, attributes, place)

    def _subgraph(self, block: Block, arguments: Sequence[Value], frame: _Frame) -> list[Value]:
        require(len(arguments) == len(block.inputs), f"a graph takes {len(block.inputs)} inputs, not {len(arguments)}")
        context = self.context
        outer = context.version, context.outputs, context.assumptions.place, context.run_block
        try:
            return self._block(block, arguments, frame._replace(values=ChainMap({}, frame.values)))
        finally:
            context.version, context.outputs, context.assumptions.place, context.run_block = outer

    def _call(self, callee: LocalFunction, inputs: list[Value], attributes: dict[str, Any], caller: str) -> list[Value]:
        return self._block(callee.body, inputs, _Frame({}, callee.opsets, callee.defaults | attributes, caller))
