"""Branches, loops, calls and sizes that data decides."""

import _thread
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from differential import assert_close, check, run_natively, state, tensor
from flow_programs import PROGRAMS, N, integer, repeat, total

import graphkiln
from graphkiln.backends.cpu.executor import program
from graphkiln.compiler.driver import compile_program
from graphkiln.ir import Builder, DType, Graph, GraphError, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.library import compaction
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import evaluate
from graphkiln.ir.text import to_text
from graphkiln.ir.verifier import verify


def run_with_late_outputs(program, graph, arrays, sizes, host=None):
    if not program.has_late_outputs:
        return run_natively(program, graph, arrays, sizes, host)
    outputs = []

    def allocate(sizes):
        outputs.extend(np.empty([evaluate(n, sizes) for n in each.shape], each.dtype.numpy) for each in graph.outputs)
        return [each.ctypes.data for each in outputs]

    program.bind(sizes).allocating(allocate).run([each.ctypes.data for each in arrays], host)
    return outputs


def arrays_for(length, count):
    x, state = np.random.default_rng(length).standard_normal((2, length), np.float32)
    return [x, np.array(count), state]


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_plain_python(name):
    graph, plain = PROGRAMS[name]()
    verify(graph)
    decoded = from_json(to_json(graph))
    assert to_text(decoded) == to_text(graph)
    compiled = [compile_program(graph) for _ in range(2)][1]  # The second comes from the disk cache.
    for length, count in [(5, 0), (1, 1), (0, 2), (37, 5), (8, 4), (5, 3)]:
        reference = arrays_for(length, count)
        expected = plain(reference[0], count, reference[2])
        for run in (partial(interpret, decoded), partial(run_with_late_outputs, compiled, graph)):
            arrays = arrays_for(length, count)
            for ours, theirs in zip(run(arrays, {"n": length}) + arrays, expected + reference, strict=True):
                assert_close(ours, np.asarray(theirs, ours.dtype))


def counting_loop(build, limit, body):
    return build.while_loop(lambda i: i < limit, lambda i: [body(i) or i + 1], integer(0))


def runner(build, parameters, outputs, host=None):
    """Gives two functions of arrays: the interpreter's, and the compiled program's."""
    graph = Graph(parameters, outputs, build.tokens())
    compiled = compile_program(graph)
    return [
        lambda *arrays: interpret(graph, list(map(np.asarray, arrays)), {}, host),
        lambda *arrays: run_with_late_outputs(compiled, graph, list(map(np.asarray, arrays)), {}, host),
    ]


@pytest.mark.parametrize("index", [-1, 3, 1 << 40])
def test_a_switch_index_out_of_range_raises_and_runs_no_branch(index):
    build, k, calls = Builder(), tensor(dtype=DType.I64), []
    build.switch(k, [lambda: build.host("note", "branch", [], [])] * 3)
    for run in runner(build, [k], [], lambda *call: calls.append(call)):
        with pytest.raises(IndexError, match="out of range for 3 branches"):
            run(index)
    assert not calls


def test_recursion_runs_up_to_its_depth_limit_and_raises_past_it():
    def sum_to(n):
        return build.cond(n > 1, lambda: [build.call(sum_to, n - 1, results=[n.tensor])[0] + n], lambda: [n])

    build, k = Builder(), tensor(dtype=DType.I64)
    for run in runner(build, [k], build.call(sum_to, k, depth_limit=2000)):
        with pytest.raises(RecursionError, match="sum_to recursed past its depth_limit of 2000"):
            run(2001)
        assert run(2000) == [2001000]


def test_a_function_is_built_once_however_often_it_is_called():
    def squash(y):
        return [ops.elementwise("tanh", ops.contract("mk,kn->mn", y, y) * 0.01 + 0.1)]

    build, counts = Builder(), []
    y = x = tensor(40, 40)
    for _ in range(12):
        (y,) = build.call(squash, y)
        counts.append(len((bound := check([x], [y], build)).kernels))
    assert counts == [1] * 12
    assert bound.arena_bytes == 2 * x.tensor.nbytes


