"""Lowers control flow to labels and jumps between basic blocks, each of which is planned as a graph of its own.

Loop-carried values are refs that the body updates in place. Rows of a sequence, and a function's arguments and results,
are reached through registers, so they are never copied.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from graphkiln.compiler.plan_builder import memory_of
from graphkiln.compiler.plan_merger import Frame, PlanMerger
from graphkiln.ir import DType, Graph, Node, Tensor, ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.ops.control import (
    CALL,
    LOOP,
    READ_SIZE,
    RECURSE,
    SWITCH,
    all_nodes,
    defined_sizes,
    has_late_outputs,
    late_symbols,
    row_of,
    too_deep,
    types_of,
)
from graphkiln.ir.ops.effects import LOAD
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import Shape, Size
from graphkiln.memory.buffers import Location
from graphkiln.passes.basic_blocks import Blocks, read_in_place, with_carries_as_refs
from graphkiln.runtime.plan import CallStep, JumpStep, LabelStep, MoveStep, OutputStep, Plan, ReturnStep

Action = Callable[[], None]


def link(graph: Graph, rewrite: Callable[[Graph], Graph], plan_block: Callable[[Graph], Plan]) -> Plan:
    """`graph` has been through `rewrite` already, and its regions have not."""
    count = len(graph.parameters)
    linker = _Linker(PlanMerger(count), rewrite, plan_block)
    callers = [memory_of(node) for node in (*graph.parameters, *graph.outputs)]
    places = [Location("caller", number) for number in range(len(callers))]
    ask = functools.partial(linker.code.add, OutputStep, ()) if has_late_outputs(graph) else None
    linker.region(graph, places[:count], places[count:], ask)
    return linker.code.finish(callers, linker.call_depth)


def _pointer(register: int, offset: Size = 0) -> Location:
    return Location("pointer", register, offset)


def _number(value: Size) -> Location:
    return Location("number", 0, value)


@dataclass
class _Subroutine:
    """A function whose body has been emitted once, with the registers of its calling convention."""

    call: Node
    label: int
    frame: Frame
    pointers: list[int]  # to its arguments, then its results
    levels_left: int  # a register
    is_recursive: bool
    resizes: bool
    inner_depth: int = 0  # of the calls that it makes to others


class _Linker:
    def __init__(
        self, code: PlanMerger, rewrite: Callable[[Graph], Graph], plan_block: Callable[[Graph], Plan]
    ) -> None:
        self.code, self.call_depth = code, 0
        self._rewrite, self._plan_block = rewrite, plan_block
        self._functions: dict[Graph, _Subroutine] = {}
        self._callers: dict[str, _Subroutine] = {}

    def region(
        self, graph: Graph, arguments: Sequence[Location], targets: Sequence[Location], make_room: Action | None = None
    ) -> None:
        """Leaves the outputs in `targets`. If those exist only after `make_room`, it comes before the last block."""
        self.code.expect(graph)
        blocks, homes = Blocks(graph), dict(zip(graph.parameters, arguments, strict=True))
        last, remaining = len(blocks.controls), []
        for output, target in zip(graph.outputs, targets, strict=True):
            value = without_reshapes(output)
            if not make_room and value not in homes and blocks.is_stored_before(last, value):
                homes[value] = target
            else:
                remaining.append((output, target))
        results = {(node.inputs[0], node.attrs["position"]): node for node in graph.nodes if node.op is ITEM}

        def home_of(node: Node) -> Location:
            if node not in homes:
                homes[node] = self.code.buffer(node.tensor.nbytes)
            return homes[node]

        def run_block(number: int, copies: Sequence[tuple[Node, Location]]) -> None:
            block, reads, keeps = blocks.block(number, [value for value, _ in copies])
            self._block(block, [*map(home_of, reads), *(target for _, target in copies), *map(home_of, keeps)])

        for number, node in enumerate(blocks.controls):
            assert isinstance(node.type, tuple)
            parts = [results.get((node, n)) or ops.item(node, n) for n in range(1, len(node.type))]
            given = list(map(home_of, parts))
            copies = list(zip(node.inputs[1 : 1 + node.attrs.get("carries", 0)], given, strict=False))
            operands = []
            for value in map(without_reshapes, read_in_place(node)):
                value = value.inputs[0] if value.op is LOAD else value
                if not blocks.is_stored_before(number + 1, value):
                    copies.append((value, self.code.buffer(value.tensor.nbytes)))
                    operands.append(copies[-1][1])
                else:
                    operands.append(home_of(value))
            if node.op is LOOP:
                self._define(node, types_of(parts), types_of(node.inputs[1:]))
            run_block(number, copies)
            self.code.keep_alive([*operands, *given])
            _LOWERINGS[node.op](self, node, operands, given)
            self.code.keep_alive([*operands, *given], self.code.phase - 1)
        if make_room:
            make_room()
        run_block(last, remaining)

    def _block(self, graph: Graph, callers: Sequence[Location]) -> None:
        if graph.outputs or any(effect.inputs for effect in graph.effects):
            self.code.add_block(self._plan_block(graph), callers)

    def _define(self, node: Node, patterns: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
        """Gives the node's own symbols the sizes that they stand for in the patterns."""
        defines: Shape = node.attrs["defines"]
        if defines:
            count = node.attrs.get("carries", len(patterns))
            sizes = defined_sizes(patterns[:count], [tensor.shape for tensor in actual[:count]], defines)
            self.code.resize(tuple(sizes), tuple(sizes.values()))

    def _label(self, label: int) -> None:
        self.code.add(LabelStep, (), label)

    def _jump(self, selector: Location | None, *labels: int) -> None:
        self.code.add(JumpStep, [selector] if selector else [], labels)

    def _move(self, values: Mapping[int, Location]) -> None:
        if values:
            self.code.add(MoveStep, list(values.values()), tuple(values))

    def _read_size(self, node: Node, operands: list[Location], results: list[Location]) -> None:
        self.code.resize(node.attrs["defines"], source=operands)

    def _switch(self, node: Node, operands: list[Location], results: list[Location]) -> None:
        labels, end = [self.code.label() for _ in node.attrs["regions"]], self.code.label()
        self._jump(operands[0], *labels)
        for label, branch in zip(labels, node.attrs["regions"], strict=True):
            self._label(label)
            define = functools.partial(self._define, node, node.attrs["results"], types_of(branch.outputs))
            self.region(self._rewrite(branch), operands[1:], results, define if node.attrs["defines"] else None)
            if label != labels[-1]:
                self._jump(None, end)
        self._label(end)

    def _loop(self, node: Node, operands: list[Location], results: list[Location]) -> None:
        code, attrs, (body,) = self.code, node.attrs, node.attrs["regions"]
        count, walked, trips = attrs["carries"], attrs["sequences"], attrs["trips"]
        rows = [row_of(sequence.tensor) for sequence in read_in_place(node)[:walked]]
        rows += types_of(body.outputs[count:])
        cursors = [code.register() for _ in rows]
        first, step = (trips - 1, -1) if attrs["reverse"] else (0, 1)
        starts, advances = {}, {}
        for cursor, whole, row in zip(cursors, [*operands[:walked], *results[count:]], rows, strict=True):
            starts[cursor] = whole._replace(offset=whole.offset + first * row.nbytes)
            advances[cursor] = _pointer(cursor, step * row.nbytes)
        conditions = results[:1] if attrs["conditional"] else []
        if trips is not None:
            trips_left = code.register()
            starts[trips_left], advances[trips_left] = _number(trips), _pointer(trips_left, -1)
            conditions.append(Location("register", trips_left))
        top, end = code.label(), code.label()

        def repeat_if_due() -> None:
            for condition in conditions[:-1]:
                self._jump(condition, end, holds := code.label())
                self._label(holds)
            self._jump(conditions[-1], end, top)

        self._move(starts)
        repeat_if_due()
        self._label(top)
        pointers = list(map(_pointer, cursors))
        self._trip(node, [*results[:count], *pointers[:walked], *operands[walked:]], pointers[walked:])
        self._move(advances)
        repeat_if_due()
        self._label(end)

    def _trip(self, node: Node, arguments: list[Location], rows: list[Location]) -> None:
        (body,), count = node.attrs["regions"], node.attrs["carries"]
        carried, following = types_of(body.parameters[:count]), types_of(body.outputs[:count])
        own = symbols_in(node.attrs["defines"])
        changing = {number: arguments[number] for number in range(count) if own & symbols_in(carried[number])}
        graph = self._rewrite(with_carries_as_refs(body, [carry for carry in range(count) if carry not in changing]))
        if not changing:
            self.region(graph, arguments, rows)
            return
        self.code.expect(graph)
        # These wait in the old frames while the carries move to a new one.
        waiting = {self.code.register(): self.code.buffer(following[number].nbytes) for number in changing}
        self.region(graph, arguments, [*waiting.values(), *rows], make_room=lambda: None)
        self._move(waiting)
        self._define(node, carried, following)
        copied = [ops.parameter("carry", carried[number]) for number in changing]
        self._block(Graph(copied, copied), [*map(_pointer, waiting), *changing.values()])
        self.code.keep_alive(list(waiting.values()))

    def _call(self, node: Node, operands: list[Location], results: list[Location]) -> None:
        function = self._functions.get(node.attrs["regions"][0]) or self._add_function(node)
        levels = node.attrs["depth_limit"] if function.is_recursive else 1
        stack = self.code.buffer(levels * function.frame.nbytes)
        if caller := next(reversed(self._callers.values()), None):
            caller.inner_depth = max(caller.inner_depth, levels * (1 + function.inner_depth))
        else:
            self.call_depth = max(self.call_depth, levels * (1 + function.inner_depth))
        self._enter(function, operands, results, stack, _number(levels - 1))

    def _recurse(self, node: Node, operands: list[Location], results: list[Location]) -> None:
        function, allowed, refused = self._callers[node.attrs["name"]], self.code.label(), self.code.label()
        self._jump(levels := Location("register", function.levels_left), refused, allowed)
        self._label(refused)
        failure = ops.Effects()
        failure.check(ops.constant(False, DType.BOOL), RecursionError, too_deep(function.call))
        self.code.add_block(self._plan_block(self._rewrite(Graph([], [], failure.tokens()))), [])
        self._jump(levels, allowed)  # It ends the run, since the check has failed.
        self._label(allowed)
        self._enter(
            function, operands, results, Location("after", function.frame.register), _pointer(function.levels_left, -1)
        )

    def _enter(
        self,
        function: _Subroutine,
        operands: list[Location],
        results: list[Location],
        frame: Location,
        levels: Location,
    ) -> None:
        values = dict(zip(function.pointers, operands, strict=False))
        values |= zip(reversed(function.pointers), reversed(results), strict=False)
        values |= {function.frame.register: frame, function.levels_left: levels}
        self.code.add(CallStep, list(values.values()), tuple(values), function.label)
        if function.resizes:
            self.code.resize(())

    def _add_function(self, call: Node) -> _Subroutine:
        code, name, (body,) = self.code, call.attrs["name"], call.attrs["regions"]
        pointers, count = [code.register() for _ in (*body.parameters, *body.outputs)], len(body.parameters)
        is_recursive = any(node.op is RECURSE and node.attrs["name"] == name for node in all_nodes(body))
        self._jump(None, skipped := code.label())
        with code.function() as frame:
            function = _Subroutine(
                call, code.label(), frame, pointers, code.register(), is_recursive, bool(late_symbols(body))
            )
            self._functions[body] = self._callers[name] = function
            self._label(function.label)
            places = list(map(_pointer, pointers))
            self.region(self._rewrite(body), places[:count], places[count:])
            code.add(ReturnStep, (), function.label)
            del self._callers[name]
        self._label(skipped)
        return function


_LOWERINGS = {
    READ_SIZE: _Linker._read_size,
    SWITCH: _Linker._switch,
    LOOP: _Linker._loop,
    CALL: _Linker._call,
    RECURSE: _Linker._recurse,
}
