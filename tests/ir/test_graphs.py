"""Type rules, the verifier, and the text and JSON forms."""

import numpy as np
import pytest

from graphkiln.ir import DType, Graph, GraphError, Ref, Tensor, located, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops.effects import ASSIGN, LOAD
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import symbol
from graphkiln.ir.text import to_text
from graphkiln.ir.verifier import verify

N = symbol("n", low=1)
VECTOR = Tensor(DType.F32, (N,))


@ops.composite
def scaled_sum(x, factor):
    return ops.reduce("add", x * factor, [1])


def example():
    x, total = ops.parameter("x", Tensor(DType.F32, (N, 2))), ops.parameter("total", Ref(VECTOR))
    effects = ops.Effects()
    with located("model.py:7"):
        effects.assign(total, effects.load(total) + scaled_sum(x, -0.0) + scaled_sum(x, 2.0))
    halves = ops.narrow(x, 0, 0, N // 2) + ops.literal(np.array([np.nan, 1], np.float32))
    return Graph([x, total], [halves], effects.tokens())


def test_json_keeps_structure_sources_and_values():
    graph = example()
    decoded = from_json(to_json(graph))
    verify(decoded)
    assert to_text(decoded) == to_text(graph)
    total = np.ones(3, np.float32)
    (halves,) = interpret(decoded, [np.ones((3, 2), np.float32), total], {"n": 3})
    np.testing.assert_array_equal(total, [5, 5, 5])
    np.testing.assert_array_equal(halves, [[np.nan, 2]])


def test_text_shows_types_regions_and_sources():
    text = to_text(example())
    assert "ref float32[n] = parameter(name='total')" in text
    assert "body=region2)  # model.py:7" in text
    assert "constant(value=-0.0)" in text


def test_a_type_error_cites_the_users_line():
    with located("model.py:9"), pytest.raises(GraphError, match=r"add.*model.py:9.*differ in dtype"):
        ops.parameter("x", VECTOR) + ops.iota([N])


def test_the_verifier_rejects_a_stale_type():
    x = ops.parameter("x", Tensor(DType.F64, (3,)))
    with pytest.raises(GraphError, match="its operands give"):
        verify(Graph([x], [(-ops.parameter("y", VECTOR)).with_inputs([x])]))


def test_the_verifier_rejects_an_unlisted_parameter():
    with pytest.raises(GraphError, match="parameter list"):
        verify(Graph([], [ops.parameter("x", VECTOR)]))


def test_the_verifier_rejects_a_read_that_ignores_a_write():
    ref, start = ops.parameter("state", Ref(VECTOR)), ops.update_state()
    write = ASSIGN(ref, ops.constant(0, DType.F32, (N,)), start)
    with pytest.raises(GraphError, match="does not follow the last write"):
        verify(Graph([ref], [LOAD(ref, start)], [write]))


def test_the_interpreter_counts_its_inputs():
    with pytest.raises(TypeError, match="takes 2 inputs, not 1"):
        interpret(example(), [np.ones((3, 2), np.float32)], {"n": 3})