@pytest.mark.cpu_only
def test_memory_is_shared_between_branches_and_consecutive_loops():
    def mixed(y):
        return [ops.scan("add", ops.scan("max", y, 0), 1) * 0.01]

    build = Builder()
    y = x = tensor(64, 64)
    for _ in range(5):
        (y,) = build.scan(lambda y: (build.cond(total(y) > 0, mixed, lambda y: mixed(-y), y), []), [y], trips=2)[0]
    assert check([x], [y], build).arena_bytes < 6 * x.tensor.nbytes


def test_host_ops_run_in_program_order_in_and_around_a_loop():
    def note(label, value):
        build.host("note", label, [value], [])

    def trip(i):
        note("first", i)
        build.cond(i & 1, lambda: note("odd", i * 10) or [], lambda: [])

    build, k, seen = Builder(), tensor(dtype=DType.I64), []
    note("before", k)
    note("after", *counting_loop(build, k, trip))
    for run in runner(build, [k], [], lambda call, operands, *_: seen.append(f"{call} {operands[0]}")):
        run(3)
    assert seen == ["before 3", "first 0", "first 1", "odd 10", "first 2", "after 3"] * 2


def test_a_failed_check_ends_an_endless_loop_and_changes_nothing():
    def trip(i):
        build.assign(ref, build.load(ref) + 1)
        build.check(i < 5, ValueError, "five trips")

    build, ref, contents = Builder(), state(4), np.zeros(4, np.float32)
    counting_loop(build, 1 << 62, trip)
    for run in runner(build, [ref], []):
        with pytest.raises(ValueError, match="five trips"):
            run(contents)
    assert not contents.any()


@pytest.mark.parametrize("length", [4, 1 << 18])
def test_an_endless_loop_answers_an_interrupt(length):
    build, x, started = Builder(), tensor(length), threading.Event()
    build.host("note", "started", [], [])
    forever = build.while_loop(lambda y: total(y) >= 0, lambda y: [y * 0.5], x)
    _, run = runner(build, [x], forever, lambda *_: started.set())
    threading.Thread(target=lambda: started.wait() and threading.Timer(0.05, _thread.interrupt_main).start()).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(np.ones(length, np.float32))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (run(np.full(length, -1, np.float32))[0] == -1).all()


def test_sizes_that_are_negative_or_too_large_raise():
    build, k = Builder(), tensor(dtype=DType.I64)
    _, run = runner(build, [k], [total(ops.scan("add", ops.iota([build.read_size(k)]), 0))])
    for size, error in [(-1, ValueError), (1 << 50, MemoryError), ((1 << 63) - 1, MemoryError)]:
        with pytest.raises(error, match="a size that data decides"):
            run(size)
    assert run(4) == [10]


@pytest.mark.cpu_only
def test_scratch_grows_with_a_size_from_data_and_few_tables_are_kept(monkeypatch):
    monkeypatch.setattr(program, "_MAX_LATE_SCHEDULES", 4)
    build, k = Builder(), tensor(dtype=DType.I64)
    shape = 20, build.read_size(k, hint=64)
    rows = ops.elementwise("sin", ops.cast(ops.iota(shape, 0) * ops.iota(shape, 1), DType.F32))
    graph = Graph([k], [ops.reduce("max", rows - ops.reduce("min", rows, [1], keep_axes=True), [1])], build.tokens())
    compiled = compile_program(graph)
    for size in (*range(1, 10), 30_000):
        assert_close(*(run(graph, [np.array(size)])[0] for run in (partial(run_natively, compiled), interpret)))
    assert compiled.origin.target.scratch_bytes(compiled.plan) > 0
    assert len(compiled.late_schedules) <= 4


@pytest.mark.cpu_only
def test_a_weight_is_packed_before_its_loop_and_a_profile_covers_every_trip():
    build, x, w = Builder(), tensor(50, 12, 40), tensor(40, 40)

    def trip(h, row):
        return [ops.elementwise("tanh", ops.contract("bi,oi->bo", h, w * 0.1) + row)], []

    (last,), _ = build.scan(trip, [ops.constant(0, DType.F32, (12, 40))], [x])
    bound, arrays = check([x, w], [last], build), [np.ones(each.shape, np.float32) for each in (x, w, last)]
    with graphkiln.profile():
        bound.run([each.ctypes.data for each in arrays])
    assert (arrays[-1] > 0.99).all()
    (product,) = (each for each in bound.kernels if "contract" in each.ops)
    assert "mul" not in product.ops
    assert product.flops == 50 * 2 * 12 * 40 * 40
    assert all(each.seconds > 0 for each in bound.kernels)


