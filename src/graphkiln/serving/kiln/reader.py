"""Builds a model from a `.kiln` file, trusting nothing in it. `safety.py` then bounds what its graph can reach."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphkiln.compat.collector import collector_paused
from graphkiln.frontends.errors import MALFORMED, ModelError
from graphkiln.frontends.limits import DEEPEST_NESTING, MOST_AXES, MOST_ELEMENTS, MOST_NODES, length_of, require_tame
from graphkiln.frontends.model import Condition, Interface, Model, OptionalPort, Port, Premise, blank_state
from graphkiln.ir import DType, Graph, Node, Tensor, located, ops
from graphkiln.ir.graph import GraphError, require
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.control import LOOP, READ_SIZE, SWITCH
from graphkiln.ir.ops.effects import CHECK, HOST
from graphkiln.ir.ops.views import axis_symbol
from graphkiln.ir.symbolic import CALLS, Shape, Size, of_atom, symbol, symbols_of, terms_of
from graphkiln.passes.weights.narrowing import PRECISIONS
from graphkiln.serving.kiln.container import read_container
from graphkiln.serving.kiln.opset import COMBINERS, OPSET, OTHERS, PRIMITIVES

Value = TypeVar("Value")
_ENTRIES = PRIMITIVES | OTHERS
_ERRORS = "IndexError", "RuntimeError", "ValueError", "ZeroDivisionError"
_SEED = Tensor(DType.I64, ())
_DEEPEST_SIZE = 100
_MOST_ARITHMETIC = 1 << 21  # symbols and numbers handled, in all of the table of sizes
_OWN_ATTRIBUTES = {
    "literal": {"extent": "integer"},
    "check": {"error": "error", "message": "text"},
    "read_size": {"defines": "symbols"},
    "switch": {"branches": "graphs", "defines": "symbols"},
    "loop": {
        "body": "graph", "carries": "integer", "sequences": "integer", "trips": "trips", "conditional": "flag",
        "reverse": "flag", "defines": "symbols",
    },
}  # fmt: skip
_HOST_ATTRIBUTES = {"host": {"name": "text", "call": "text", "sizes": "sizes"}}


def load_model(file: Path | bytes) -> Model:
    return KilnFile(file).model


class KilnFile:
    """A file whose graphs are read only on demand."""

    @collector_paused()
    def __init__(self, file: Path | bytes) -> None:
        with _well_formed():
            self._manifest, self.extents, self._text = read_container(file)
            self.interface, self.precision = _about(self._manifest)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    @functools.cached_property
    def model(self) -> Model:
        return described_model(self._manifest, self.extents)


def _about(manifest: Any) -> tuple[Interface, str | None]:
    """The interface and the precision."""
    if not 1 <= (opset := _typed(manifest["opset"], int)) <= OPSET:
        raise ModelError(f"the file uses op set {opset}, and this graphkiln reads 1 to {OPSET}. Upgrade graphkiln")
    metadata = {key: _typed(text, str) for key, text in manifest["metadata"].items()}
    interface = Interface(_each(_port, manifest["inputs"]), _each(_port, manifest["outputs"]), metadata)
    return interface, manifest.get("precision") and _among(PRECISIONS, manifest["precision"])


def described_model(manifest: Any, extents: list[Array], allows_host_ops: bool = False) -> Model:
    """A host op can call any PyTorch operator, so only a pickle, which is trusted anyway, may hold one."""
    with _well_formed():
        _, precision = _about(manifest)
        reader = _Reader(manifest["sizes"], extents, allows_host_ops)
        usual = reader.model(manifest, range(_count(manifest["weights"], len(extents))))
        optional = _each(_optional_port, manifest.get("optional", []))
        names = [port.name for port in (*usual.interface.inputs, *optional)]
        require(len(set(names)) == len(names), "two inputs have one name")
    # Most files never need their other graphs, and open sooner without them.
    read = functools.partial(_further_graph, extents, usual.weights, allows_host_ops)

    def variant(own: Any) -> Model:
        return dataclasses.replace(read(own), fallbacks=_listed(own, "fallbacks", read), precision=_about(own)[1])

    fallbacks = _listed(manifest, "fallbacks", read)
    variants = _listed(manifest, "variants", variant) if optional else tuple
    return dataclasses.replace(usual, fallbacks=fallbacks, optional=optional, variants=variants, precision=precision)


def _listed(manifest: Any, key: str, read: Callable[[Any], Model]) -> Callable[[], Iterator[Model]]:
    """Each entry's fields replace the manifest's, and it is read when it is first needed."""
    with _well_formed():
        entries = _typed(manifest.get(key, []), list)

    @functools.cache
    @_well_formed()
    def graph(position: int) -> Model:
        return read({**manifest, **entries[position]})

    return lambda: map(graph, range(len(entries)))


def _further_graph(extents: list[Array], shared: Sequence[Array], allows_host_ops: bool, manifest: Any) -> Model:
    """A weight that the usual graph has too is the same array, so it is saved and pickled once."""
    numbers = _each(_count, manifest["weights"])
    model = _Reader(manifest["sizes"], extents, allows_host_ops).model(manifest, numbers)
    pairs = zip(numbers, model.weights, strict=True)
    weights = (shared[n] if n < len(shared) and _same_type(shared[n], own) else own for n, own in pairs)
    return dataclasses.replace(model, weights=tuple(weights))


def _same_type(a: Array, b: Array) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape)


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (*MALFORMED, RecursionError) as error:
        problem = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"the file is malformed: {problem!s:.400}") from error


def _typed(value: Any, kind: type[Value]) -> Value:
    if type(value) is not kind:
        raise GraphError(f"{value!r:.40} stands where a value of type {kind.__name__} belongs")
    return value


def _integer(value: Any) -> int:
    require(abs(_typed(value, int)) <= 1 << 63, f"{value!r:.40} does not fit in 64 bits")
    return _typed(value, int)


def _count(value: Any, most: int = MOST_ELEMENTS) -> int:
    if not 0 <= (count := _typed(value, int)) <= most:
        raise GraphError(f"{value!r:.40} is out of range")
    return count


def _among(choices: tuple[str, ...], value: Any) -> str:
    require(value in choices, f"{value!r:.40} is none of {', '.join(choices)}")
    return _typed(value, str)


def _each(read: Callable[[Any], Value], values: Any) -> tuple[Value, ...]:
    return tuple(map(read, _typed(values, list)))


def _port(given: Any) -> Port:
    sizes = given["shape"] and _each(lambda n: n if n is None or type(n) is str else _count(n), given["shape"])
    return Port(_typed(given["name"], str), DType(given["dtype"]), None if sizes is None else list(sizes))


def _optional_port(given: Any) -> Port:
    return (Port if _typed(given["has_default"], bool) else OptionalPort)(*_port(given))


def _premise(graph: Graph, inputs: Sequence[Port], given: Any) -> Premise:
    position, low, high, is_inside = given
    shape = inputs[_count(position)].shape
    is_single = shape is not None and set(shape) <= {1} and not graph.parameters[position].dtype.is_float
    require(is_single, "a premise is not on an input of one integer or bool")
    return Premise(position, _typed(low, int), _typed(high, int), _typed(is_inside, bool))


class _Reader:
    def __init__(self, sizes: Any, extents: list[Array], allows_host_ops: bool) -> None:
        self._own_attributes = _OWN_ATTRIBUTES | _HOST_ATTRIBUTES if allows_host_ops else _OWN_ATTRIBUTES
        self._extents, self._nodes, self._depth, self._arithmetic = extents, 0, 0, 0
        self._sizes: list[Size] = []
        self._depths: list[int] = []
        self._types: dict[str, Tensor] = {}
        for name, *parts in _typed(sizes, list):
            self._depths.append(1 + max((self._depths[x["size"]] for x in parts if type(x) is dict), default=0))
            require(self._depths[-1] <= _DEEPEST_SIZE, f"a size is nested deeper than the limit of {_DEEPEST_SIZE}")
            self._sizes.append(self._new_size(name, parts))
        self._kinds: dict[str, Callable[[Any], Any]] = {
            "flag": lambda value: _typed(value, bool),
            "text": lambda value: _typed(value, str),
            "number": lambda value: (
                float.fromhex(value) if type(value) is str else value if type(value) is bool else _typed(value, int)
            ),
            "numbers": functools.partial(_each, float.fromhex),
            "integer": _count,
            "integers": functools.partial(_each, _count),
            "sources": functools.partial(_each, lambda value: None if value is None else _count(value)),
            "dtype": DType,
            "combiner": functools.partial(_among, COMBINERS),
            "error": functools.partial(_among, _ERRORS),
            "size": self._size,
            "sizes": functools.partial(_each, self._size),
            "trips": lambda value: None if value is None else self._size(value),
            "symbols": functools.partial(_each, self._symbol),
            "index": functools.partial(_each, self._index),
            "graph": self._graph,
            "graphs": functools.partial(_each, self._graph),
        }

    def _new_size(self, name: Any, parts: list[Any]) -> Size:
        if name == "symbol":
            low, hint = map(_count, parts)
            return symbol(f"s{len(self._sizes):05}", low, hint)
        if name == "axis":
            (axis,) = parts
            return of_atom(axis_symbol(_count(axis, 2 * MOST_AXES)))
        total, *others = map(self._index, parts)
        require(len(others) == 1 or name in ("+", "*"), f"{name!r:.40} takes two sizes")
        for size in others:
            (a, b), (m, n) = (length_of(total), length_of(size)), (len(terms_of(total)), len(terms_of(size)))
            self._arithmetic += a * n + b * m if name == "*" else a + b
            require(self._arithmetic <= _MOST_ARITHMETIC, "its sizes take more arithmetic than the limit")
            require(name != "//" or not isinstance(size, int) or size > 0, "a divisor is not positive")
            total = total + size if name == "+" else total * size if name == "*" else CALLS[name](total, size)
        return total

    def _index(self, value: Any) -> Size:
        return self._sizes[_count(value["size"])] if type(value) is dict else _integer(value)

    def _size(self, value: Any) -> Size:
        size = self._index(value)
        require(isinstance(size, int) or all(symbol.name[0] != "@" for symbol in size.symbols), "a size holds an index")
        return size

    def _symbol(self, value: Any) -> Size:
        size = self._size(value)
        require(terms_of(size) == ((tuple(symbols_of(size)), 1),) and size != 1, f"{size} is not one symbol")
        return size

    def _type(self, given: Any) -> Tensor:
        if (key := repr(given)) not in self._types:
            require_tame(shape := _each(self._size, given["shape"]), 2 * MOST_AXES)
            self._types[key] = Tensor(DType(given["dtype"]), shape)
        return self._types[key]

    def _array(self, extent: int, kind: Tensor) -> Array:
        shape: Any = kind.shape
        require(self._extents[extent].size == kind.nbytes, "a tensor's bytes do not fit its type")
        require(kind.dtype is not DType.BOOL or self._extents[extent].max(initial=0) <= 1, "a bool is neither 0 nor 1")
        return np.require(self._extents[extent].view(kind.dtype.numpy).reshape(shape), requirements=["A"])

    def model(self, manifest: Mapping[str, Any], weight_extents: Sequence[int]) -> Model:
        graph = self._graph(manifest["graph"])
        inputs, outputs, _ = interface = _about(manifest)[0]
        first_weight = len(graph.parameters) - _count(len(weight_extents), len(graph.parameters) - len(inputs))
        between = [parameter.type for parameter in graph.parameters[len(inputs) : first_weight]]
        require(between in ([], [_SEED]), "a parameter has no value")
        require(len({port.name for port in inputs}) == len(inputs), "two inputs have one name")
        for port, node in zip((*inputs, *outputs), (*graph.parameters[: len(inputs)], *graph.outputs), strict=True):
            require(port.dtype is node.dtype, f"{port.name!r:.80} is declared with another dtype than it has")
        for (name, _, shape), node in zip(inputs, graph.parameters, strict=False):
            require(shape is None or len(shape) == node.rank, f"{name!r:.80} is declared with another rank")
        weights = tuple(map(self._array, weight_extents, (weight.tensor for weight in graph.parameters[first_weight:])))
        premises = _each(functools.partial(_premise, graph, inputs), manifest.get("premises", []))
        model = Model(graph, interface, weights, _each(self._condition, manifest["conditions"]))
        is_seeded, states = _typed(manifest.get("seeded", False), bool), self._states(model, manifest.get("states", []))
        return dataclasses.replace(model, premises=premises, is_seeded=is_seeded, states=states)

    def _states(self, model: Model, extents: Any) -> tuple[Array, ...]:
        count = _count(len(_typed(extents, list)), min(len(model.inputs), len(model.graph.outputs)))
        nodes, following = (side[len(side) - count :] for side in (model.inputs, model.graph.outputs))
        require([x.type for x in nodes] == [x.type for x in following], "a state and its next value differ in type")
        require(all(isinstance(size, int) for x in nodes for size in x.shape), "a state has no fixed shape")
        pairs = zip(nodes, extents, strict=True)
        return tuple(blank_state(x) if extent is None else self._array(_count(extent), x.tensor) for x, extent in pairs)

    def _condition(self, given: Any) -> Condition:
        return Condition(self._size(given["slack"]), _typed(given["reason"], str))

    def _graph(self, given: Any) -> Graph:
        self._nodes, self._depth = self._nodes + len(given["nodes"]), self._depth + 1
        require(self._nodes <= MOST_NODES, f"it has more nodes than the limit of {MOST_NODES:,}")
        require(self._depth <= 3 * DEEPEST_NESTING, f"graphs are nested deeper than the limit of {3 * DEEPEST_NESTING}")
        types = _each(self._type, given["parameters"])
        values = [ops.parameter(f"x{number}", kind) for number, kind in enumerate(types)]
        effects = [ops.update_state()]  # The first orders control flow, and the rest are checks.
        numbered = functools.partial(_each, lambda number: values[_count(number)])
        for node in _typed(given["nodes"], list):
            with located(node["source"] and _typed(node["source"], str)):
                operands = numbered(node["inputs"])
                results = _each(self._type, node["results"])
                made = self._node(_typed(node["op"], str), operands, node["attributes"], results, effects)
                values += (_declared(*pair) for pair in zip(made, results, strict=True))
        self._depth -= 1
        outputs = numbered(given["outputs"])
        return Graph(values[: len(types)], outputs, [token for token in effects if token.inputs])

    def _node(
        self, name: str, operands: tuple[Node, ...], given: Any, results: tuple[Tensor, ...], effects: list[Node]
    ) -> list[Node]:
        require(name in _ENTRIES or name in self._own_attributes, f"op set {OPSET} has no op {name!r:.40}")
        kinds = _ENTRIES[name].attributes if name in _ENTRIES else self._own_attributes[name]
        require(_typed(given, dict).keys() == kinds.keys(), f"{name} takes the attributes {list(kinds)}")
        attributes = {key: self._kinds[kind](given[key]) for key, kind in kinds.items()}
        if name in _ENTRIES:
            made = _ENTRIES[name].build(*operands, **attributes)
            return [made] if isinstance(made, Node) else list(made)
        if name == "literal":
            return [ops.literal(self._array(attributes["extent"], *results))]
        if name == "check":
            effects.append(CHECK(*operands, **attributes))
            return []
        return _control(name, operands, attributes, results, effects)


def _declared(node: Node, declared: Tensor) -> Node:
    """The file's own sizes, so that how this release simplifies their arithmetic does not matter."""
    if node.dtype is not declared.dtype or node.rank != len(declared.shape):
        raise GraphError(f"{node} is declared as {declared}")
    return ops.reshape(node, declared.shape)


def _control(
    name: str, operands: tuple[Node, ...], given: dict[str, Any], results: tuple[Tensor, ...], effects: list[Node]
) -> list[Node]:
    defines: Shape = given.get("defines", ())
    lows = [atom.low for size in defines for atom in symbols_of(size)]
    if name == "read_size":
        effects.append(CHECK(operands[0] >= lows[0], error="ValueError", message="a size that data decides is too low"))
        node = READ_SIZE(effects[0], *operands, defines=defines)
    elif name == "host":
        node = HOST(effects[0], *operands, results=results, **given)
    elif name == "switch":
        node = SWITCH(effects[0], *operands, regions=given["branches"], results=results, defines=defines)
    else:
        require(given["carries"] + given["sequences"] <= len(operands), "a loop lacks operands")
        node = LOOP(effects[0], *operands, regions=(given.pop("body"),), **given)
    require(name == "read_size" or not any(lows), f"a size that a {name} defines has no least value")
    effects[0] = ops.item(node, 0)
    assert isinstance(node.type, tuple)
    return [ops.item(node, position) for position in range(1, len(node.type))]
