"""Graphs with constant weights, against the interpreter."""

import numpy as np
import pytest
from differential import assert_close, before_guard_page, random_array, run_natively, tensor

from graphkiln.frozen import FrozenProgram
from graphkiln.ir import Graph, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=32)


def check_frozen(inputs, weights, outputs, sizes=({},), values=()):
    """Compares the outputs for each binding of the sizes, and returns the program at the last."""
    graph, rng = Graph([*inputs[:1], *weights, *inputs[1:]], outputs), np.random.default_rng(0)
    values = {each: random_array(rng, each.tensor, {}) for each in weights} | dict(values)
    fixed = {each: before_guard_page(values[each]) for each in weights}
    for array in fixed.values():
        array.flags.writeable = False
    program = FrozenProgram(graph, fixed)
    for binding in sizes:
        given = {each: random_array(rng, each.tensor, binding) for each in inputs} | values
        expected = interpret(graph, [given[each] for each in graph.parameters], binding)
        actual = run_natively(program, graph, [before_guard_page(given[each]) for each in inputs], binding)
        for ours, reference in zip(actual, expected, strict=True):
            assert_close(ours, np.asarray(reference))
    return program.bind(sizes[-1])


def test_a_layer_runs_on_its_other_parameters():
    x, residual, weight, bias = tensor(N, 20), tensor(N, 30), tensor(30, 20), tensor(30)
    y = ops.contract("mk,nk->mn", x, weight) + bias + residual
    assert len(check_frozen([x, residual], [weight, bias], [y], [{"n": n} for n in (0, 1, 13)]).kernels) == 1


def test_a_weight_of_another_type_is_refused():
    x, weight = tensor(3), tensor(3)
    with pytest.raises(TypeError, match="float64"):
        FrozenProgram(Graph([x, weight], [x * weight]), {weight: np.zeros(3)})
