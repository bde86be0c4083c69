"""Chains of views, composed and simplified as index maps, against NumPy moving the elements."""

import random

import numpy as np
import pytest

from graphkiln.backends.cpu.codegen.indexing import Lanes
from graphkiln.ir import DType, Graph, Tensor, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops.views import flatten, source_index, unflatten, view_chain
from graphkiln.ir.symbolic import at_most, evaluate, product, symbol
from graphkiln.passes.simplify import simplify
from graphkiln.tile.program import Program

N, M = symbol("n", low=2), symbol("m", low=1)
BINDINGS = [{"n": 2, "m": 1}, {"n": 3, "m": 4}, {"n": 8, "m": 3}]


def random_view(rng, x):
    """A view of `x`, and the same in NumPy, which takes an array and a function that evaluates sizes."""
    axis = rng.randrange(x.rank)
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]

    def remapped(count, position):
        return ops.remap(x, (*before, count, *after), lambda *at: (*at[:axis], position(at[axis]), *at[axis + 1 :]))

    def reshaped(shape):
        return ops.reshape(x, shape), lambda a, value: a.reshape(list(map(value, shape)))

    match rng.choice(["transpose", "merge", "regroup", "split", "step", "flip", "roll", "repeat", "broadcast"]):
        case "transpose":
            order = rng.sample(range(x.rank), x.rank)
            return ops.transpose(x, order), lambda a, _: a.transpose(order)
        case "merge":
            return reshaped((*before, product((size, *after[:1])), *after[1:]))
        case "regroup":
            return reshaped(rng.sample(x.shape, x.rank))
        case "split":
            factor = rng.choice([each for each in (1, 2, 3, 4, N, M) if size % each == 0])
            return reshaped((*before, *rng.sample([factor, size // factor], 2), *after))
        case "step":
            start, step = rng.randrange(1 + at_most(2, size)), rng.randint(1, 3)
            view = ops.narrow(x, axis, start, (size - start + step - 1) // step, step)
            return view, lambda a, _: a[(*[slice(None)] * axis, slice(start, None, step))]
        case "flip":
            return ops.narrow(x, axis, size - 1, size, -1), lambda a, _: np.flip(a, axis)
        case "roll":
            shift = rng.choice([1, -2, 5, N])
            return remapped(size, lambda i: (i - shift) % size), lambda a, value: np.roll(a, value(shift), axis)
        case "repeat":
            return remapped(2 * size, lambda i: i % size), lambda a, _: np.concatenate([a, a], axis)
    view = ops.broadcast(ops.reshape(x, (*before, 1, size, *after)), (*before, 2, size, *after))
    return view, lambda a, _: np.stack([a, a], axis)


def check_chain(seed):
    rng = random.Random(seed)
    sizes = [1, 2, 3, 4, 6, 8, *[N, M, 2 * N] * (seed % 2)]
    x = view = ops.parameter("x", Tensor(DType.I64, tuple(rng.choices(sizes, k=rng.randint(1, 3)))))
    moves = []
    for _ in range(rng.randint(2, 5)):
        view, move = random_view(rng, view)
        moves.append(move)

    over = Program().range(view.numel)
    index = unflatten(over.index, view.shape)
    for each in view_chain(view)[:-1]:
        index = source_index(each, index)
    position, lanes, simplified = flatten(index, x.shape), Lanes(over, 4), simplify(Graph([x], [view]))
    stride = lanes.stride(position)

    for binding in BINDINGS:
        shape = [evaluate(size, binding) for size in x.shape]
        expected = numbered = np.arange(np.prod(shape)).reshape(shape)
        for move in moves:
            expected = move(expected, lambda size, binding=binding: evaluate(size, binding))
        flat, counted = expected.ravel(), np.arange(expected.size)
        vectors = {lanes.vector.name: counted // 4, lanes.lane.name: counted % 4}
        assert (evaluate(position, binding | {over.symbol.name: counted}) == flat).all(), (seed, position)
        assert (evaluate(lanes.split(position), binding | vectors) == flat).all(), (seed, position)
        if stride is not None:
            assert (flat[counted // 4 * 4] + counted % 4 * evaluate(stride, binding | vectors) == flat).all(), seed
        np.testing.assert_array_equal(interpret(simplified, [numbered], binding)[0], expected, str(seed))


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_composed_index_maps_pick_the_elements_that_numpy_does(first):
    for seed in range(first, first + 100):
        check_chain(seed)
