"""Programs with control flow, each beside the same program in plain Python."""

from typing import NamedTuple

import numpy as np
from differential import tensor

from graphkiln.ir import Builder, DType, Graph, Ref, Tensor, ops
from graphkiln.ir.library import compaction
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=8)
INT = Tensor(DType.I64, ())
PROGRAMS = {}


class Case(NamedTuple):
    graph: Graph
    expected: object  # takes the arrays, may change the last, and gives the outputs


def program(build):
    """Each takes a builder, a vector of any length, an integer and a ref."""

    def case():
        builder = Builder()
        parameters = [tensor(N), tensor(dtype=DType.I64), ops.parameter("state", Ref(Tensor(DType.F32, (N,))))]
        outputs, expected = build(builder, *parameters)
        return Case(Graph(parameters, outputs, builder.tokens()), expected)

    PROGRAMS[build.__name__] = case
    return case


def integer(value):
    return ops.constant(value, DType.I64)


def total(x):
    return ops.reduce("add", x, range(x.rank))


def repeat(b, count, body, *carries):
    return b.while_loop(lambda i, *_: i < count, lambda i, *xs: [i + 1, *body(*xs)], integer(0), *carries)[1:]


@program
def swapped_loop_arguments(b, x, k, state):
    return repeat(b, k, lambda p, q: [q, p], x, x * 2), lambda x, k, _: [x * 2, x] if k % 2 else [x, x * 2]


@program
def a_loop_result_beside_its_initial_value(b, x, k, state):
    start = x + 1
    (result,) = repeat(b, k, lambda y: [y * 2], start)
    return [result, start, result + start], lambda x, k, _: [(x + 1) * 2**k, x + 1, (x + 1) * (2**k + 1)]


@program
def equal_initial_values_stay_apart(b, x, k, state):
    zeros = [ops.constant(0, DType.F32, (N,)) for _ in range(2)]
    return repeat(b, k, lambda p, q: [p + x, q - x], *zeros), lambda x, k, _: [k * x, -k * x]


@program
def a_carry_that_is_read_at_other_positions(b, x, k, state):
    flipped = repeat(b, k, lambda y: [ops.narrow(y, 0, N - 1, N, -1) + 1], x)
    return flipped, lambda x, k, _: [(x[::-1] if k % 2 else x) + k]


@program
def branches_that_return_their_input_or_take_nothing(b, x, k, state):
    same = b.cond(k > 1, lambda y: [y, y], lambda y: [y * 3, x], x + 1)
    made = b.cond(k > 2, lambda: [integer(4)], lambda: [k])
    return same + made, lambda x, k, _: [*([x + 1] * 2 if k > 1 else [3 * x + 3, x]), 4 if k > 2 else k]


@program
def consecutive_ifs(b, x, k, state):
    y = x
    for bit in (1, 2, 4):
        (y,) = b.cond(k & bit, lambda y, bit=bit: [y + bit], lambda y: [y * 1], y)
    return [y], lambda x, k, _: [x + k]


@program
def a_switch_of_many(b, x, k, state):
    branches = [lambda y, n=n: [y * n + total(y)] for n in range(6)]
    return b.switch(k, branches, x), lambda x, k, _: [x * k + x.sum()]


@program
def two_calls_of_one_function(b, x, k, state):
    def scaled(y):
        return [y * x, y]

    first, second = b.call(scaled, x + 1), b.call(scaled, x + 2)
    return [first[0] - second[0], first[1], *b.call(scaled, first[0])], lambda x, k, _: [
        -x,
        x + 1,
        (x + 1) * x * x,
        (x + 1) * x,
    ]


@program
def tree_recursion(b, x, k, state):
    def fibonacci(n):
        def split():
            (one,), (two,) = (b.call(fibonacci, n - each, results=[x.tensor]) for each in (1, 2))
            return [one + two]

        return b.cond(n < 2, lambda: [x * ops.cast(n, DType.F32)], split)

    return b.call(fibonacci, k), lambda x, k, _: [x * [0, 1, 1, 2, 3, 5][k]]


@program
def mutual_recursion_through_a_scan(b, x, k, state):
    def outer(n, y):
        return b.cond(n > 0, lambda: b.call(inner, n, y), lambda: [y + 1])

    def inner(n, y):
        def trip(carry, factor):
            return [carry + b.call(outer, n - 1, y, results=[y.tensor])[0] * factor], []

        return b.scan(trip, [y], [ops.literal(np.array([0.5, 0.25], np.float32))])[0]

    def expected(x, k, _):
        return [x + 0.75 * expected(x, k - 1, _)[0] if k else x + 1]

    return b.call(outer, k, x), expected


@program
def scans_in_both_directions(b, x, k, state):
    def trip(carry, element):
        return [carry + element], [carry + element, carry]

    zero = [ops.constant(0, DType.F32)]
    (last,), (sums, _) = b.scan(trip, zero, [x])
    _, (_, after) = b.scan(trip, zero, [sums * 2], reverse=True)
    return [last, sums, after], lambda x, k, _: [x.sum(), x.cumsum(), 2 * (x.cumsum().sum() - x.cumsum().cumsum())]


