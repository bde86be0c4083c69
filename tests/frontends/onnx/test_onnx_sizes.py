"""Symbolic sizes, sizes from data and control flow, against the reference evaluator."""

import os
import random

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import check, floats, model_of, reopened, session_of

import graphkiln

FAR = np.iinfo(np.int64).max


def compilations(session):
    return graphkiln.explain(session).compilations


def test_shape_arithmetic_becomes_sizes(tmp_path):
    model = model_of(
        """(float[batch, length, 12] x) => (float[?, ?, ?] y, float[?, ?] z, int64[3] sizes) {
            sizes = Shape(x)
            batch = Gather(sizes, first)
            length = Gather(sizes, second)
            rows = Mul(batch, three)
            shape = Concat<axis = 0>(rows, length, inferred)
            y = Reshape(x, shape)
            count = Squeeze(length)
            positions = Range(zero, count, one)
            wide = Cast<to = 1>(positions)
            both = Concat<axis = 0>(batch, length)
            z = Expand(wide, both)
        }""",
        first=[0], second=[1], three=[3], inferred=[-1], zero=0, one=1,
    )  # fmt: skip
    session = check(model, [[floats(batch, length, 12)] for batch, length in [(1, 1), (2, 7), (5, 33)]], tmp_path)
    assert compilations(session) == 1
    assert not any("check" in kernel.ops for kernel in graphkiln.explain(session).kernels)


