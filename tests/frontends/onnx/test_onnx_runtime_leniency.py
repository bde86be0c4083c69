"""What ONNX Runtime accepts beyond the specification, and what it decides where the specification leaves room."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx_models import assert_same, floats, model_of, reopened, session_of

import graphkiln

F = np.float32
_BODY = "body = step (int64 i, bool c, float a) => (bool d, float b) { b = Add(a, a) d = Less(b, limit) }"
_HALF_NORM = """(float16[2, 8] x) => (float16[2, 8] y) {
    s = %s  m = ReduceMean<axes = [-1]>(s)  e = Add(m, epsilon)  r = Sqrt(e)  y = Div(x, r) }"""
_HALVES = {"epsilon": np.float16(1e-4), "two": np.float16(2)}
_LARGE = [(floats(2, 8) * 900).astype(np.float16)]
CASES = {
    "unsorted nodes": (
        """(float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] p) { p = Abs(z) },
                       else_branch = b () => (float[2] q) { q = Neg(x) }>
            z = Mul(w, w)  w = Neg(x) }""",
        [floats(2), np.array(True)],
        {},
    ),
    "one element for a scalar": ("(float[2] x, float s) => (float[2] y) { y = Mul(x, s) }", [floats(2), floats(1)], {}),
    "an early LayerNormalization": (
        "(float[2, 4] x) => (float[2, 4] y) { y = LayerNormalization(x, w, w) }",
        [floats(2, 4)],
        {"w": floats(4)},
    ),
    "a counted loop that stops": (
        f"(float x) => (float y) {{ y = Loop<{_BODY}>(trips, , x) }}",
        [np.array(1, F)],
        {"trips": 20, "limit": F(9)},
    ),
    "a loop with neither input": (
        f'(float x) => (float y) {{ y = Loop<{_BODY}>("", "", x) }}',
        [np.array(1, F)],
        {"limit": F(9)},
    ),
    "a reversed slice": (
        "(float[n] x) => (float[m] y) { y = Slice(x, back, end, axis, back) }",
        [floats(4)],
        {"back": [-1], "end": [2**63 - 1], "axis": [0]},
    ),
    "no axes to squeeze": (
        "(float[1, 2, 1] x) => (float[2] y) { y = Squeeze(x, axes) }",
        [floats(1, 2, 1)],
        {"axes": np.zeros(0, np.int64)},
    ),
    "no time steps": (
        "(float[t, 1, 2] x, float[1, 1, 2] h) => (float[1, 1, 2] z) { y, z = LSTM<hidden_size = 2>(x, w, w, , , h) }",
        [floats(0, 1, 2), floats(1, 1, 2)],
        {"w": floats(1, 8, 2)},
    ),
    "half squares that overflow": (_HALF_NORM % "Pow(x, two)", _LARGE, _HALVES),
    "half products that overflow": (_HALF_NORM % "Mul(x, x)", _LARGE, _HALVES),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_onnx_runtimes(name):
    text, arrays, weights = CASES[name]
    model = model_of(text, 13, **weights).SerializeToString()
    session = graphkiln.Session(model)
    feed = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
    (expected,), (actual,) = onnxruntime.InferenceSession(model).run(None, feed), session.run(None, feed)
    np.testing.assert_allclose(actual, expected, 2e-3 if actual.dtype == np.float16 else 1e-5, strict=True)


def test_a_power_of_the_base_has_a_whole_logarithm():
    """ONNX Runtime's own is right or one too low, by the power and by its place in the tensor."""
    text = "(float[n] x) => (float[n] y) { a = Log(x)  b = Log(two)  c = Div(a, b)  y = Floor(c) }"
    assert session_of(text, two=F(2))([8191, *(2**n for n in range(40))]).tolist() == [12, *range(40)]


def test_a_cycle_is_refused():
    with pytest.raises(graphkiln.ModelError, match="no earlier node gives its input 'z'"):
        session_of("(float x) => (float y) { y = Add(x, z)  z = Neg(y) }")