@program
def nested_scans_around_a_branch(b, x, k, state):
    def element(carry, value):
        return b.cond(value > 0, lambda: [carry + value], lambda: [carry]), [value * 2]

    def row(carry, values):
        return b.scan(element, [carry], [values])

    square = ops.reshape(x, (N, 1)) * x
    (positive,), (doubled,) = b.scan(row, [ops.constant(0, DType.F32)], [square])
    return [positive, doubled], lambda x, k, _: [np.outer(x, x).clip(0).sum(), 2 * np.outer(x, x)]


@program
def state_in_a_branch_in_a_loop(b, x, k, state):
    def add():
        b.assign(state, b.load(state) + x)
        return []

    def trip(i):
        b.cond(i & 1, add, lambda: [])
        return [i + 1]

    before = b.load(state)
    b.while_loop(lambda i: i < k, trip, integer(0))

    def expected(x, k, state):
        old = state.copy()
        state += x * (k // 2)
        return [old, state.copy()]

    return [before, b.load(state)], expected


@program
def state_in_a_recursive_function(b, x, k, state):
    def descend(n):
        b.cond(n > 0, lambda: b.call(descend, n - 1, results=[]), lambda: [])
        b.assign(state, b.load(state) * 2)
        return []

    b.call(descend, k)
    b.assign(state, b.load(state) + 1)
    b.call(descend, integer(0))

    def expected(x, k, state):
        state[...] = (state * 2 ** (k + 1) + 1) * 2
        return []

    return [], expected


@program
def sizes_from_data(b, x, k, state):
    count = b.read_size(k)
    picked = ops.gather(x, [found := compaction.true_positions(b, x > 0)], found.shape)
    outer = ops.reshape(picked, (*picked.shape, 1)) * ops.cast(ops.iota([count]), DType.F32)
    return [x + 1, outer, total(outer)], lambda x, k, _: [x + 1, y := np.outer(x[x > 0], np.arange(k)), y.sum()]


@program
def sizes_from_data_in_a_loop(b, x, k, state):
    def trip(y, sums):
        found = compaction.true_positions(b, y > 0)
        return [y - 0.5, sums + total(ops.elementwise("exp", ops.gather(y, [found], found.shape)))]

    def expected(x, k, _):
        return [x - 0.5 * k, sum(np.exp(y[y > 0]).sum() for y in (x - np.float32(0.5 * i) for i in range(k)))]

    return repeat(b, k, trip, x, ops.constant(0, DType.F32)), expected


@program
def a_loop_over_a_size_from_data(b, x, k, state):
    found = compaction.true_positions(b, x > 0)
    picked = ops.gather(x, [found], found.shape)
    carries, rows = b.scan(lambda carry, value: ([carry + value], [carry]), [picked], [picked])

    def expected(x, k, _):
        y = x[x > 0]
        return [y + y.sum(), y + (y.cumsum() - y)[:, None]]

    return carries + rows, expected


@program
def sizes_from_data_across_recursion(b, x, k, state):
    def descend(n):
        steps = ops.cast(ops.iota([b.read_size(n * 3)]), DType.F32)
        kept = ops.scan("add", steps, 0)
        (below,) = b.cond(n > 0, lambda: b.call(descend, n - 1, results=[x.tensor]), lambda: [x + total(kept * kept)])
        return [below + total(kept * (total(below) * 0 + 1))]

    return b.call(descend, k), lambda x, k, _: [x + sum(np.arange(3 * n).cumsum().sum() for n in range(k + 1))]


@program
def branches_of_different_sizes(b, x, k, state):
    def positive():
        found = compaction.true_positions(b, x > 0)
        return [ops.gather(x, [found], found.shape)]

    (y,) = b.cond(k > 1, positive, lambda: [ops.concat([x, x], 0)])
    return [y, y * total(y)], lambda x, k, _: [y := x[x > 0] if k > 1 else np.tile(x, 2), y * y.sum()]


@program
def carries_that_grow(b, x, k, state):
    def expected(x, k, _):
        p = q = x
        for _ in range(k):
            p, q = np.concatenate([p, q + 1]), p
        return [p, q]

    return repeat(b, k, lambda p, q: [ops.concat([p, q + 1], 0), p], x, x), expected


@program
def a_while_loop_that_stacks(b, x, k, state):
    (_, y), (steps, rows) = b.stacking_while_loop(
        lambda i, y: i < k * 15, lambda i, y: ([i + 1, y + 1], [i, y]), integer(0), x
    )
    return [y, steps, rows], lambda x, k, _: [x + 15 * k, np.arange(15 * k), x + np.arange(15 * k)[:, None]]


@program
def distinct_values(b, x, k, state):
    def expected(x, k, _):
        values, firsts, numbers, counts = np.unique(np.rint(x * k), True, True, True)
        return [values, numbers, counts, firsts]

    return compaction.unique(b, ops.elementwise("round", x * ops.cast(k, DType.F32))), expected
