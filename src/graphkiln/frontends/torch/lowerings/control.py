"""Branches and loops. Each body arrives as a `Body`, and Python numbers are carried as scalar tensors."""

from collections.abc import Sequence
from typing import Any

from graphkiln.compat.operators import cond_op, scan_op, while_loop_op, while_loop_stack_output_op
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS, Body, Context, Operand, as_node, fit, node_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import sampling
from graphkiln.ir.symbolic import maximum


def _with_gaps(values: Sequence[Node], body: Body) -> list[Node | None]:
    """A body leaves out the results that are None."""
    given = iter(values)
    return [None if is_gap else next(given) for is_gap in body.gaps]


def _cond(context: Context, predicate: Operand, if_true: Body, if_false: Body) -> Any:
    return _with_gaps(context.effects.cond(as_node(predicate, DType.BOOL), if_true.run, if_false.run), if_true)


class _Trips:
    """Gives each trip a seed of its own, as one more carry, if the loop draws random numbers."""

    def __init__(self, context: Context, carries: Sequence[Operand], *bodies: Body) -> None:
        self._context, self._count = context, len(carries)
        self.seeds = [context.seed] * any(body.draws for body in bodies)
        self.start = [*map(node_of, carries), *self.seeds]

    def run(self, body: Body, values: Sequence[Node]) -> list[Node]:
        context, outer, stop = self._context, self._context.seed, self._count + len(self.seeds)
        context.seed = values[self._count] if self.seeds else outer
        try:
            return body.run(*values[: self._count], *values[stop:])
        finally:
            context.seed = outer

    def step(self, body: Body, values: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """The next carries, and the body's other results."""
        results, count = self.run(body, values), self._count
        carries = [fit(new, old.shape) for new, old in zip(results[:count], values, strict=False)]
        for seed in values[count : count + len(self.seeds)]:
            carries.append(ops.bitcast(sampling.wide_bits(seed, (), self._context.new_stream()), DType.I64))
        return carries, results[count:]


def _while_loop(context: Context, condition: Body, body: Body, carries: list[Operand]) -> Any:
    trips = _Trips(context, carries, condition, body)
    return context.effects.while_loop(
        lambda *values: trips.run(condition, values)[0], lambda *values: trips.step(body, values)[0], *trips.start
    )


def _stacking_while_loop(context: Context, condition: Body, body: Body, carries: list[Operand]) -> Any:
    """The carries after each trip, or after no trip at all the first ones."""
    trips = _Trips(context, carries, condition, body)

    def step(*values: Node) -> tuple[list[Node], list[Node]]:
        following, _ = trips.step(body, values)
        return following, following[: len(carries)]

    _, stacks = context.effects.stacking_while_loop(lambda *x: trips.run(condition, x)[0], step, *trips.start)
    extended = [ops.concat([x, ops.reshape(y, (1, *y.shape))], 0) for x, y in zip(stacks, trips.start, strict=False)]
    return [ops.narrow(stack, 0, 0, maximum(stacks[0].shape[0], 1)) for stack in extended]


def _scan(context: Context, body: Body, carries: list[Operand], sequences: list[Node]) -> Any:
    trips, length = _Trips(context, carries, body), sequences[0].shape[0]
    for sequence in sequences:
        if sequence.shape[0] != length:
            is_long_enough = ops.size_value(sequence.shape[0]) >= ops.size_value(length)
            context.effects.require(is_long_enough, IndexError, "a scan's first sequence is longer than another")
    walked = [ops.narrow(sequence, 0, 0, length) for sequence in sequences]
    last, stacks = context.effects.scan(lambda *values: trips.step(body, values), trips.start, walked)
    return _with_gaps([*last[: len(carries)], *stacks], body)


LOWERINGS.update(
    {cond_op: _cond, while_loop_op: _while_loop, while_loop_stack_output_op: _stacking_while_loop, scan_op: _scan}
)
