import pickle

import numpy as np
import onnx
import pytest
import torch
from browser import CHROMIUM, Browser
from onnx import helper
from torch._higher_order_ops.scan import scan
from ways import Compiled, Net, inputs, line

import graphkiln
from graphkiln.cli import main
from graphkiln.diagnostics import roofline
from graphkiln.diagnostics.page.repeats import stretches
from graphkiln.frontends.onnx.model import OnnxModel

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&$data<!--"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    yield (browser := Browser(tmp_path_factory.mktemp("chromium")))
    browser.close()


@pytest.fixture(autouse=True)
def no_streaming(monkeypatch):
    """Measuring the memory's speed takes a second, and no test here reads the figure."""
    monkeypatch.setattr(roofline, "_STREAMED_ELEMENTS", 1 << 16)
    yield
    roofline.machine_limits.cache_clear()


def shown(browser, report, path):
    report.save(path)
    browser.open(path)
    assert browser.requests == [path.as_uri()]


def code_shown(browser, tab):
    browser.click("aside .tabs button", tab)
    text = "document.querySelector('aside pre').textContent"
    return browser.evaluate(f"new Promise(done => setInterval(() => {text} && done({text}), 5))")


def test_the_page_leads_from_a_line_to_its_kernel_and_code(way, browser, tmp_path):
    compiled = Compiled(way)
    with graphkiln.profile():
        compiled(*inputs())
    shown(browser, graphkiln.explain(compiled.target), tmp_path / "report.html")
    assert browser.texts("h2") == [
        "Lines",
        "Kernels",
        *["Scaling"] * ("triton" not in way),
        "Memory",
        "Graph",
        "Passes",
    ]
    browser.click("tr", f"ways.py:{line('fc').rpartition(':')[2]}hidden = self.fc(x)")
    assert "fc/linear" in "".join(browser.texts("aside .source")) and "of the limit" in browser.texts(
        "aside .tile span"
    )
    assert ("tl." if "triton" in way else "define void") in code_shown(browser, "Generated code")
    assert "contract" in code_shown(browser, "IR")
    assert "simplify" in browser.texts("td code")
    assert ("Outputs, with what is saved" if compiled.way == "compile" else "Live at the peak") in "".join(
        browser.texts("h3")
    )
    (tmp_path / "kernel.json").write_text(code_shown(browser, "JSON").splitlines()[0])
    main(["kernel", str(tmp_path / "kernel.json"), "--target", "triton" if "triton" in way else "cpu"])
    assert not browser.problems


def test_repeated_layers_fold_and_open(browser, tmp_path):
    assert stretches("xababacc") == [(0, 1, 1), (1, 2, 2), (5, 1, 1), (6, 1, 2)]
    report = graphkiln.explain(graphkiln.export(Net(depth=9), inputs()))
    shown(browser, report, tmp_path / "report.html")
    assert len(browser.texts(".node")) < 7 and "layers.*.fc/linear" in browser.texts(".fold .name")
    browser.click(".heading", "times")
    assert len(browser.texts(".node")) == len(report.kernels) and "layers.4.fc/linear" in browser.texts(".fold .name")


def test_what_a_loop_stacks_belongs_to_its_line(browser, tmp_path):
    def function(x):
        _, rows = scan(lambda total, row: (total + row, total.sin()), x[0], x)
        return rows.sum()

    (compiled := torch.compile(function, backend="graphkiln", fullgraph=True))(torch.randn(50, 8))
    shown(browser, graphkiln.explain(compiled), tmp_path / "report.html")
    assert "total.sin()" in browser.texts("section:has(.plan) tbody tr")[0]
    assert any(each.startswith("jump to label") for each in browser.texts(".node"))


def test_fallbacks_breaks_and_recompiles_have_reasons_and_lines(browser, tmp_path):
    def function(x):
        print(end="")
        y = x.mode().values
        torch._dynamo.graph_break()
        return y + 1

    compiled, first = torch.compile(function, backend="graphkiln"), function.__code__.co_firstlineno
    with graphkiln.profile():
        compiled(torch.randn(4)), compiled(torch.randn(4, dtype=torch.float64))
    report = graphkiln.explain(compiled)
    assert [each.source for each in report.graph_breaks] == [f"{__file__}:{first + n}" for n in (1, 3)]
    assert "dtype mismatch" in report.recompiles[0].why and "dtype mismatch" in str(report) and report.host_seconds > 0
    assert pickle.loads(pickle.dumps(report)) == report
    shown(browser, report, tmp_path / "report.html")
    rows = browser.texts("#summary tbody tr")
    assert "aten.mode.default runs through PyTorch" in rows[0] and "y = x.mode().values" in rows[0]
    assert [each[:9] for each in rows[1:]] == ["graph bre", "graph bre", "recompile", "recompile"]
    assert "host" in browser.texts("#program tbody .badge")
    browser.click("#summary .tabs button", "Program 2")
    assert "return y + 1" in browser.texts("#program tbody tr")[0] and not browser.problems


def test_names_stay_text_and_no_local_file_is_quoted(browser, tmp_path, capsys):
    (secret := tmp_path / "secret.py").write_text("password = 'swordfish'\n")
    nodes = [helper.make_node("Softmax", [HOSTILE], ["y"], HOSTILE), helper.make_node("Exp", ["y"], ["z"], "\x1b[2J")]
    ports = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3, 4])] for name in (HOSTILE, "z"))
    model = helper.make_model(helper.make_graph(nodes, "main", *ports), opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / "model.onnx")
    main(["explain", str(tmp_path / "model.onnx"), "-o", str(page := tmp_path / "report.html")])
    assert "\x1b" not in capsys.readouterr().out
    browser.open(page)
    browser.click(".node")
    assert HOSTILE in browser.texts("aside td code") and not browser.texts("img") and not browser.problems

    imported = OnnxModel.read(tmp_path / "model.onnx", {}).imported(None)
    for node in imported.graph.nodes:
        node.source = f"{secret}:1 in {HOSTILE}"
    graphkiln.Session.of(imported).save(tmp_path / "model.kiln")
    (session := graphkiln.Session(tmp_path / "model.kiln"))(np.ones((3, 4), np.float32))
    page.write_text(graphkiln.explain(session)._repr_html_())
    assert "secret.py" in page.read_text() and "swordfish" not in page.read_text()
    browser.open(page)
    assert browser.evaluate("document.body.children.length") == 1
    assert "secret.py:1" in browser.evaluate("document.querySelector('iframe').srcdoc") and not browser.problems
