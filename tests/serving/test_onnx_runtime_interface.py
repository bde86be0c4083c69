"""A session as ONNX Runtime's clients call it."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import assert_same, floats, model_of, session_of
from onnxruntime import OrtValue, RunOptions, SessionOptions

import graphkiln
from graphkiln.serving.onnx_runtime.settings import warn_once

X, W, OTHER = floats(2, 40), floats(40, 40), floats(40, 40, seed=1)
FEED = {"x": X}


def product(inputs=""):
    return model_of(f"(float[batch, 40] x{inputs}) => (float[batch, 40] y) {{ y = MatMul(x, w) }}", w=W)


@pytest.fixture(scope="module")
def model():
    return product().SerializeToString()


@pytest.fixture(scope="module")
def session(model):
    return graphkiln.Session(model)


@pytest.mark.filterwarnings("error")
def test_the_usual_arguments_and_getters(tmp_path):
    (proto := product()).producer_name, proto.model_version, options = "a test", 3, SessionOptions()
    onnx.save(proto, path := tmp_path / "model.onnx")
    arguments = {"path_or_bytes": path, "sess_options": options, "providers": onnxruntime.get_available_providers()}
    session, reference = graphkiln.Session(**arguments), onnxruntime.InferenceSession(**arguments)
    for name in session.get_modelmeta()._fields:
        assert getattr(session.get_modelmeta(), name) == getattr(reference.get_modelmeta(), name)
    assert session._model_path == reference._model_path and session.get_session_options() is options
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert_same(session.run(output_names=["y"], input_feed=FEED | {"absent": None}, run_options=None), [X @ W])


def test_what_cannot_be_honoured_warns_once(model, tmp_path):
    warn_once.cache_clear()
    (options := SessionOptions()).optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(UserWarning, match="cannot honour") as caught:
        for _ in range(2):
            graphkiln.Session(model, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert len(caught) == 3 and options.optimized_model_filepath == path and not list(tmp_path.iterdir())


def threads_of(session):
    return session._graphs.runners[0].program.program.threads


def test_the_thread_count_is_honoured_and_pickled(model, session):
    (options := SessionOptions()).intra_op_num_threads = 3
    sessions = graphkiln.Session(model, options), pickle.loads(pickle.dumps(graphkiln.Session(model, threads=1)))
    assert list(map(threads_of, (*sessions, session))) == [3, 1, None]
    for tested in sessions:
        np.testing.assert_array_equal(tested(X), session(X))
    with pytest.raises(ValueError, match="threads must be"):
        graphkiln.Session(model, threads=0)


def test_added_initializers_and_sizes_are_honoured(model, capfd):
    options, value = SessionOptions(), OrtValue.ortvalue_from_numpy(OTHER)
    options.add_initializer("w", value)
    options.add_free_dimension_override_by_name("batch", 2)
    session = graphkiln.Session(model, options)
    assert session.get_inputs()[0].shape == [2, 40] and not capfd.readouterr().err
    assert_same(session.run(None, FEED), [X @ OTHER])
    (options := SessionOptions()).add_initializer("w", value := OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(graphkiln.ModelError, match="added for 'w' has another dtype or shape"):
        graphkiln.Session(model, options)


def test_external_initializers_may_come_from_the_options(tmp_path):
    onnx.save(product(), path := tmp_path / "model.onnx", save_as_external_data=True)
    (options := SessionOptions()).add_external_initializers(["w"], values := [OrtValue.ortvalue_from_numpy(OTHER)])
    for given in (path, path.read_bytes()):
        assert_same(graphkiln.Session(given, options).run(None, FEED), [X @ values[0].numpy()])


def test_an_initializer_that_is_an_input_can_be_overridden(tmp_path):
    session = graphkiln.Session(product(", float[40, 40] w").SerializeToString())
    session.save(path := tmp_path / "model.kiln")
    assert path.stat().st_size < 2 * W.nbytes
    for tested in (session, saved := graphkiln.Session(path), *pickle.loads(pickle.dumps([session, saved]))):
        assert [port.name for port in (*tested.get_inputs(), *tested.get_overridable_initializers())] == ["x", "w"]
        for given, used in ((OTHER, OTHER), (None, W), (-OTHER, -OTHER)):
            assert_same(tested.run(None, FEED | {"w": given}), [X @ used])


def test_an_optional_input_may_be_absent(tmp_path):
    session = session_of("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }")
    session.save(path := tmp_path / "model.kiln")
    for tested in (session, graphkiln.Session(path)):
        assert [port.type for port in tested.get_inputs()] == ["optional(tensor(float))"]
        assert [tested.run(None, feed)[0] for feed in ({"x": floats(2)}, {"x": None}, {})] == [True, False, False]


def summed_defaults(names):
    inputs, defaults = (", ".join(map(form.format, names)) for form in ("float[n] {}", "float[1] {} = {{1}}"))
    return session_of(f"(float[m] x, {inputs}) => (float[k] y) <{defaults}> {{ y = Sum(x, {', '.join(names)}) }}")


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_file_takes_each_set_of_optional_inputs_at_any_size(precision, tmp_path):
    summed_defaults("ab").save(first := tmp_path / "first.kiln")
    graphkiln.Session(first, precision=precision).save(second := tmp_path / "second.kiln")
    session = graphkiln.Session(second)
    for names, rows in [("", 3), ("a", 3), ("b", 3), ("ab", 3), ("ab", 1)]:
        feed = {"x": floats(rows), **{name: floats(3) for name in names}}
        assert_same(session.run(None, feed), [sum(feed.values()) + 2 - len(names)])


def test_a_file_of_a_model_with_many_optional_inputs_keeps_their_defaults(tmp_path):
    with pytest.warns(UserWarning, match="will not take optional inputs, such as 'a'.*the limit is 4"):
        summed_defaults("abcde").save(path := tmp_path / "model.kiln")
    assert_same([graphkiln.Session(path)(x := floats(3))], [x + 5])


def test_io_binding(session):
    x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x *= 2
    session.run_with_iobinding(binding)
    assert_same([y, *binding.copy_outputs_to_cpu()], [2 * X @ W] * 2)
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(graphkiln.InputError, match=r"bound to a buffer of float32\[2, 40\]"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_input("x", value := OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    results = *binding.get_outputs(), *session.run_with_ort_values(None, {"x": value})
    assert_same([result.numpy() for result in results], [X @ W] * 2)
    with pytest.raises(graphkiln.InputError, match="memory on the CPU"):
        binding.bind_output("y", "cuda")


def test_run_async_calls_back(session):
    calls = []
    futures = [session.run_async(None, feed, lambda *given: calls.append(given), "mine") for feed in (FEED, {})]
    assert futures[1].exception()
    (outputs, data, error), (nothing, _, message) = calls
    assert_same(outputs, [X @ W])
    assert (data, error, nothing) == ("mine", "", []) and "'x' is missing" in message


def test_terminate_stops_a_run_that_would_never_end():
    body = "body = step (int64 i, bool c, float a) => (bool d, float b) { b = Abs(a) d = Equal(b, a) }"
    session, options = session_of(f'(float x) => (float y) {{ y = Loop<{body}>("", "", x) }}'), RunOptions()
    assert session.run(None, {"x": -1}, options) == [1]
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for x in (1, -1):
        with pytest.raises(RuntimeError, match="terminate flag"):
            session.run(None, {"x": x}, options)


class Scaled(graphkiln.Session):
    def __init__(self, model, factor):
        super().__init__(model, providers=["CPUExecutionProvider"])
        self.factor = factor

    def run(self, *arguments):
        return [output * self.factor for output in super().run(*arguments)]


def test_a_subclass(model):
    for tested in (session := Scaled(model, 3), pickle.loads(pickle.dumps(session))):
        assert_same(tested.run(None, FEED, RunOptions()), [X @ W * 3])


_SWITCHED = """
import pickle, sys, warnings, numpy, onnxruntime, graphkiln
from onnxruntime import InferenceSession
graphkiln.replace_onnxruntime()
session = pickle.loads(pickle.dumps(InferenceSession(sys.argv[1], onnxruntime.SessionOptions())))
assert isinstance(session, graphkiln.Session) and isinstance(session, onnxruntime.InferenceSession)
assert session.run(None, {"x": numpy.ones((1, 40), "f")})[0].shape == (1, 40)
with warnings.catch_warnings(record=True) as caught:
    other = onnxruntime.InferenceSession(sys.argv[2])
assert "ONNX Runtime runs this model instead" in str(caught[0].message) and isinstance(other, InferenceSession)
assert other.run(None, {"x": numpy.eye(2, dtype="f")}) == [1] and "torch" not in sys.modules
"""


def test_one_line_switches_a_program(tmp_path):
    paths = tmp_path / "supported.onnx", tmp_path / "unsupported.onnx"
    onnx.save(product(), paths[0])
    onnx.save(model_of("(float[2, 2] x) => (float y) { y = Det(x) }"), paths[1])
    subprocess.run([sys.executable, "-c", _SWITCHED, *paths], check=True)