def random_step(generator, number):
    """One op on a matrix, and its constant operands."""
    pick, axis = generator.choice, generator.choice([0, 1, -1])
    bound = lambda: [pick([0, 1, 2, 5, -1, -2, -4, FAR, -FAR])]  # noqa: E731
    text, *operands = pick(
        [
            ("Slice(X, A, B, C, D)", bound(), bound(), [axis], [pick([1, 1, 2, 3])]),
            ("Slice(X, A, B, C, D)", [pick([-1, FAR, 3])], bound(), [axis], [pick([-1, -2])]),
            ("Pad(X, A)", [pick([0, 1, 3]) for _ in range(4)]),
            (f'Pad<mode = "{pick(["edge", "wrap", "reflect"])}">(X, A)', [pick([0, 1, 2]) for _ in range(4)]),
            ("Tile(X, A)", [pick([1, 2]), pick([1, 3])]),
            ("Reshape(X, A)", pick([[-1, 1], [1, -1], [0, -1]])),
            (f"Concat<axis = {axis}>(X, X)",),
            ("Transpose(X)",),
            ("Trilu(X, A)", pick([-1, 0, 2])),
            ("CumSum<reverse = 1, exclusive = 1>(X, A)", axis),
            (f"Gather<axis = {axis}>(X, A)", [0, -1, 0]),
        ]
    )
    names = {letter: f"{letter.lower()}{number}" for letter in "XABCD"}
    head, _, arguments = text.rpartition("(")
    line = f"x{number + 1} = {head}({''.join(names.get(each, each) for each in arguments)}"
    return line, {names[letter]: value for letter, value in zip("ABCD", operands, strict=False)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", 12))))
def test_random_views_agree_or_fail_at_every_size(seed):
    lines, weights = zip(*(random_step(random.Random(3 * seed + number), number) for number in range(3)), strict=True)
    constants = {name: value for each in weights for name, value in each.items()}
    model = model_of(f"(float[n, m] x0) => (float[?, ?] x3) {{ {' '.join(lines)} }}", **constants)
    reference, session = ReferenceEvaluator(model), None
    for shape in [(9, 7), (1, 1), (2, 19), (6, 3)]:
        try:
            (expected,) = reference.run(None, {"x0": (x := floats(*shape))})
        except (ValueError, IndexError, RuntimeError):
            continue
        try:
            actual = (session := session or graphkiln.Session(model.SerializeToString()))(x)
        except (graphkiln.InputError, graphkiln.ModelError):
            steps = reference.run(None, {"x0": x}, intermediate=True).values()
            assert any(each is not None and each.size == 0 for each in steps), "only an empty tensor may be refused"
        else:
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def test_sizes_with_other_names_are_taken_to_be_equal_until_they_broadcast():
    model = model_of("(float[a, b] x, float[c, d] y) => (float[?, ?] z) { z = Add(x, y) }")
    session = check(model, [[floats(3, 5), floats(3, 5, seed=1)], [floats(1, 1), floats(1, 1)]])
    assert compilations(session) == 1
    for x, y in [(floats(3, 5), floats(1, 5)), (floats(7, 2), floats(1, 2)), (floats(4, 1), floats(1, 6))]:
        np.testing.assert_array_equal(session(x, y), x + y)
    assert compilations(session) == 3
    with pytest.raises(
        graphkiln.InputError, match=r"Input 'y' has size 4 on axis 1 \(d\), .* expects 5, to match input 'x'"
    ):
        session(floats(3, 5), floats(3, 4))


def test_a_cache_may_be_empty(tmp_path):
    model = model_of(
        """(float[past, 4] cache, float[new, 4] x, float[total] mask) => (float[?, 4] kept, float[4] y) {
            kept = Concat<axis = 0>(cache, x)
            y = MatMul(mask, kept)
        }"""
    )
    calls = [[floats(past, 4), floats(new, 4), floats(past + new)] for past, new in [(0, 5), (5, 1), (40, 2)]]
    assert compilations(check(model, calls, tmp_path)) == 1


def test_a_size_past_a_table_names_the_input_and_the_most(tmp_path):
    session = session_of(
        """(float[length, 4] x) => (float[?, 4] y) {
            end = Shape<end = 1>(x)
            rows = Slice(table, start, end)
            y = Add(x, rows)
        }""",
        table=floats(20, 4),
        start=[0],
    )
    for each in (session, reopened(session, tmp_path)):
        np.testing.assert_array_equal(each(floats(20, 4)), 2 * floats(20, 4))
        with pytest.raises(graphkiln.InputError, match=r"Input 'x' has size 21 on axis 0 \(length\), .* at most 20"):
            each(floats(21, 4))


def test_a_model_that_cannot_take_typical_sizes_still_compiles_once(tmp_path):
    model = model_of(
        """(float[batch, 1, samples] x, float[batch, 1, height, width] image) => (float y, float z) {
            frames = Conv<strides = [160]>(x, first)
            y = Conv<strides = [2]>(frames, second)
            patches = Conv<strides = [7, 7]>(image, third)
            tokens = Flatten(patches)
            z = MatMul(tokens, table)
        }""",
        first=floats(2, 1, 400) / 20, second=floats(2, 2, 9), third=floats(1, 1, 7, 7) / 7, table=floats(9, 2),
    )  # fmt: skip
    calls = [[floats(1, 1, 1680), floats(1, 1, 21, 21)], [floats(2, 1, 3000), floats(2, 1, 7, 65)]]
    session = check(model, calls, tmp_path)
    assert compilations(session) == 1
    with pytest.raises(graphkiln.InputError, match=r"'x' has size 1000 on axis 2 \(samples\), .* at least 1680"):
        session(floats(1, 1, 1000), floats(1, 1, 21, 21))


def test_sizes_in_an_input_need_no_new_code(tmp_path):
    model = model_of(
        """(float[n, 6] x, int64[1] start, int64[2] shape) => (float[?, 6] tail, float[?, ?] turned) {
            tail = Slice(x, start, end)
            turned = Reshape(x, shape)
        }""",
        end=[FAR],
    )
    calls = [[floats(8, 6), [start], shape] for start, shape in [(2, [4, 12]), (-3, [-1, 2]), (99, [0, -1])]]
    session = check(model, calls, tmp_path)
    assert compilations(session) == 1
    for shape in ([5, 5], [2**40, 2**40], [-2, -24], [-1, -1], [2**62, 4]):
        with pytest.raises((ValueError, MemoryError)):
            session(floats(8, 6), [0], shape)


def test_an_input_that_decides_the_structure_is_built_in(tmp_path):
    model = model_of("(float[n, m] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    session = check(model, [[floats(3, 4), [0]], [floats(3, 4), [1]], [floats(5, 2), [0]]])
    assert compilations(session) == 2
    with pytest.raises(graphkiln.InputError, match=r"'axes' of shape \[1\].*axis 7 is out of range"):
        session(floats(3, 4), [7])
    with pytest.raises(graphkiln.ModelError, match=r"cannot be saved.*needs to know its axes"):
        session.save(tmp_path / "model.kiln")


def test_an_input_with_no_declared_rank():
    model = model_of("(float x) => (float y) { y = Softmax(x) }")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert compilations(check(model, [[floats(4)], [floats(2, 3)], [floats(5, 9)]])) == 2


def test_selecting_and_scattering_by_a_mask(tmp_path):
    model = model_of(
        """(float[n, m] x) => (float[?, ?] y, float[?] picked) {
            mask = Greater(x, zero)
            columns = NonZero(mask)
            places = Transpose(columns)
            picked = GatherND(x, places)
            doubled = Add(picked, picked)
            y = ScatterND(x, places, doubled)
        }""",
        zero=np.float32(0),
    )
    check(model, [[floats(3, 9)], [floats(40, 2)], [np.ones((1, 1), "f")]], tmp_path)


def test_an_output_that_is_always_empty():
    session = session_of("(float[3, 0] x, int64[3] shape) => (float y, float[3, 0] x) { y = Expand(x, shape) }")
    assert [each.shape for each in session(floats(3, 0), [5, 1, 1])] == [(5, 3, 0), (3, 0)]


def test_sizes_from_data_broadcast():
    session = session_of(
        """(float[n] x, bool[n] first, bool[n] second) => (float[?] y) {
            a = Compress(x, first)
            b = Compress(x, second)
            y = Sub(a, b)
        }"""
    )
    x, masks = floats(5), np.arange(5) < np.arange(6)[:, None]
    for first, second in [(3, 3), (4, 1), (1, 5), (0, 1), (0, 0)]:
        np.testing.assert_array_equal(session(x, masks[first], masks[second]), x[:first] - x[:second])
    with pytest.raises(ValueError, match="cannot broadcast"):
        session(x, masks[2], masks[4])


def test_branches_whose_results_differ_in_size(tmp_path):
    model = model_of(
        """(bool flag, float[n, 3] x) => (float[?, 3] y, int64[2] sizes) {
            y = If(flag) <
                then_branch = twice () => (float[?, 3] a) { a = Concat<axis = 0>(x, x) },
                else_branch = product () => (float[?, 3] b) { b = MatMul(x, w) }>
            z = If(flag) <
                then_branch = same () => (float[?, 3] c) { c = Identity(x) },
                else_branch = weights () => (float[?, 3] d) { d = Identity(w) }>
            sizes = Shape(z)
        }""",
        w=floats(3, 3),
    )
    assert compilations(check(model, [[flag, floats(n, 3)] for flag in (True, False) for n in (1, 7)], tmp_path)) == 1


def test_a_branch_on_a_size_may_change_the_rank():
    model = model_of(
        """(float[n, m] x) => (float y) {
            width = Shape<start = 1>(x)
            is_one = Equal(width, one)
            y = If(is_one) <
                then_branch = thin () => (float a) { a = Squeeze(x, one) },
                else_branch = wide () => (float b) { b = Neg(x) }>
        }""",
        one=[1],
    )
    assert compilations(check(model, [[floats(*shape)] for shape in [(3, 4), (3, 1), (9, 1), (2, 2)]])) == 2


def test_a_loop_with_a_limit_a_condition_and_rows(tmp_path):
    model = model_of(
        """(int64 most, bool going, float[n] x) => (float[?] last, float[?, ?] rows, float[?] first) {
            last, rows = Loop(most, going, x) <
            body = trip (int64 i, bool c, float[?] v) => (bool d, float[?] u, float[?] r) {
                u = Mul(v, half)
                size = ReduceL1<keepdims = 0>(u)
                d = Greater(size, half)
                step = Cast<to = 1>(i)
                r = Add(v, step)
            }>
            first = Identity(x)
        }""",
        half=np.float32(0.5),
    )
    session = graphkiln.Session(model.SerializeToString())
    for each in (session, reopened(session, tmp_path)):
        for most, going, trips in [(100, True, 40), (3, True, 3), (0, True, 0), (5, False, 0), (-1, True, 0)]:
            last, rows, first = each(most, np.array(going), x := np.full(3, 2.0**37, "f"))
            np.testing.assert_array_equal(last, x / 2**trips, strict=True)
            steps = np.arange(trips, dtype="f")[:, None]
            np.testing.assert_array_equal(rows, x / 2**steps + steps, strict=True)
            assert not np.shares_memory(last, first)


def test_a_loop_whose_carries_swap_and_grow(tmp_path):
    session = session_of(
        """(int64 count, float[n] x, float[m] y) => (float[?] a, float[?] b) {
            a, b = Loop(count, "", x, y) <
            body = trip (int64 i, bool c, float[?] p, float[?] q) => (bool c, float[?] q, float[?] r) {
                r = Concat<axis = 0>(p, q)
            }>
        }"""
    )
    for each in (session, reopened(session, tmp_path)):
        a, b = x, y = floats(2), floats(3)
        for count in range(5):
            assert [part.tolist() for part in each(count, x, y)] == [a.tolist(), b.tolist()]
            a, b = b, np.concatenate([a, b])


def test_a_loop_that_gathers_a_sequence_is_unrolled():
    session = session_of(
        """(float[3, n] x) => (float[?, 3] y) {
            empty = SequenceEmpty()
            parts = Loop(three, "", empty) <body = trip (int64 i, bool c, seq(float) s) => (bool c, seq(float) t) {
                row = Gather(x, i)
                t = SequenceInsert(s, row, zero)
            }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(parts)
        }""",
        three=3,
        zero=0,
    )
    np.testing.assert_array_equal(session(floats(3, 8)), floats(3, 8)[::-1].T)


def test_a_scan_along_other_axes_and_backwards(tmp_path):
    session = session_of(
        """(float[n] start, float[n, time] x) => (float[?] total, float[?, ?] sums) {
            total, sums = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = trip (float[?] s, float[?] row) => (float[?] t, float[?] t) { t = Add(s, row) }>
        }"""
    )
    for each in (session, reopened(session, tmp_path)):
        for shape in [(3, 1), (17, 9)]:
            total, sums = each(start := floats(shape[0]), x := floats(*shape))
            np.testing.assert_allclose(sums, start[:, None] + x[:, ::-1].cumsum(1)[:, ::-1], atol=1e-5)
            np.testing.assert_array_equal(total, sums[:, 0])


def test_functions_with_attributes_and_defaults():
    model = model_of(
        """(float[n, 4] x) => (float[?, 4] y, float[?, 4] z) {
            y = local.Twice<slope = 0.25>(x)
            z = local.Leak(x)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak <alpha: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (a) => (c) {
            b = local.Leak<alpha: float = @slope>(a)
            c = local.Leak<alpha: float = @slope>(b)
        }"""
    )
    y, z = graphkiln.Session(model.SerializeToString())(x := floats(5, 4))
    np.testing.assert_array_equal([y, z], [np.where(x < 0, x / 16, x), np.where(x < 0, x / 2, x)])


def test_fixing_a_size_by_name():
    model = model_of("(float[batch, length] x) => (float[batch, length] y) { y = Neg(x) }").SerializeToString()
    session = graphkiln.Session(model, sizes={"batch": 2})
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [[2, "length"]] * 2
    with pytest.raises(
        graphkiln.InputError, match=r"'x' has shape \[3, 4\], but the model expects float32\[2, length\]"
    ):
        session(floats(3, 4))
    with pytest.raises(ValueError, match=r"no size named 'rows'.*\['batch', 'length'\]"):
        graphkiln.Session(model, sizes={"rows": 2})
