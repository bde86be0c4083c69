"""A session does not depend on the files or the buffers that it was opened from."""

import gc
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import floats, model_of, reopened

import graphkiln
from graphkiln.frontends.onnx.model import OnnxModel
from graphkiln.runtime import files
from graphkiln.serving.kiln.reader import load_model

ROWS = np.array([0, 4095, 7])


def table_of(seed):
    return np.random.default_rng(seed).random((4096, 128), np.float32)


def write_model(path, seed):
    """A table is read at each call, where a product's weights would be packed once."""
    rows = helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, ["n"])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 128])
    nodes, table = (
        [helper.make_node("Gather", ["table", "rows"], ["y"])],
        numpy_helper.from_array(table_of(seed), "table"),
    )
    graph = helper.make_graph(nodes, "lookup", [rows], [y], [table])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    path.parent.mkdir()
    if path.suffix == ".kiln":
        graphkiln.Session(model.SerializeToString()).save(path)
    else:
        onnx.save(model, path, save_as_external_data=path.stem == "external", location="data")
    return path


@pytest.mark.parametrize("name", ["model.kiln", "model.onnx", "external.onnx"])
@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.filterwarnings("ignore:graphkiln cannot write to its cache")
def test_a_file_that_is_overwritten_and_truncated(tmp_path, monkeypatch, name, has_cache):
    old, new = write_model(tmp_path / "old" / name, 0), write_model(tmp_path / "new" / name, 1)
    if not has_cache:
        monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(new))
    session = graphkiln.Session(old)
    shutil.copytree(new.parent, old.parent, dirs_exist_ok=True)
    np.testing.assert_array_equal(session(ROWS), table_of(0)[ROWS])
    for file in old.parent.iterdir():
        file.write_bytes(b"")
    session.save(tmp_path / "again.kiln")
    for copy in (session, pickle.loads(pickle.dumps(session)), graphkiln.Session(tmp_path / "again.kiln")):
        np.testing.assert_array_equal(copy(ROWS[:2]), table_of(0)[ROWS[:2]])


@pytest.mark.parametrize("name", ["model.kiln", "model.onnx"])
def test_a_buffer_that_the_caller_changes(tmp_path, name):
    buffer = bytearray(write_model(tmp_path / "old" / name, 0).read_bytes())
    session = graphkiln.Session(memoryview(buffer).toreadonly())
    buffer[:] = bytes(len(buffer))
    np.testing.assert_array_equal(session(ROWS), table_of(0)[ROWS])


def test_weights_lie_in_a_nameless_file_that_goes_with_the_session(tmp_path, monkeypatch):
    path = write_model(tmp_path / "old" / "model.kiln", 0)
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(cache := tmp_path / "cache"))
    data = files.mapped(path)
    assert data[:] == path.read_bytes() and not list(cache.iterdir())
    assert str(cache) in Path("/proc/self/maps").read_text()
    del data
    assert str(cache) not in Path("/proc/self/maps").read_text()


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path = write_model(tmp_path / "old" / "model.onnx", 0)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_, **__: path.write_bytes(b""))
    with pytest.raises(OSError, match="written to while it was being read"):
        graphkiln.Session(path)


def resident_bytes_of(folder):
    mappings = re.findall(r"^\w+-\w+ (.*)\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M)
    return sum(1024 * int(kilobytes) for header, kilobytes in mappings if str(folder) in header)


@pytest.mark.parametrize("form", ["path", "bytes", "kiln", "pickle"])
def test_weights_that_have_been_packed_leave_memory_and_come_back_exactly(tmp_path, monkeypatch, form):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(cache := tmp_path / "cache"))
    weight, x = floats(1024, 512), floats(2, 1024)
    onnx.save(
        model_of("(float[n, 1024] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=weight), path := tmp_path / "m"
    )
    session = graphkiln.Session(path.read_bytes() if form == "bytes" else path)
    session = reopened(session, tmp_path) if form == "kiln" else session
    session = pickle.loads(pickle.dumps(session)) if form == "pickle" else session
    gc.collect()
    np.testing.assert_allclose(session(x), x @ weight, atol=1e-3)
    assert str(cache) in Path("/proc/self/maps").read_text() and resident_bytes_of(cache) < weight.nbytes // 8
    session.save(tmp_path / "again.kiln")
    np.testing.assert_array_equal(*load_model(tmp_path / "again.kiln").weights, weight)


def test_a_warm_open_imports_nothing_with_new_weights_or_threads(monkeypatch):
    def opened(seed, shape, threads=1):
        text = "(float[n, 64] x) => (float[n, a, b] y) { z = MatMul(x, w) y = Reshape(z, shape) }"
        model = model_of(text, w=floats(64, 64, seed=seed), shape=shape)
        session = graphkiln.Session(model.SerializeToString(), threads=threads)
        np.testing.assert_allclose(session(x), (x @ floats(64, 64, seed=seed)).reshape(shape), atol=1e-4, strict=True)

    x = floats(3, 64)
    opened(0, [-1, 8, 8])
    opened(0, [-1, 4, 16])
    monkeypatch.setattr(OnnxModel, "imported", lambda *_: pytest.fail("It was imported again."))
    opened(1, [-1, 8, 8], threads=2)