def test_overlapping_runs_keep_their_own_sizes_and_calls():
    graph, plain = PROGRAMS["sizes_from_data_across_recursion"]()
    compiled = compile_program(graph)

    def matches(count):
        arrays = arrays_for(9, count % 7)
        assert_close(run_natively(compiled, graph, arrays, {"n": 9})[0], plain(*arrays)[0].astype(np.float32))

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(matches, range(60)))) == 60


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: b.cond(x > 0, lambda: [x], lambda: [x]), "one element"),
        (lambda b, x: b.cond(total(x) > 0, lambda: [x], lambda: [total(x)]), "differ in count, dtype or rank"),
        (lambda b, x: b.while_loop(lambda y: total(y) > 0, lambda y: [y, y], x), "2 values for 1 carries"),
        (lambda b, x: b.scan(lambda p, q: ([], []), [], [x, ops.concat([x, x], 0)]), "each sequence needs 4 rows"),
        (lambda b, x: b.scan(lambda y: ([ops.concat([y, y], 0)], [y]), [x], trips=2), "change size between trips"),
        (lambda b, x: b.call(f := lambda y: b.call(f, y), x), "must name its `results`"),
        (lambda b, x: b.call(f := lambda y: b.call(f, total(y)), x), "must keep the types"),
        (lambda b, x: b.call(lambda y: [compaction.nonzero(b, y)], x), "must be known outside it"),
        (lambda b, x: b.read_size(total(x)), "a size is one integer"),
    ],
)
def test_the_builder_names_a_mistake(make, message):
    with pytest.raises(GraphError, match=message):
        make(Builder(), tensor(4))


def random_body(rng, build, k, depth):
    """A function from two vectors to two, which nests every construct around moves that show any mix-up."""
    seed = rng.random()

    def body(p, q):
        own = random.Random(seed)  # The builder may call it again.
        for _ in range(own.randint(1, 2)):
            first, second = (random_body(own, build, k, depth - 1) for _ in range(2))
            nested = [
                lambda p, q, f, g: build.cond(total(p) & 1, f, g, p, q),
                lambda p, q, f, g: build.switch(total(q) & 3, [f, g, g, lambda a, b: [b, p]], p, q),
                lambda p, q, f, g: repeat(build, (total(p) + k) & 3, f, p, q),
                lambda p, q, f, g: build.scan(lambda a, b, row: (f(a + row, b), []), [p, q], [ops.iota([2])])[0],
                lambda p, q, f, g: [with_rows(*build.scan(lambda a: (f(a, q)[:1], [a]), [p], trips=2)), q],
                lambda p, q, f, g: build.call(f, *build.call(f, q, p)),
                lambda p, q, f, g: [p + total(compaction.nonzero(build, q & 1)), f(q, p)[0]],
            ]
            plain = [
                lambda p, q, *_: [q, p],
                lambda p, q, *_: [p, p],
                lambda p, q, *_: [p * 3 + ops.narrow(q, 0, N - 1, N, -1), q + k],
                lambda p, q, *_: [ops.scan("add", p, 0) ^ q, p + 1],
            ]
            p, q = own.choice(nested * 2 + plain if depth > 0 else plain)(p, q, first, second)
        return [p, q]

    return body


def with_rows(carries, stacks):
    return carries[0] + ops.reduce("add", stacks[0], [0])


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", 120)) // 10))
def test_random_nests_match_the_interpreter(seed):
    build, p, q, k = Builder(), tensor(N, dtype=DType.I64), tensor(N, dtype=DType.I64), tensor(dtype=DType.I64)
    outputs = random_body(random.Random(seed), build, k, depth=3)(p, q)
    check([p, q, k], outputs, build, sizes=[{"n": n} for n in (3, 20, 7)])


def test_unused_inputs_one_value_as_two_outputs_and_no_kernels_at_all():
    build, x, unused, k = Builder(), tensor(5), tensor(3), tensor(dtype=DType.I64)
    (y,) = repeat(build, k, lambda y: [y + 1], x)
    check([x, unused, k], [y, y, x], build)
    assert not check([x, unused, k], [], build).kernels  # Nothing needs the loop.
