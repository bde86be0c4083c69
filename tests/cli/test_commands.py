"""`graphkiln run`, `compile`, `explain`, `bench` and `cache`."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_same, floats, model_of

import graphkiln
from graphkiln.cli import main
from graphkiln.runtime import cache

X, IDS, TABLE = floats(3, 4), np.array([2, 0, 1]), floats(5, 4)
MODEL = model_of(
    """(float[batch, 4] x, int64[batch] ids) => (float[batch, 4] file, float[batch, 4] rows) {
        rows = Gather(table, ids)
        file = Add(x, rows)
    }""",
    table=TABLE,
).SerializeToString()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(MODEL)
    for name, array in {"x": X, "ids": IDS, "wide": X.astype(float), "far": IDS + 9, "halves": IDS / 2}.items():
        np.save(name, array)
    np.save("swapped", np.asfortranarray(X.astype(">f4")))
    np.save("objects", np.array([{}]), allow_pickle=True)
    np.savez_compressed("named", ids=IDS, x=X)
    np.savez("unnamed", X, IDS)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:-30])
    Path("notes.txt").write_text("1,2,3\n")


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy ids.npy",
        "ids=ids.npy x=x.npy",
        "named.npz",
        "unnamed.npz",
        "swapped.npy ids=ids.npy",
        "wide.npy --cast ids.npy",
    ],
)
def test_run(inputs):
    main(f"run model.onnx {inputs} -o out.npz".split())
    assert_same([np.load("out.npz")[name] for name in ("file", "rows")], [X + TABLE[IDS], TABLE[IDS]])


def test_run_prints_or_saves_one_output(capsys):
    main(["run", "model.onnx", "named.npz", "--only", "rows"])
    assert capsys.readouterr().out == f"rows: float32[3, 4]\n{TABLE[IDS]}\n"
    main(["run", "model.onnx", "named.npz", "--only", "rows", "-o", "out.npy"])
    np.testing.assert_array_equal(np.load("out.npy"), TABLE[IDS])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("run gone.onnx", 1, "No such file.*gone.onnx"),
        ("run notes.txt", 3, "Cannot open notes.txt: this is neither"),
        ("run model.onnx x.npy", 4, "Input 'ids' is missing"),
        ("run model.onnx y=x.npy", 4, "no input 'y'"),
        ("run model.onnx named.npz x=x.npy", 4, "'x' is given twice"),
        ("run model.onnx x=named.npz", 4, "needs a .npy file"),
        ("run model.onnx wide.npy ids.npy", 4, "'x' has dtype float64.*--cast"),
        ("run model.onnx x.npy halves.npy --cast", 4, "values that int64 cannot hold"),
        ("run model.onnx gone.npy", 4, "Cannot read gone.npy: No such file"),
        ("run model.onnx notes.txt", 4, "not a .npy or .npz file"),
        ("run model.onnx cut.npy", 4, "Cannot read cut.npy"),
        ("run model.onnx cut.npz", 4, "Cannot read cut.npz"),
        ("run model.onnx objects.npy", 4, "Cannot read objects.npy: Object arrays"),
        ("run model.onnx named.npz -o out.npy", 4, "--only"),
        ("run model.onnx named.npz --only sum", 4, "'sum'"),
        ("run model.onnx named.npz -o gone/out.npz", 1, "No such file.*gone/out.npz"),
        ("run model.onnx x.npy far.npy", 1, "index is out of range"),
        ("compile model.onnx -o model.onnx", 1, "is the model itself"),
        ("compile model.onnx --size rows=2", 1, "no size named 'rows'"),
        ("bench model.onnx --size rows=2", 4, "size named 'rows'"),
        ("bench model.onnx --size batch", 2, "NAME=NUMBER"),
        ("bench model.onnx --seconds nan", 2, "positive"),
        ("explain model.onnx named.npz --size batch=2", 2, "--size is for made-up inputs"),
        ("cache burn", 2, "invalid choice"),
    ],
)
def test_failures_have_their_code_and_one_line(arguments, code, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == code
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert Path("model.onnx").read_bytes() == MODEL


def test_compile_saves_the_model_and_fills_the_cache(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", "cache")
    main(["compile", "model.onnx", "--size", "batch=3"])
    before = {each.path for each in cache.entries() if each.kind != "runtime"}
    session = graphkiln.Session("model.kiln")
    assert session.get_inputs()[0].shape == [3, 4]
    assert_same(session(X, IDS), [X + TABLE[IDS], TABLE[IDS]])
    assert before == {each.path for each in cache.entries() if each.kind != "runtime"} != set()


def test_explain_and_bench(capsys):
    main(["explain", "model.onnx"])
    assert re.search(r"input +x: float32\[batch, 4\].*output +rows.*kernels +\d.*Gather", capsys.readouterr().out, re.S)
    main(["explain", "model.onnx", "--profile", "--size", "batch=70"])
    assert re.search(r"ids: int64\[70\].*GB/s", capsys.readouterr().out, re.S)
    main(["bench", "model.onnx", "named.npz", "--seconds", "0.01", "--threads", "1"])
    assert re.search(r"x: float32\[3, 4\].*median +[\d.]+ ms", capsys.readouterr().out, re.S)


@pytest.mark.parametrize("command", ["run", "compile", "explain", "bench", "cache"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: graphkiln {command}" in capsys.readouterr().out


def test_the_cache_is_listed_and_cleared_but_other_files_stay(monkeypatch, capsys):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", ".")
    cache.write("plans", key := cache.cache_key("a"), bytes(968))
    Path("plans/mine.txt").write_text("mine")
    for action, printed in [
        ("info", r"plans +1,000 bytes in 1 "),
        ("list", f"1,000  plans/{key}"),
        ("clear", "Removed 1 "),
    ]:
        main(["cache", action])
        assert re.search(printed, capsys.readouterr().out)
    assert cache.read("plans", key) is None
    assert Path("plans/mine.txt").exists() and Path("model.onnx").exists()


def test_the_cache_keeps_to_its_limit_and_spares_what_is_in_use(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", "cache")
    monkeypatch.setenv("GRAPHKILN_CACHE_BYTES", "10000")
    keys = [cache.cache_key(str(number)) for number in range(40)]
    for number, key in enumerate(keys):
        cache.write("objects", key, bytes(968))
        os.utime(Path("cache", "objects", key), (number, number))
        assert cache.read("objects", keys[0])
    assert {each.path.name for each in cache.entries()} == {keys[0], *keys[-9:]}
