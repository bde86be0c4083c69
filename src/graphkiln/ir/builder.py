"""Builds structured control flow (branches, loops and calls) by tracing Python functions into regions."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphkiln.ir import ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Graph, GraphError, Node, Op, reachable, require
from graphkiln.ir.ops.control import CALL, LOOP, READ_SIZE, RECURSE, SWITCH, row_of, types_of
from graphkiln.ir.ops.effects import Effects
from graphkiln.ir.ops.sources import CONSTANT, PARAMETER, SIZE
from graphkiln.ir.symbolic import Size, Symbol, at_most, hint_of, maximum, symbol, symbols_of
from graphkiln.ir.types import Ref, Tensor

Body = Callable[..., Sequence[Node]]
# Gives the next carries, and the rows to stack.
StackingBody = Callable[..., tuple[Sequence[Node], Sequence[Node]]]
_FIRST_CHUNK = 16  # rows, for a loop whose trips are not known ahead


class _Traced(NamedTuple):
    """A traced region. Its last parameters stand for the outer values that it captures."""

    graph: Graph
    captured: list[Node]

    def taking(self, captured: Sequence[Node]) -> Graph:
        """The region with parameters for a longer list of outer values."""
        graph, own = self.graph, len(self.graph.parameters) - len(self.captured)
        known = dict(zip(self.captured, graph.parameters[own:], strict=True))
        others = (known.get(outer) or ops.parameter("unused", outer.type) for outer in captured)
        return Graph([*graph.parameters[:own], *others], graph.outputs, graph.effects)


@dataclass(eq=False)
class _Subroutine:
    """A function that `Builder.call` traces once for one list of argument types."""

    body: Body
    name: str
    refs: list[Node] = field(default_factory=list)
    traced: _Traced | None = None  # None while it is being traced
    is_closed: bool = True  # It recurses into none of its callers.


class Builder(Effects):
    """Effects and control flow for one graph.

    A body is a function from nodes to a sequence of nodes. It may use outer nodes, and this builder for loads, assigns,
    checks, host ops and more control flow. It may be called more than once while the graph is built.
    """

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._state: dict[Node, Node] | None = None  # Inside a region, refs are values that go in and come out.
        self._variables: dict[Node, Node] = {}
        self._touched: dict[Node, None] = {}
        self._written: set[Node] = set()
        self._functions: dict[Hashable, _Subroutine] = {}
        self._callers: list[_Subroutine] = []

    def variable(self, type: Tensor) -> Node:
        """A ref that is no parameter, for `load` and `assign` in and around bodies. It starts as zeros."""
        ref = ops.parameter("variable", Ref(type))
        self._variables[ref] = _zeros(ref)
        return ref

    def load(self, ref: Node) -> Node:
        if self._state is None:
            return self._variables.get(ref) or super().load(ref)
        self._touched[ref] = None
        return self._state.setdefault(ref, _zeros(ref))  # A placeholder, until the body is built again.

    def assign(self, ref: Node, value: Node) -> None:
        if self._state is None and ref not in self._variables:
            super().assign(ref, value)
            return
        require(self.load(ref).type == value.type, f"{value} does not fit {ref}")
        (self._variables if self._state is None else self._state)[ref] = value
        self._written.add(ref)

    def read_size(self, value: Node, low: int = 0, hint: int = 64, error: type[Exception] = ValueError) -> Size:
        """One integer as a size, for the rest of the current body. A value below `low` raises `error`.

        `hint` is a typical value, which steers the cost model.
        """
        require(value.numel == 1 and value.dtype.is_integer, f"a size is one integer, not {value.type}")
        known = value.attrs.get("value" if value.op is CONSTANT else "size") if value.op in (CONSTANT, SIZE) else None
        if known is not None and at_most(low, known):
            size: Size = known
            return size
        value = ops.reshape(ops.cast(value, DType.I64), ())
        self.check(value >= low, error, f"a size that data decides is below {low}")
        size = self._new_size(hint, low)
        self._add(READ_SIZE, [value], defines=(size,))
        return size

    def require(self, condition: Node, error: type[Exception], message: str) -> None:
        """A check that ends the run at once. Use it where later index maps rely on the condition."""
        self.check(condition, error, message)
        nothing = (Graph([], []),)
        self._add(SWITCH, [ops.constant(0, DType.I64)], is_ordered=True, regions=nothing, results=(), defines=())

    def cond(self, predicate: Node, if_true: Body, if_false: Body, *operands: Node) -> list[Node]:
        """`if_true(*operands) if predicate else if_false(*operands)`, for a predicate of one element."""
        return self._switch(_flag(predicate), [if_false, if_true], operands)

    def switch(self, index: Node, branches: Sequence[Body], *operands: Node) -> list[Node]:
        """`branches[index](*operands)`. An index outside `range(len(branches))` raises `IndexError`.

        The branches' results agree in dtype and rank. An axis on which they differ gets a new symbolic size.
        """
        require(index.numel == 1 and index.dtype.is_integer, f"a switch takes one integer, not {index.type}")
        require(bool(branches), "a switch needs a branch")
        index = ops.reshape(ops.cast(index, DType.I64), ())
        message = f"a switch index is out of range for {len(branches)} branches"
        self.check((index >= 0) & (index < len(branches)), IndexError, message)
        return self._switch(index, branches, operands)

    def while_loop(self, condition: Callable[..., Node], body: Body, *carries: Node) -> list[Node]:
        """`while condition(*carries): carries = body(*carries)`.

        An axis of a carry that the body changes gets a new symbolic size.
        """

        def trip(_: Node, *values: Node) -> tuple[list[Node], list[Node]]:
            following = list(body(*values))
            require(len(following) == len(values), f"the body gives {len(following)} values for {len(values)} carries")
            return [_flag(condition(*following)), *following], []

        return self._loop(trip, [_flag(condition(*carries)), *carries], [], None, conditional=True)[0][1:]

    def scan(
        self,
        body: StackingBody,
        carries: Sequence[Node],
        sequences: Sequence[Node] = (),
        trips: Size | None = None,
        reverse: bool = False,
    ) -> tuple[list[Node], list[Node]]:
        """Runs `carries, rows = body(*carries, *a row of each sequence)`. Gives the last carries and the stacked rows.

        With no sequences, `trips` says how often. In reverse, rows are both taken and stacked from the end.
        """
        require(all(sequence.rank for sequence in sequences), "a sequence needs an axis to walk along")
        require(bool(sequences) or trips is not None, "a scan needs a sequence or a number of trips")
        trips = sequences[0].shape[0] if trips is None else maximum(trips, 0)
        return self._loop(body, carries, sequences, trips, reverse=reverse)

    def stacking_while_loop(
        self, condition: Callable[..., Node], body: StackingBody, *carries: Node
    ) -> tuple[list[Node], list[Node]]:
        """A while loop whose body also gives rows. Their stacks share a new symbolic size, the number of trips."""
        count = len(carries)

        def trip(_: Node, done: Node, *values: Node) -> tuple[list[Node], Sequence[Node]]:
            following, rows = body(*values)
            return [_flag(condition(*following)), done + 1, *following], rows

        # Each chunk is as long as all before it, so the copying is linear in the trips.
        def chunk(flag: Node, *values: Node) -> list[Node]:
            stacks, start = values[count:], [flag, ops.constant(0, DType.I64), *values[:count]]
            room = maximum(stacks[0].shape[0], _FIRST_CHUNK)
            (flag, done, *following), chunks = self._loop(trip, start, [], room, conditional=True)
            filled = self.read_size(done)
            parts = zip(stacks, chunks, strict=True)
            return [flag, *following, *(ops.concat([old, ops.narrow(new, 0, 0, filled)], 0) for old, new in parts)]

        touched = dict(self._touched)
        rows = types_of(self._trace(lambda *values: body(*values)[1], types_of(carries), []).graph.outputs)
        self._touched = touched
        if not rows:
            return self.while_loop(condition, lambda *values: body(*values)[0], *carries), []
        empty = (ops.constant(0, row.dtype, (0, *row.shape)) for row in rows)
        _, *results = self.while_loop(lambda flag, *_: flag, chunk, _flag(condition(*carries)), *carries, *empty)
        return results[:count], results[count:]

    def call(
        self, function: Body, *arguments: Node, results: Sequence[Tensor] | None = None, depth_limit: int = 1000
    ) -> list[Node]:
        """`function(*arguments)`, compiled once for each list of argument types and never inlined.

        A recursive call keeps the argument types, and names its `results`. More than the outermost call's
        `depth_limit` levels raise `RecursionError`.
        """
        types = types_of(arguments)
        known = self._functions.get((function, types))
        if not known:
            is_new = all(caller.body != function for caller in self._callers)
            require(is_new, "a recursive call must keep the types of its arguments")
            known = self._define(function, types)
        operands = [*arguments, *map(self.load, known.refs)]
        if known.traced:
            graph, captured = known.traced
            values = self._add(CALL, operands + captured, name=known.name, regions=(graph,), depth_limit=depth_limit)
        else:
            require(results is not None, "a recursive call must name its `results`")
            for inner in self._callers[self._callers.index(known) + 1 :]:
                inner.is_closed = False
            given = (*(results or ()), *types_of(operands[len(arguments) :]))
            values = self._add(RECURSE, operands, is_ordered=True, name=known.name, results=given)
        return self._stored(known.refs, values)

    def _define(self, body: Body, types: tuple[Tensor, ...]) -> _Subroutine:
        name = f"{getattr(body, '__name__', 'function')}_{next(self._numbers)}"
        function = self._functions[body, types] = _Subroutine(body, name)
        self._callers.append(function)

        def build(refs: list[Node]) -> _Traced:
            function.refs = refs
            return self._trace(lambda *values: [*body(*values), *map(self.load, refs)], types, refs)

        try:
            function.traced = self._with_state(build)[1]
        finally:
            self._callers.pop()
            if not (function.traced and function.is_closed):
                del self._functions[body, types]
        inner = _sizes_defined_in(function.traced.graph)
        escapes = inner & symbols_in(types_of(function.traced.graph.outputs))
        require(not escapes, "the sizes of a function's results must be known outside it")
        return function

    def _switch(self, index: Node, branches: Sequence[Body], operands: Sequence[Node]) -> list[Node]:
        def build(refs: list[Node]) -> list[_Traced]:
            def traced(body: Body) -> _Traced:
                return self._trace(lambda *values: [*body(*values), *map(self.load, refs)], types_of(operands), refs)

            return list(map(traced, branches))

        refs, regions = self._with_state(build)
        captured = list(dict.fromkeys(node for region in regions for node in region.captured))
        graphs = tuple(region.taking(captured) for region in regions)
        inner = set().union(*map(_sizes_defined_in, graphs))
        results, defines = self._common_types([types_of(graph.outputs) for graph in graphs], inner, "the branches")
        given = [index, *operands, *map(self.load, refs), *captured]
        return self._stored(refs, self._add(SWITCH, given, regions=graphs, results=results, defines=defines))

    def _loop(
        self,
        body: StackingBody,
        carries: Sequence[Node],
        sequences: Sequence[Node],
        trips: Size | None,
        conditional: bool = False,
        reverse: bool = False,
    ) -> tuple[list[Node], list[Node]]:
        count, rows = len(carries), tuple(row_of(sequence.tensor) for sequence in sequences)
        seen, types, defines = [types_of(carries)], types_of(carries), tuple[Size, ...]()

        def build(refs: list[Node]) -> _Traced:
            def trip(*values: Node) -> list[Node]:
                following, stacked = body(*values)
                require(len(following) == count, f"the body gives {len(following)} values for {count} carries")
                return [*following, *map(self.load, refs), *stacked]

            return self._trace(trip, types + rows, refs, state_at=count)

        # The carries' types widen until the body keeps them.
        while True:
            refs, (graph, captured) = self._with_state(build)
            seen.append(types_of(graph.outputs[:count]))
            wider, new = self._common_types(seen, set(), "the first and the next carries")
            if _equal_up_to_names(types, defines, wider, new):
                break
            types, defines = wider, new
        changing = _sizes_defined_in(graph) | symbols_in(defines)
        stacked = types_of(graph.outputs[count + len(refs) :])
        require(not changing & symbols_in(stacked), "the rows to stack change size between trips")
        values = self._add(
            LOOP,
            [*carries, *map(self.load, refs), *sequences, *captured],
            regions=(graph,),
            carries=count + len(refs),
            sequences=len(sequences),
            trips=trips,
            conditional=conditional,
            reverse=reverse,
            defines=defines,
        )
        return self._stored(refs, values[: count + len(refs)]), values[count + len(refs) :]

    def _new_size(self, hint: int, low: int = 0) -> Size:
        return symbol(f"u{next(self._numbers)}", low, max(hint, low))

    def _common_types(
        self, alternatives: Sequence[Sequence[Tensor]], inner: set[Symbol], what: str
    ) -> tuple[tuple[Tensor, ...], tuple[Size, ...]]:
        """Types that cover all alternatives, and their new symbols. Axes that vary together share one."""
        kinds = {tuple((tensor.dtype, len(tensor.shape)) for tensor in types) for types in alternatives}
        require(len(kinds) == 1, f"{what} differ in count, dtype or rank: {' and '.join(map(str, alternatives))}")
        new: dict[tuple[Size, ...], Size] = {}

        def common(*sizes: Size) -> Size:
            if len(set(sizes)) == 1 and inner.isdisjoint(symbols_of(sizes[0])):
                return sizes[0]
            if sizes not in new:
                new[sizes] = self._new_size(max(16, *map(hint_of, sizes)))
            return new[sizes]

        columns = zip(*alternatives, strict=True)
        types = tuple(Tensor(column[0].dtype, tuple(map(common, *(x.shape for x in column)))) for column in columns)
        return types, tuple(new.values())

    def _with_state(self, build: Callable[[list[Node]], Any]) -> tuple[list[Node], Any]:
        """Builds regions, and builds them again once it is known which refs they touch."""
        outer = self._touched
        self._touched = {}
        try:
            while True:
                built = build(refs := list(self._touched))
                if len(refs) == len(self._touched):
                    return refs, built
        finally:
            self._touched = outer

    def _stored(self, refs: Sequence[Node], values: list[Node]) -> list[Node]:
        """Assigns the last values to the refs, and gives the others."""
        count = len(values) - len(refs)
        for ref, value in zip(refs, values[count:], strict=True):
            if ref in self._written or self._callers:
                self.assign(ref, value)
        return values[:count]

    def _trace(self, body: Body, types: Sequence[Tensor], refs: Sequence[Node], state_at: int | None = None) -> _Traced:
        """The values of `refs` are parameters too, from position `state_at` on or else after the others."""
        outer = self._start, self._host_chain, self._chains, self._unordered, self._state
        super().__init__()
        arguments = [ops.parameter(f"x{number}", tensor) for number, tensor in enumerate(types)]
        state = [ops.parameter("state", _zeros(ref).type) for ref in refs]
        self._state = dict(zip(refs, state, strict=True))
        at = len(arguments) if state_at is None else state_at
        try:
            outputs = body(*arguments)
            require(all(isinstance(output, Node) for output in outputs), "a body gives a sequence of nodes")
            effects = [token for token in self.tokens() if token is not self._start]
            return _closed([*arguments[:at], *state, *arguments[at:]], outputs, effects, self._start.serial)
        finally:
            self._start, self._host_chain, self._chains, self._unordered, self._state = outer

    def _add(self, op: Op, operands: Sequence[Node], is_ordered: bool = False, **attrs: Any) -> list[Node]:
        """Only a node with effects or new sizes joins the chain, so any other is dropped if nothing uses it."""
        is_ordered = is_ordered or bool(attrs.get("defines")) or any(x.effects for x in attrs.get("regions", ()))
        node = op(self._host_chain, *operands, **attrs)
        assert isinstance(node.type, tuple)
        token, *results = (ops.item(node, position) for position in range(len(node.type)))
        if is_ordered:
            self._host_chain = token
        return results


def _zeros(ref: Node) -> Node:
    if not isinstance(ref.type, Ref):
        raise GraphError(f"{ref} is not a ref")
    return ops.constant(0, ref.type.tensor.dtype, ref.type.tensor.shape)


def _flag(predicate: Node) -> Node:
    if not isinstance(predicate, Node) or predicate.numel != 1:
        raise GraphError(f"a condition is a tensor of one element, not {predicate}")
    return ops.cast(ops.cast(ops.reshape(predicate, ()), DType.BOOL), DType.I64)


def _sizes_defined_in(graph: Graph) -> set[Symbol]:
    return symbols_in(tuple(node.attrs.get("defines", ()) for node in graph.nodes))


def _equal_up_to_names(
    types: Sequence[Tensor], defines: Sequence[Size], others: Sequence[Tensor], other_defines: Sequence[Size]
) -> bool:
    names = dict(zip(other_defines, defines, strict=False))
    renamed = [tuple(names.get(size, size) for size in tensor.shape) for tensor in others]
    return len(defines) == len(other_defines) and renamed == [tensor.shape for tensor in types]


def _closed(parameters: Sequence[Node], outputs: Sequence[Node], effects: Sequence[Node], first: int) -> _Traced:
    """Copies the nodes from serial number `first` on. Each older one that they use becomes a parameter."""
    found = reachable([*outputs, *effects], lambda node: node.inputs if node.serial >= first else ())
    new = {node: node for node in parameters}
    captured = []
    for node in sorted(set(found) - new.keys(), key=lambda node: node.serial):
        if node.serial < first and (node.inputs or node.op is PARAMETER):
            require(isinstance(node.type, Tensor), f"a body cannot use the outer {node}")
            new[node] = ops.parameter("outer", node.type)
            captured.append(node)
        else:
            new[node] = node.with_inputs([new[operand] for operand in node.inputs])
    ends = ([new[node] for node in nodes] for nodes in ([*parameters, *captured], outputs, effects))
    return _Traced(Graph(*ends), captured)
