"""State that a graph updates: a few replaced rows are stored in place, and readers see them with no copy."""

from contextlib import nullcontext

import numpy as np
import pytest
from differential import check, tensor

from graphkiln.compiler.driver import compile_program
from graphkiln.ir import DType, Graph, Tensor, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.library.indexing import put_rows
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.updates import STORED_ROWS, early_stores
from graphkiln.ir.ops.views import inverse_order
from graphkiln.passes.state import with_state


class Given:
    def __init__(self, graph):
        self.tokens = lambda: graph.effects


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("targets", [[3, 0], [1, 1], [4, 9]], ids=["distinct", "repeated", "outside"])
@pytest.mark.parametrize("own_rows", [False, True])
def test_rows_are_stored_along_any_axis(order, targets, own_rows):
    state, places = tensor(5, 6, 20), tensor(2, dtype=DType.I64)
    base = ops.transpose(state, order)
    given = tensor(2, *base.shape[1:])
    new = ops.transpose(put_rows(base, places, ops.narrow(base, 0, 0, 2) if own_rows else given), inverse_order(order))
    plain = Graph([state, places, given], [ops.reduce("add", new * new, [1]), new])
    graph = with_state(Graph(plain.parameters, plain.outputs[:1]), {state: new})
    assert any(node.op is STORED_ROWS for node in graph.nodes)
    arrays = [np.random.default_rng(0).standard_normal(x.shape).astype(x.dtype.numpy) for x in plain.parameters]
    arrays[1][:] = targets
    check(graph.parameters, graph.outputs, Given(graph), arrays=arrays)
    expected = interpret(plain, arrays)
    np.testing.assert_equal([*interpret(graph, arrays), arrays[0]], expected)


@pytest.mark.parametrize("is_atomic", [True, False])
def test_rows_are_stored_before_they_are_read_unless_a_later_check_may_undo_that(is_atomic):
    state, places, rows, effects = tensor(5, 20), tensor(1, dtype=DType.I64), tensor(1, 20), ops.Effects()
    total = ops.reduce("add", new := put_rows(state, places, rows), [0])
    effects.check(places < 5, IndexError, "first")
    effects.check(total < 100, ValueError, "later")
    graph = with_state(Graph([state, places, rows], [total], effects.tokens()), {state: new}, is_atomic)
    assert bool(early_stores(graph)) != is_atomic
    bound, arrays = (
        compile_program(graph).bind({}),
        [np.ones(x.shape, x.dtype.numpy) for x in (new, places, rows, total)],
    )
    for place, value, error, expected in [
        (9, 2, IndexError, 1),
        (4, 3, None, 3),
        (4, 99, ValueError, 99 - 96 * is_atomic),
    ]:
        arrays[1][:], arrays[2][:] = place, value
        with pytest.raises(error) if error else nullcontext():
            bound.run([array.ctypes.data for array in arrays])
        assert np.equal(arrays[0].T, [1, 1, 1, 1, expected]).all() and (error or (arrays[3] == 7).all())


def test_a_state_that_moves_is_stored_whole():
    state, places, rows = tensor(4, 4), tensor(1, dtype=DType.I64), tensor(1, 4)
    graph = with_state(Graph([state, places, rows], []), {state: ops.transpose(put_rows(state, places, rows), [1, 0])})
    assert not any(node.op is STORED_ROWS for node in graph.nodes)
    check(graph.parameters, [], Given(graph))


def test_a_graph_repeats_while_its_flag_is_set():
    count, flag = tensor(dtype=DType.I64), PARAMETER(name="flag", type=Tensor(DType.I64, ()), repeats=True)
    graph = with_state(Graph([count, flag], []), {count: count * 2, flag: ops.cast(count < 500, DType.I64)})
    arrays = [np.array(1), np.array(0)]
    compile_program(graph).bind({}).run([array.ctypes.data for array in arrays])
    assert arrays == [1024, 0]
