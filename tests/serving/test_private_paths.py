"""Files that are handed on name none of their author's folders."""

import pickle
import runpy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import graphkiln
from graphkiln.ir.locations import portable, without_folders
from graphkiln.serving.kiln.writer import save_model

SCRIPT = """
import torch
class Net(torch.nn.Module):
    def forward(self, x, index):
        torch._assert_async((index != 2).all(), f"see {__file__}")
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return torch.nn.functional.layer_norm(x, [4])[index]
"""
X, INDEX = np.ones((3, 4), np.float32), np.array([1])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/home/ada/work/net.py:3 in encoder.fc1/linear", "net.py:3 in encoder.fc1/linear"),
        ("/home/Ada King/o'clock, 2/train:3", "train:3"),
        ("../ada/net.py:3", "net.py:3"),
        ("/home/ada/.venv/lib/python3.12/site-packages/timm/vit.py:9 in add", "timm/vit.py:9 in add"),
        ("<eval_with_key>.1 from /home/ada/net.py:4 in f:7 in add", "<eval_with_key>.1 from net.py:4 in f:7 in add"),
        ("MatMul '/encoder/layer.0/MatMul'", "MatMul '/encoder/layer.0/MatMul'"),
        ("encoder.fc1/linear", "encoder.fc1/linear"),
    ],
)
def test_a_source_keeps_the_path_from_its_package(source, expected):
    assert portable(source) == expected == portable(expected)


def test_other_paths_and_addresses_are_data():
    text = "labels in /opt/labels.txt, from https://example.org/a/b.py"
    assert without_folders(text) == text


def test_an_export_is_saved_and_pickled_without_folders(tmp_path):
    (script := tmp_path / "ada lovelace" / "net.py").parent.mkdir()
    script.write_text(SCRIPT)
    session = graphkiln.export(runpy.run_path(str(script))["Net"](), (torch.tensor(X), torch.tensor(INDEX)))
    session.save(tmp_path / "new.kiln")
    save_model(session._source, tmp_path / "old.kiln", "an earlier release")
    assert b"lovelace" in (tmp_path / "old.kiln").read_bytes()
    old = graphkiln.Session(tmp_path / "old.kiln")
    old.save(tmp_path / "again.kiln")
    files = [(tmp_path / name).read_bytes() for name in ("new.kiln", "again.kiln")]
    pickles = [pickle.dumps(session), pickle.dumps(old)]
    for data in (*files, *pickles):
        assert b"net.py:7" in data and b"lovelace" not in data and tmp_path.name.encode() not in data
    for copy in (*map(graphkiln.Session, files), *map(pickle.loads, pickles)):
        np.testing.assert_array_equal(copy(X, INDEX), session(X, INDEX))
        with pytest.raises(RuntimeError, match=r"see net\.py"):
            copy(X, INDEX + 1)
    with pytest.raises(IndexError, match=r"ada lovelace/net\.py:7"):
        session(X, INDEX + 5)


def test_onnx_metadata_loses_the_folders_of_scripts(tmp_path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    trace = 'File "/home/ada/net.py", line 3'
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"], doc_string=trace)], "relu", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], doc_string=trace)
    helper.set_model_props(model, {"trace": trace})
    session = graphkiln.Session(model.SerializeToString())
    session.save(path := tmp_path / "relu.kiln")
    assert b"/home/ada" not in path.read_bytes() + pickle.dumps(session)
    assert session.get_modelmeta().custom_metadata_map == {"trace": trace}
    assert graphkiln.Session(path).get_modelmeta().custom_metadata_map == {"trace": 'File "net.py", line 3'}
