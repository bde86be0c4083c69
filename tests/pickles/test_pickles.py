"""Each folder here holds what `write_fixtures.py` stored with one version of pickles. All of them must stay usable."""

import collections
import copy
import importlib.util
import io
import pickle
import pickletools
import re
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import graphkiln
from graphkiln.compat import pickling
from graphkiln.diagnostics.checking.faults import Culprit
from graphkiln.serving.kiln import reader
from graphkiln.serving.kiln.container import write_container

HERE = Path(__file__).parent
NEWEST = f"version_{pickling.VERSION}"
SESSIONS = [f"session_{name}" for name in ("onnx", "onnx_fixed", "kiln", "export", "host_op")]
STEPS = [f"step_{name}" for name in ("fresh", "trained", "accumulating")]
for_all_versions = pytest.mark.parametrize("version", ["unversioned", NEWEST])


def stored(version, name):
    if (path := HERE / version / f"{name}.pickle").exists():
        return pickle.loads(path.read_bytes())
    return torch.load(path.with_suffix(".pt"), weights_only=False)


def assert_serves(session, calls, results):
    for call, expected in zip(calls, results, strict=True):
        np.testing.assert_allclose(session(*call), expected, rtol=1e-5, atol=1e-6)


@for_all_versions
@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_serves_and_can_be_stored_again(version, name, tmp_path):
    session, calls, results = stored(version, name)
    assert_serves(session, calls, results)
    assert session.__getstate__()["format"] == ("onnx" if "onnx" in name else "kiln")
    assert_serves(again := pickle.loads(pickle.dumps(session)), calls, results)
    assert repr(again) == repr(session) and again.get_modelmeta() == session.get_modelmeta()
    if name == "session_host_op":
        assert "linalg_det" in str(again.report().fallbacks)
    else:
        session.save(tmp_path / "model.kiln")
        assert_serves(graphkiln.Session(tmp_path / "model.kiln"), calls, results)


@for_all_versions
@pytest.mark.parametrize("name", STEPS)
def test_a_step_goes_on_as_eager_would(version, name):
    model, step, batches, expected = stored(version, name)
    assert step.state_dict()["calls"] == (name == "step_accumulating")
    for batch in batches:
        step(batch)
    assert_close(model.state_dict(), expected)
    assert not step.report().fallbacks


@for_all_versions
def test_a_step_keeps_its_settings(version):
    state = copy.deepcopy(stored(version, "step_accumulating")[1]).pickled_state()
    assert (state["clip_grad_norm"], state["memory_budget"], state["options"]["strict"]) == (0.5, 1 << 24, True)


@for_all_versions
def test_lamb_goes_on(version):
    optimizer, gradient, expected = stored(version, "lamb")
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = gradient
    optimizer.step()
    assert type(optimizer) is graphkiln.Lamb
    assert_close(weight.detach(), expected)


@for_all_versions
@pytest.mark.parametrize(
    ("name", "kind", "others"),
    [("lamb_fresh", "Lamb", [collections.defaultdict, dict]), ("table_0", "SplitEmbedding", [])],
)
def test_weights_only_opens_just_what_is_allowed(version, name, kind, others):
    path, kind = HERE / version / f"{name}.pt", getattr(graphkiln, kind)
    with torch.serialization.safe_globals(others), pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    with torch.serialization.safe_globals([kind, *others]):
        assert repr(torch.load(path, weights_only=True)) == repr(stored(version, name))


def test_weights_only_opens_a_fresh_step():
    model = torch.nn.Linear(2, 1)
    torch.save(graphkiln.train_step(model, graphkiln.Lamb(model.parameters()), accumulate=2), file := io.BytesIO())
    allowed = [graphkiln.train_step, graphkiln.Lamb, torch.nn.Linear, collections.defaultdict, dict]
    with torch.serialization.safe_globals(allowed):
        step = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert step.state_dict()["accumulate"] == 2 and torch.equal(step.loss_fn.weight, model.weight)


@for_all_versions
def test_reports_verdicts_and_errors_read_as_they_did(version):
    (verdict, verdict_text), (report, report_text), (errors, errors_text) = (
        stored(version, name) for name in ("verdict", "report", "errors")
    )
    assert verdict and repr(verdict) == verdict_text and repr(errors) == errors_text
    assert report.kernels and repr(report) == report_text and "linalg_det" in report.fallbacks[0].what
    assert all(type(error) is getattr(graphkiln, type(error).__name__) for error in errors)
    assert errors[0].name and errors[1].smallest_bytes == 20 and errors[2].partial
    faulty = graphkiln.Verdict(verdict.differences, Culprit("pass", "folding"), "eager", {"y": 0.5})
    assert pickle.loads(pickle.dumps([faulty, report])) == [faulty, report]


@pytest.mark.parametrize("name", [*SESSIONS, *STEPS, "lamb", "table_0", "model_0", "verdict", "report", "errors"])
def test_a_new_pickle_names_only_public_names_and_a_later_one_is_refused(name, monkeypatch):
    value = stored("unversioned", name)
    operations = pickletools.genops(pickle.dumps(value, protocol=3))
    named = {argument for code, argument, _ in operations if code.name == "GLOBAL" and "graphkiln" in argument}
    assert named and named <= {f"graphkiln {public}" for public in graphkiln.__all__}
    with monkeypatch.context() as later_release:
        later_release.setattr(pickling, "VERSION", 1000)
        data = pickle.dumps(value)
    with pytest.raises(pickle.UnpicklingError, match=r"version 1000.*Upgrade graphkiln"):
        pickle.loads(data)


def test_every_public_name_is_pickled_as_such():
    for name in graphkiln.__all__:
        assert pickle.dumps(getattr(graphkiln, name), protocol=0).startswith(f"cgraphkiln\n{name}\n".encode())


def test_a_graph_that_no_manifest_describes_is_pickled_too(monkeypatch):
    session, calls, results = stored(NEWEST, "session_host_op")
    monkeypatch.setattr(reader, "MOST_NODES", 1)
    assert session.__getstate__()["format"] == "ir"
    assert_serves(pickle.loads(pickle.dumps(session)), calls, results)


def test_a_kiln_file_may_not_hold_a_host_op():
    state = stored(NEWEST, "session_host_op")[0].__getstate__()
    write_container(file := io.BytesIO(), state["manifest"], state["tensors"])
    with pytest.raises(graphkiln.ModelError, match="has no op 'host'"):
        graphkiln.Session(file.getvalue())


def test_a_new_process_opens_sessions_without_torch():
    script = (
        "import pickle, sys\nfor path in sys.argv[1:]: pickle.load(open(path, 'rb'))\nassert 'torch' not in sys.modules"
    )
    paths = [
        HERE / version / f"session_{name}.pickle" for version in ("unversioned", NEWEST) for name in ("onnx", "export")
    ]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


def test_only_old_modules_are_found():
    assert not any(map(importlib.util.find_spec, ["saved", "graphkiln.missing", "graphkiln.saved.reader"]))


def test_the_fixtures_name_no_folder():
    for path in HERE.glob("*/*.p[it]*"):
        assert not re.search(rb"(?<![\w.>-])/[\w.-]+/[\w./-]+\.py", path.read_bytes()), path


def test_a_model_may_hold_its_own_step():
    model, step, batches, expected = stored(NEWEST, "step_accumulating")
    vars(model)["step"] = step
    for twin in (pickle.loads(ForkingPickler.dumps(model)), copy.deepcopy(model), copy.deepcopy(step).loss_fn):
        for batch in batches:
            twin.step(batch)
        assert_close(twin.state_dict(), expected)
