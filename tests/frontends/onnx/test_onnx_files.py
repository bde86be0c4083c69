"""ONNX files that are split, unsupported, damaged or hostile."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import floats, model_of, reopened, session_of

import graphkiln

PRODUCT = "(float[n, 40] x) => (float[n, 30] y) { y = MatMul(x, w) }"


def refused(model, reason):
    with pytest.raises(graphkiln.ModelError, match=reason):
        graphkiln.Session(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def split_model(folder, **entries):
    """The weight lies in `folder / "data.bin"`, whatever the model says."""
    folder.mkdir(exist_ok=True)
    model = model_of(PRODUCT, w=floats(40, 30))
    (folder / "data.bin").write_bytes(bytes(8) + floats(40, 30).tobytes())
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "data.bin", "offset": 8, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_once(tmp_path):
    session = graphkiln.Session(split_model(tmp_path))
    (tmp_path / "data.bin").write_bytes(b"")
    np.testing.assert_allclose(session(floats(3, 40)), floats(3, 40) @ floats(40, 30), atol=1e-5)


def test_external_data_may_be_linked_beside_a_linked_model(tmp_path):
    split_model(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert graphkiln.Session(tmp_path / "snapshot" / "model.onnx")(floats(3, 40)).shape == (3, 30)


def test_external_data_cannot_lie_outside_the_folder(tmp_path):
    secret = split_model(tmp_path / "other").with_name("data.bin")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link.bin").symlink_to(secret)
    (tmp_path / "model" / "door").symlink_to(secret.parent)
    for location in ("../other/data.bin", secret, "link.bin", "door/data.bin"):
        refused(split_model(tmp_path / "model", location=location), "outside the model's folder")
    refused(split_model(tmp_path / "model").read_bytes(), "must be opened by its path")


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is not a file"),
        ({"location": ""}, "is not a file"),
        ({"offset": 12}, "does not hold 4,800 bytes at offset 12"),
        ({"offset": -8}, "does not hold"),
        ({"length": 10**15}, "does not hold"),
        ({"offset": "soon"}, "tensor 'w'"),
    ],
)
def test_external_data_that_is_not_there(entries, reason, tmp_path):
    refused(split_model(tmp_path, **entries), reason)


def test_all_unsupported_ops_are_named_at_once():
    model = model_of(
        """(bool flag, float[2, 2] x) => (float y) {
            a = Multinomial(x)
            b = com.example.Fancy(x)
            c = com.example.Fancy(b)
            d = local.Inner(c)
            y = If(flag) <
                then_branch = one () => (float e) { e = Missing(x) },
                else_branch = two () => (float x) {}>
        }
        <domain: "local", opset_import: ["": 21]> Inner (a) => (b) { b = MaxRoiPool(a, a) }"""
    )
    refused(model, r"MaxRoiPool \(1 node\), Missing in opset 21 .*, Multinomial .*, com.example.Fancy \(2 nodes\)")


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        ("(float[2] x) => (float[2] y) { y = Neg(x) }", 99, "Neg in opset 99"),
        ("(float[2] x) => (float[2] y) { y = Neg<twist = 1>(x) }", 21, "Neg 'y'.*twist"),
        ("(float[2] x) => (float[2] y) { y = Neg(z) }", 21, "no earlier node gives its input 'z'"),
        ("(float[2] x) => (float[2] y) { z = Neg(x) }", 21, "output 'y'"),
        ("(float[2] x) => (int64[2] y) { y = Neg(x) }", 21, r"declared as int64\[2\], but the graph gives float32"),
        ("(float[2] x, float[3] z) => (float y) { y = Add(x, z) }", 21, r"\[3\] cannot broadcast to \[2\]"),
        ("(float[2] x, double[2] z) => (float y) { y = Add(x, z) }", 21, "differ in dtype"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", 21, "input 'x'.*STRING"),
        ("(seq(float) x) => (int64 y) { y = SequenceLength(x) }", 21, "input 'x'.*only tensors"),
        ("(float[2000000, 2000000] x) => (float y) { y = Neg(x) }", 21, r"limit of 2\*\*40"),
        (f"(float[{', '.join('1' * 17)}] x) => (float y) {{ y = Neg(x) }}", 21, "17 axes"),
        ("(uint8[8] x) => (uint8 y) { y = Pack<bits = 99>(x) }", 29, "Pack 'y'.*between 1 and 8"),
        ("(float[1, 1, 9] x) => (float y) { y = MaxPool<kernel_shape = [2], strides = [0]>(x) }", 21, "between 1 and"),
    ],
)
def test_invalid_models_say_what_is_wrong(text, opset, reason):
    refused(model_of(text, opset), reason)


def test_a_huge_tensor_is_refused_before_it_is_made():
    model = model_of("() => (float y) { y = ConstantOfShape(shape) }", shape=[10**9, 10**9])
    refused(model, r"limit of 2\*\*40")
    with pytest.raises(MemoryError):
        session_of("(float x) => (float y) { y = Expand(x, shape) }", shape=[10**6, 10**6])(1.0)
    model = model_of(PRODUCT, w=floats(40, 30))
    model.graph.initializer[0].dims[0] = 10**9
    refused(model, "tensor 'w'")


def functions(bodies):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    listed = " ".join(f"{header} F{number} (a) => (c) {{ {body} }}" for number, body in enumerate(bodies))
    return model_of(f"(float[2] x) => (float[2] y) {{ y = local.F0(x) }} {listed}")


def test_functions_that_explode_or_recurse_are_refused():
    refused(
        functions([*(f"b = local.F{n}(a) c = local.F{n}(b)" for n in range(1, 31)), "c = Neg(a)"]), "more nodes than"
    )
    refused(functions(["c = local.F1(a)", "c = local.F0(a)"]), "calls itself")
    refused(functions([*(f"c = local.F{n}(a)" for n in range(1, 40)), "c = Neg(a)"]), "limit of 32")


def test_branches_nested_too_deep_are_refused():
    model = model_of("(bool flag, float[2] x) => (float[2] x) {}")
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    refused(model, "nested deeper than the limit of 32")


def test_sizes_that_explode_are_refused():
    squarings = " ".join(
        f"a{n} = Flatten<axis = 0>(x{n}) b{n} = Transpose(a{n}) x{n + 1} = Mul(a{n}, b{n})" for n in range(40)
    )
    refused(
        model_of(f"(float[n, 1] u, float[m, 1] v) => (float x40) {{ x0 = Concat<axis = 0>(u, v) {squarings} }}"),
        "limit",
    )


def test_names_stay_text(tmp_path):
    evil = 'x"\n}\ndefine void @main() { call void @abort() ; __import__("os") {0} %s \\ \x1b[2J'
    nodes = [helper.make_node("Gather", [evil, f"{evil}i"], [f"{evil}y"], name=evil)]
    x, i, y = (
        helper.make_tensor_value_info(evil + suffix, kind, [evil + suffix])
        for suffix, kind in (("", TensorProto.FLOAT), ("i", TensorProto.INT64), ("y", TensorProto.FLOAT))
    )
    model = helper.make_model(helper.make_graph(nodes, evil, [x, i], [y]))
    session = graphkiln.Session(model.SerializeToString())
    for each in (session, reopened(session, tmp_path)):
        assert each.get_inputs()[0].shape == [evil]
        assert each.run([f"{evil}y"], {evil: [1, 2, 3], f"{evil}i": [2, 0]})[0].tolist() == [3, 1]


def test_a_damaged_file_opens_or_is_refused():
    whole = model_of(
        """(float[1, 2, 6] x) => (float y) {
            a = Conv<pads = [1, 1], strides = [2]>(x, w)
            b = Reshape(a, shape)
            y = Transpose<perm = [1, 0]>(b)
        }""",
        w=floats(2, 2, 1),
        shape=[2, -1],
    ).SerializeToString()
    generator, refusals = random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.choice([0, 1, 3, 127, 255])
        try:
            graphkiln.Session(damaged)
        except graphkiln.ModelError:
            refusals += 1
    assert refusals > 75
    for length in range(0, len(whole) - 20, 7):
        refused(whole[:length], "damaged or cut short|not a whole")