def test_a_seed_repeats_each_sessions_numbers(tmp_path):
    draws = (f"y{n} = RandomNormalLike<seed = {seed}.0>(x)" for n, seed in enumerate((1, 1, 2)))
    text = f"(float[9] x) => (float[9] y0, float[9] y1, float[9] y2) {{ {' '.join(draws)} }}"
    first, second, x = session_of(text), reopened(session_of(text), tmp_path), floats(9)
    calls = [first(x), first(x)]
    np.testing.assert_array_equal(calls, [second(x), second(x)])
    (same, twin, other), (later, *_) = calls
    assert (same == twin).all() and (same != other).all() and (same != later).all()


_ATAN2 = """ratio = Div(im, re)  angle = Atan(ratio)  up = Add(angle, pi)  down = Sub(angle, pi)
    above = Greater(im, zero)  turned = Where(above, up, down)  left = Less(re, zero)  y = Where(left, turned, angle)"""


def test_an_exported_atan2_is_finite_at_the_origin_and_a_plain_quotient_is_not():
    text = f"(float[n] im, float[n] re) => (float[n] y, float[n] angle) {{ {_ATAN2} }}"
    y, angle = session_of(text, pi=F(math.pi), zero=F(0))([0, 1, -1, 0], [0, -1, -1, -1])
    assert_same([y], [np.array([0, 0.75, -0.75, -1], F) * F(math.pi)])
    assert np.isnan(angle[0])


def test_the_first_bin_of_a_negative_signal_has_a_phase_of_pi():
    parts = "z = STFT(x, four, , four)  re = Gather<axis = 3>(z, first)  im = Gather<axis = 3>(z, second)"
    text = f"(float[1, 8] x) => (float[1, 2, 3] y) {{ {parts} {_ATAN2} }}"
    session = session_of(text, pi=F(math.pi), zero=F(0), four=4, first=0, second=1)
    assert_same([session([[-1, -1, -1, -1, 0, 0, 0, 0]])], [np.array([[[math.pi, 0, 0], [0, 0, 0]]], F)])


def branches_on(flag, condition):
    """Large branches, of which only one reads the past."""
    chain = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(32))
    text = f"""(float[b, n, 4] x, float[b, n, 4] past, {flag} flag) => (float[b, m, 4] y) {{ {condition}
        y = If(c) <then_branch = a () => (float[b, m, 4] p) {{ p = Concat<axis = 1>(past, x) }},
                   else_branch = b () => (float[b, m, 4] v32) {{ v0 = MatMul(x, w)  {chain} }}> }}"""
    return model_of(text, w=floats(4, 4), rate=16000).SerializeToString()


@pytest.mark.parametrize(
    ("flag", "condition", "values"),
    [
        ("bool[1]", "c = Identity(flag)", ([True], [False])),
        ("int64", "c = Equal(flag, rate)", (16000, 8000, 16001)),
        ("int64", "d = Less(rate, flag)  c = Not(d)", (16000, 16001, -5)),
    ],
)
def test_a_flag_picks_a_graph_in_a_session_and_in_its_file(flag, condition, values, tmp_path):
    session = graphkiln.Session(model := branches_on(flag, condition))
    reference, sessions = onnxruntime.InferenceSession(model), (session, reopened(session, tmp_path))
    for past in (floats(2, 3, 4), floats(2, 0, 4)):
        for value in values:
            feed = {"x": floats(2, 3, 4, seed=1), "past": past, "flag": np.array(value)}
            for tested in sessions * 6:  # Repeats reach the fast path, which must notice the next flag.
                assert_same(tested.run(None, feed), reference.run(None, feed))


def test_sizes_from_data_broadcast_many_times():
    """Each broadcast once doubled the expression of the size, until its bound overflowed."""
    steps = (
        f"t{n} = Tile(x{n}, many)  s{n} = Slice(t{n}, zero, end, one, step)  x{n + 1} = Add(s{n}, x0)" for n in range(5)
    )
    text = f"(float[n] x) => (float[1, m] x5) {{ i = NonZero(x)  x0 = Cast<to = 1>(i)  {' '.join(steps)} }}"
    session = session_of(text, many=[1, 300], zero=[0], one=[1], end=[-1], step=[300])
    assert_same([session((np.arange(500) == 7).astype(F))], [np.array([[42]], F)])
