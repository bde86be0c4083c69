"""Small ONNX models from text, and the specification's own evaluator to hold sessions to."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import graphkiln


def model_of(text, opset=21, **weights):
    """`text` is a graph, and then any functions of the domain `local`, in ONNX's syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def session_of(text, opset=21, **weights):
    return graphkiln.Session(model_of(text, opset, **weights).SerializeToString())


def reopened(session, folder):
    session.save(folder / "model.kiln")
    return graphkiln.Session(folder / "model.kiln")


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def check(model, calls, folder=None):
    """Compares each call with the reference. With a folder, so is the model's .kiln file. Gives the session."""
    session, reference = graphkiln.Session(model.SerializeToString()), ReferenceEvaluator(model)
    sessions = [session, reopened(session, folder)] if folder else [session]
    for arrays in calls:
        feed = {port.name: np.asarray(each) for port, each in zip(session.get_inputs(), arrays, strict=True)}
        with np.errstate(all="ignore"):
            expected = reference.run(None, feed)
        for each in sessions:
            assert_same(each.run(None, feed), expected)
    return session
