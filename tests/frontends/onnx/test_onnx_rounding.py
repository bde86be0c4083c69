"""Places where one rounding picks another element or size, and rewrites that must keep to their whole pattern."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx_models import assert_same, floats, model_of, reopened, session_of

import graphkiln
from graphkiln.frontends.onnx.model import OnnxModel
from graphkiln.ir.ops.maps import DIV

F = np.float32
AS_PYTORCH = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def peer_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("size", [20, "n"])
def test_a_fifth_takes_every_fifth_element(size):
    text = f"(float[{size}] x) => (float[?] y) {{ y = Resize<{AS_PYTORCH}>(x, , scales) }}"
    assert session_of(text, scales=np.array([0.2], F))(np.arange(20, dtype=F)).tolist() == [0, 5, 10, 15]


def test_a_third_and_given_sizes_are_as_in_pytorch():
    session = session_of(
        f"""(float[1, 1, n] x, int64[3] sizes) => (float[1, 1, ?] third, float[1, 1, ?] sized) {{
            third = Resize<{AS_PYTORCH}>(x, , scales)
            sized = Resize<{AS_PYTORCH}>(x, , , sizes)
        }}""",
        scales=np.array([1, 1, 1 / 3], F),
    )
    for old, new in [(14, 18), (300, 7), (18, 14)]:
        x = torch.arange(float(old))[None, None]
        expected = [torch.nn.functional.interpolate(x, **how) for how in ({"scale_factor": 1 / 3}, {"size": new})]
        torch.testing.assert_close(session(x, [1, 1, new]), tuple(expected), rtol=0, atol=0)


def test_every_nearest_mode_picks_what_onnx_runtime_picks():
    modes = [
        f'coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
        for coordinates in ("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
        for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ]
    lines = " ".join(f"y{number} = Resize<{mode}>(x, , , sizes)" for number, mode in enumerate(modes))
    parts = ", ".join(f"y{number}" for number in range(len(modes)))
    model = model_of(f"(float[n] x, int64[1] sizes) => (float[?] y) {{ {lines} y = Concat<axis = 0>({parts}) }}")
    session, peer = graphkiln.Session(model.SerializeToString()), peer_of(model)
    for old, new in np.random.default_rng(0).integers(1, 50, (150, 2)):
        feed = {"x": np.arange(old, dtype=F), "sizes": np.array([new])}
        np.testing.assert_array_equal(session.run(None, feed), peer.run(None, feed), f"{old} to {new}")


@pytest.mark.parametrize("scale", [0.7, 1.3, 2**0.5])
def test_a_scaled_size_is_a_float32_product(scale, tmp_path):
    model = model_of("(float[n] x) => (float[?] y) { y = Resize(x, , scales) }", scales=np.array([scale], F))
    session, peer = reopened(graphkiln.Session(model.SerializeToString()), tmp_path), peer_of(model)
    for size in [*range(10, 300, 10), 5741, 13860]:
        feed = {"x": np.arange(size, dtype=F)}
        np.testing.assert_array_equal(session.run(None, feed)[0], peer.run(None, feed)[0], strict=True)


def test_division_by_a_root_stays_a_division():
    session = session_of(
        """(float[6] x, float[1] square, float[2, 6] rows) => (float[6] given, float[6] fixed, float[2, 6] unit) {
            root = Sqrt(square)
            quotient = Div(x, root)
            given = Floor(quotient)
            fixed_root = Sqrt(fixed_square)
            fixed_quotient = Div(x, fixed_root)
            fixed = Floor(fixed_quotient)
            squares = ReduceSumSquare(rows, last)
            lengths = Sqrt(squares)
            unit = Div(rows, lengths)
        }""",
        fixed_square=np.array([1681], F),
        last=[-1],
    )
    given, fixed, unit = session(41 * np.arange(6, dtype=F), [1681], 41 * np.eye(2, 6, dtype=F))
    np.testing.assert_array_equal([given, fixed], [range(6)] * 2)
    np.testing.assert_array_equal(unit, np.eye(2, 6))


@pytest.mark.parametrize(("numerator", "is_whole"), [("x", True), ("other", False)])
def test_only_a_whole_normalisation_takes_the_reciprocal(numerator, is_whole):
    model = model_of(
        f"""(float[n, 8] x, float[n, 8] other) => (float[n, 8] y) {{
            squares = Mul(x, x)
            mean = ReduceMean(squares, last)
            padded = Add(mean, epsilon)
            root = Sqrt(padded)
            y = Div({numerator}, root)
        }}""",
        last=[-1],
        epsilon=F(1e-6),
    )
    (result,) = OnnxModel.read(model.SerializeToString(), {}).imported(None).graph.outputs
    assert (result.op is not DIV) == is_whole


LOG_SUM = "top = ReduceMax(x, last) shifted = Sub(x, top) weights = Exp(shifted) total = ReduceSum(weights, last)"
ATTENTION = "raw = MatMul(q, k) p = Softmax(raw) y = MatMul(p, v)"


@pytest.mark.parametrize(
    ("text", "x"),
    [
        (f"{LOG_SUM} shape = Shape(x) spread = Expand(total, shape) y = Log(spread)", floats(1, 1, 3, 3)),
        (
            "q = Mul(x, tiny) k = Mul(x, tiny) v = Sign(x) " + ATTENTION,
            floats(1, 1, 3, 3) * F(1e25),
        ),
        (
            "q = Identity(x) k = Slice(x, zero, zero, last) v = Transpose<perm = [0, 1, 3, 2]>(k) " + ATTENTION,
            floats(1, 1, 3, 3),
        ),
    ],
    ids=["a repeated sum", "extreme factors", "no keys"],
)
def test_near_misses_of_patterns(text, x):
    text = f"(float[1, 1, 3, 3] x) => (float[1, 1, 3, 3] y) {{ {text} }}"
    model = model_of(text, last=[-1], zero=[0], tiny=F(1e-25))
    assert_same(graphkiln.Session(model.SerializeToString()).run(None, {"x": x}), peer_of(model).run(None, {"x": x}))


def test_a_cast_between_a_sum_and_its_logarithm_rounds():
    text = f"(float[2] x) => (float16[1] y) {{ {LOG_SUM} narrow = Cast<to = 10>(total) y = Log(narrow) }}"
    assert session_of(text, last=[-1])([0, -9]) == 0


def test_division_after_a_convolution_stays_a_division():
    text = (
        "(float[1, 1, 6] x) => (float[1, 1, 6] y) { sums = Conv(x, one) parts = Div(sums, divisor) y = Floor(parts) }"
    )
    session = session_of(text, one=np.ones((1, 1, 1), F), divisor=F(41))
    assert session(41 * np.arange(6, dtype=F)[None, None]).ravel().tolist() == [0, 1, 2, 3, 4, 5]
