"""State, checks and host ops."""

import numpy as np
import pytest
from differential import check, run_natively, state, tensor

from graphkiln.compiler.driver import compile_program
from graphkiln.ir import DType, Graph, ops


def test_a_value_read_before_a_write_keeps_the_old_contents():
    ref, effects = state(40), ops.Effects()
    old = effects.load(ref)
    effects.assign(ref, old * 2)
    between = effects.load(ref)
    effects.assign(ref, between + 1)
    check([ref], [old, between, old + effects.load(ref)], effects)


def test_two_refs_swap():
    a, b, effects = state(50), state(50), ops.Effects()
    first, second = effects.load(a), effects.load(b)
    effects.assign(a, second)
    effects.assign(b, first)
    check([a, b], [], effects)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: ops.transpose(x, [1, 0]),
        lambda x: ops.narrow(x, 0, 69, 70, -1),
        lambda x: ops.contract("ik,kj->ij", x, x),
    ],
)
def test_a_ref_is_not_overwritten_while_other_positions_are_still_read(move):
    ref, effects = state(70, 70), ops.Effects()
    effects.assign(ref, move(effects.load(ref)) + 1)
    check([ref], [], effects)


@pytest.mark.cpu_only
def test_an_update_is_stored_by_its_gradients_contraction_after_the_old_weights_reader():
    weight, x, dy, effects = state(24, 40), tensor(30, 40), tensor(30, 24), ops.Effects()
    old = effects.load(weight)
    gradient, dx = ops.contract("bo,bi->oi", dy, x), ops.contract("bo,oi->bi", dy, old)
    effects.assign(weight, old - gradient * 0.1)
    program = check([weight, x, dy], [dx], effects)
    assert len(program.kernels) == 2
    assert program.arena_bytes == 0


def test_a_failed_check_changes_nothing_and_the_earliest_failure_is_raised():
    ref, x, effects = state(100_000), tensor(9), ops.Effects()
    effects.assign(ref, effects.load(ref) + 1)
    effects.check(ops.reduce("add", x, [0]) < 100, IndexError, "too large")
    effects.check(x < 5, ValueError, "an element is too large")
    graph = Graph([ref, x], [], effects.tokens())
    program, counts = compile_program(graph), np.zeros(100_000, np.float32)
    with pytest.raises(IndexError, match=r"^too large"):
        run_natively(program, graph, [counts, np.full(9, 20, np.float32)])
    with pytest.raises(ValueError, match="an element"):
        run_natively(program, graph, [counts, np.arange(9, dtype=np.float32)])
    assert not counts.any()
    run_natively(program, graph, [counts, np.zeros(9, np.float32)])
    assert (counts == 1).all()


def test_host_ops_run_in_order_between_kernels_even_if_unused():
    calls = []

    def host(call, operands, sizes, results):
        calls.append(call)
        results[0][...] = np.sort(operands[0])

    x, effects = tensor(20), ops.Effects()
    (ordered,) = effects.host("sort", "first", [x * 2], [x.tensor])
    effects.host("sort", "unused", [x], [x.tensor])
    check([x], [ordered, ordered + x], effects, host=host)
    assert calls == ["first", "unused"] * 2


def test_a_failed_host_op_changes_nothing():
    def host(call, operands, sizes, results):
        raise KeyError(call)

    ref, effects = state(4), ops.Effects()
    effects.assign(ref, ops.constant(1, DType.F32, (4,)))
    effects.host("fails", "late", [], [])
    graph, contents = Graph([ref], [], effects.tokens()), np.zeros(4, np.float32)
    with pytest.raises(KeyError, match="late"):
        run_natively(compile_program(graph), graph, [contents], host=host)
    assert not contents.any()
