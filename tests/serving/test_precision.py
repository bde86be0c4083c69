"""`precision=`, and files whose layers a quantiser has wrapped in `DequantizeLinear`."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import graphkiln
from graphkiln.cli import main
from graphkiln.ir import DType
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.serialization import from_json

# The largest error as a share of the output's norm, and the most bytes for each weight.
LIMITS = {"bfloat16": (0.01, 2.1), "int8": (0.02, 1.15), "int4": (0.2, 0.7)}
each_precision = pytest.mark.parametrize("precision", LIMITS)


class TiedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1500, 192)
        self.layer = nn.TransformerEncoderLayer(192, 4, 330, 0.0, batch_first=True)

    def forward(self, ids):
        return self.layer(self.table(ids)) @ self.table.weight.T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(128, 128, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.first, self.second, (x,))


def convolutions():
    norm = nn.BatchNorm2d(96)
    nn.init.normal_(norm.weight)
    return nn.Sequential(nn.Conv2d(64, 96, 3, padding=1), norm, nn.ReLU(), nn.ConvTranspose2d(96, 64, 3, 2, groups=2))


MODELS = {
    "tied": (TiedDecoder, lambda: torch.randint(0, 1500, (2, 9))),
    "recurrent": (Recurrent, lambda: torch.randn(2, 5, 128)),
    "branches": (Branches, lambda: torch.randn(3, 256)),
    "convolutions": (convolutions, lambda: torch.randn(1, 64, 7, 7)),
}


def built(name):
    torch.manual_seed(0)
    return MODELS[name][0]().eval(), MODELS[name][1]()


def error(actual, expected):
    return float(np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected))


@each_precision
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_narrow_weights_are_saved_small_and_stay_accurate(name, precision, tmp_path):
    (model, x), (most_error, most_bytes) = built(name), LIMITS[precision]
    session = graphkiln.export(model, x, precision=precision)
    assert 1e-5 < error(session(x), model(x)) < most_error
    session.save(path := tmp_path / "model.kiln")
    most_bytes = max(most_bytes, LIMITS["int8"][1]) if name == "convolutions" else most_bytes
    assert path.stat().st_size < most_bytes * sum(weight.numel() for weight in model.parameters()) + 40_000
    reopened = graphkiln.Session(path)
    assert reopened.precision == precision and torch.equal(reopened(x), session(x))


@torch.no_grad()
def test_every_length_is_served_and_a_pickle_holds_only_narrow_weights():
    model, ids = built("tied")
    session = graphkiln.export(model, ids, ({1: torch.export.Dim.DYNAMIC},), precision="int8")
    assert len(data := pickle.dumps(session)) < 2 * sum(weight.numel() for weight in model.parameters())
    for length in (1, 2, 30):
        ids = torch.randint(0, 1500, (2, length))
        assert error(session(ids), model(ids)) < 0.02
    assert torch.equal(pickle.loads(data)(ids), session(ids))


@torch.no_grad()
def test_a_vocabulary_that_is_cut_into_chunks_of_rows_stays_narrow():
    class Likeliest(nn.Linear):
        def forward(self, x):
            return super().forward(x).amax(1)

    torch.manual_seed(0)
    layer, x = Likeliest(32, 40_000, bias=False), torch.randn(300, 32)
    session = graphkiln.export(layer, x[:8], ({0: torch.export.Dim.DYNAMIC},), precision="int8")
    assert error(session(x), layer(x)) < 0.02
    assert not any("dequantize" in kernel.ops for kernel in graphkiln.explain(session).kernels)


@torch.no_grad()
def test_an_outlier_coarsens_only_its_own_block_and_a_nan_its_own_row():
    torch.manual_seed(0)
    layer, x = nn.Linear(1024, 64, bias=False), torch.randn(4, 1024)
    layer.weight[:, :128], x[:, 5], x[2, 700] = 0, 1e4, torch.nan
    result = graphkiln.export(layer, x, precision="int8")(x)
    assert result[2].isnan().all() and error(result[[0, 1, 3]], layer(x)[[0, 1, 3]]) < 0.02


@each_precision
@torch.no_grad()
def test_check_reports_the_error_against_the_original(precision):
    model, x = built("branches")
    session = graphkiln.export(model, x, precision=precision)
    for verdict in (graphkiln.check(session, x), graphkiln.check(session, x, eager=model)):
        assert verdict and "original" in repr(verdict)
        assert list(verdict.precision_errors.values()) == [pytest.approx(error(session(x), model(x)), rel=1e-2)]


def onnx_model(nodes, shape, weights):
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, size)] for name, size in (("x", shape), ("y", None))
    ]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", *ports, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def test_the_command_line_reports_the_error_and_refuses_to_narrow_twice(tmp_path, capsys):
    weight = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    onnx.save(
        onnx_model([helper.make_node("MatMul", ["x", "w"], ["y"])], ["n", 256], {"w": weight}), tmp_path / "m.onnx"
    )
    main(["compile", str(tmp_path / "m.onnx"), "--precision", "int4"])
    assert "Error against the original" in capsys.readouterr().out
    assert (tmp_path / "m.kiln").stat().st_size < weight.nbytes / 6
    assert graphkiln.Session(tmp_path / "m.kiln", precision="int4").precision == "int4"
    with pytest.raises(ValueError, match="holds int4 weights"):
        graphkiln.Session(tmp_path / "m.kiln", precision="int8")
    with pytest.raises(ValueError, match="precision must be"):
        graphkiln.Session(tmp_path / "m.onnx", precision="float8")
    session, x = graphkiln.Session(tmp_path / "m.onnx", precision="int8"), weight[:3]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(session))(x), session(x))


@pytest.mark.parametrize("activations", [np.uint8, np.int8])
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_dequantize_layers_run_on_integers(activations, per_channel):
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def requantized(name, scale, zero):
        weights.update({f"{name}_s": np.float32(scale), f"{name}_z": activations(zero + np.iinfo(activations).min)})
        nodes.append(helper.make_node("QuantizeLinear", [name, f"{name}_s", f"{name}_z"], [f"{name}_q"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}_q", f"{name}_s", f"{name}_z"], [f"{name}_d"]))
        return f"{name}_d"

    def stored(name, *shape):
        count = shape[:1] if per_channel else ()
        codes, scales = rng.integers(-127, 128, shape, np.int8), rng.uniform(5e-4, 1e-3, count).astype(np.float32)
        weights.update({name: codes, f"{name}_s": scales, f"{name}_z": np.zeros(count, np.int8)})
        nodes.append(helper.make_node("DequantizeLinear", [name, f"{name}_s", f"{name}_z"], [f"{name}_d"], axis=0))
        return f"{name}_d"

    nodes.append(
        helper.make_node("Conv", [requantized("x", 0.03, 120), stored("a", 48, 16, 3, 3)], ["h"], pads=[1] * 4)
    )
    nodes.append(
        helper.make_node("Conv", [requantized("h", 0.01, 0), stored("b", 32, 48, 1, 1)], ["i"], strides=[2, 2])
    )
    nodes.append(helper.make_node("Flatten", [requantized("i", 0.01, 131)], ["j"]))
    nodes.append(helper.make_node("Gemm", ["j", stored("c", 10, 512)], ["y"], transB=1))
    model, x = (
        onnx_model(nodes, [2, 16, 8, 8], weights).SerializeToString(),
        rng.standard_normal((2, 16, 8, 8), np.float32),
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = graphkiln.Session(model)
    assert error(session(x), onnxruntime.InferenceSession(model, options).run(None, {"x": x})[0]) < 2e-3
    bodies = [code.body for code in session._latest.bound.program.plan.codes if "contract" in code.ops]
    contractions = [node for body in bodies for node in from_json(body).nodes if node.op is CONTRACT]
    assert [node.dtype for node in contractions] == [DType.I32] * 3


def test_int4_keeps_eight_bits_for_a_table_that_is_not_tied():
    torch.manual_seed(0)
    table, ids = nn.Embedding(100, 256), torch.arange(100)
    assert error(graphkiln.export(table, ids, precision="int4")(ids), table(ids).detach()) < LIMITS["int8"][0]
