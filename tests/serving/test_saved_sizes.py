"""A saved file and a pickle take every size that their session takes."""

import pickle

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_same, check, floats, model_of, reopened, session_of

import graphkiln
from graphkiln.serving.kiln.reader import load_model

SQUEEZE = """(float[n, m] x) => (float y) {
    width = Shape<start = 1>(x)
    is_one = Equal(width, one)
    y = If(is_one) <
        then_branch = thin () => (float a) { a = Squeeze(x, one) },
        else_branch = wide () => (float b) { b = Neg(x) }>
}"""
BRANCHES = """(float[n, m] x) => (float[?, ?] y) {
    width = Shape<start = 1>(x)
    fits = Equal(width, three)
    y = If(fits) <
        then_branch = product () => (float[?, ?] a) { a = MatMul(x, w) },
        else_branch = plain () => (float[?, ?] b) { b = Neg(x) }>
}"""
# Each model, with the shapes of calls that its usual graph was not all made for.
UNUSUAL = {
    "one name for two sizes": ("(float[n, n] x) => (float[n, n] y) { y = Softmax(x) }", [[(2, 2)], [(2, 3)]]),
    "a broadcast": (
        "(float[a, b] x, float[a, b] y) => (float[?, ?] z) { sum = Add(x, y) z = MatMul(sum, w) }",
        [[(2, 3), (2, 3)], [(2, 3), (1, 3)], [(4, 1), (1, 3)], [(0, 3), (1, 1)]],
    ),
    "a rank": (SQUEEZE, [[(3, 4)], [(3, 1)]]),
    "a squeeze": ("(float[n, m] x) => (float y) { y = Squeeze(x) }", [[(3, 4)], [(3, 1)], [(1, 4)], [(1, 1)]]),
    "a branch for some sizes": (BRANCHES, [[(2, 3)], [(2, 5)]]),
}


def unusual_calls(name):
    text, calls = UNUSUAL[name]
    model = model_of(text, one=[1], three=[3], w=floats(3, 50))
    feeds = [{port.name: floats(*shape) for port, shape in zip(model.graph.input, call, strict=True)} for call in calls]
    return model, [(feed, ReferenceEvaluator(model).run(None, feed)) for feed in feeds]


@pytest.mark.parametrize("name", ["?", "", "-1", "None", "*"])
def test_axes_with_a_placeholder_for_a_name_are_independent(name, tmp_path):
    model = model_of("(float[a, b] x) => (float[?, ?] y) { y = Softmax(x) }")
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.dim_param = name
    assert graphkiln.explain(check(model, [[floats(2, 3)], [floats(4, 4)]], tmp_path)).compilations == 1


def test_a_name_that_cannot_mean_one_size(tmp_path):
    model = model_of("(float[n, n] x) => (float[?, ?] y) { a = MatMul(x, w) y = MatMul(w, a) }", w=floats(3, 2))
    check(model, [[floats(2, 3)]], tmp_path)


def test_an_empty_batch_of_any_length():
    session = session_of(
        """(int64[b, n] ids) => (float[b, n, 4] y) {
            shape = Shape(ids)
            same = Reshape(ids, shape)
            y = Gather(table, same)
        }""",
        table=floats(9, 4),
    )
    assert session(np.zeros((0, 5), np.int64)).shape == (0, 5, 4)


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_file_holds_graphs_for_unusual_sizes(name, tmp_path):
    model, calls = unusual_calls(name)
    again = reopened(graphkiln.Session(model.SerializeToString()), tmp_path)
    again.save(tmp_path / "again.kiln")
    copy = pickle.loads(pickle.dumps(graphkiln.Session(tmp_path / "again.kiln")))
    for feed, expected in calls:
        assert_same(again.run(None, feed), expected)
        assert_same(copy.run(None, feed), expected)
    assert (tmp_path / "again.kiln").read_bytes().count(floats(3, 50).tobytes()) <= 1


def test_sizes_that_fit_no_graph_are_refused_by_name(tmp_path):
    session = reopened(graphkiln.Session(unusual_calls("a broadcast")[0].SerializeToString()), tmp_path)
    with pytest.raises(graphkiln.InputError, match=r"'y' has size 4 on axis 0 \(a\), .* expects 2"):
        session(floats(2, 3), floats(4, 3))
    assert graphkiln.explain(session).compilations == 1


def test_a_model_that_needs_no_guess_is_saved_once(tmp_path):
    session_of("(float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=floats(3, 2)).save(tmp_path / "model.kiln")
    assert not list(load_model(tmp_path / "model.kiln").fallbacks())


def test_saving_warns_if_sizes_pick_between_too_many_graphs(tmp_path):
    session = session_of("(float[a, b, c, d, e] x) => (float y) { y = Squeeze(x) }")
    with pytest.warns(UserWarning, match="will refuse some sizes.*more than 16 graphs"):
        session.save(tmp_path / "model.kiln")
