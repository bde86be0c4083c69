"""IR dumps, kernels on their own, the recorder and timelines."""

import json
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from ways import Compiled, inputs, line

import graphkiln
from graphkiln.backends.cpu import target as cpu
from graphkiln.cli import main


def test_dumps_are_numbered_and_end_with_the_plan_even_from_a_warm_cache(way, tmp_path, monkeypatch):
    Compiled(way)(*inputs())
    torch._dynamo.reset()
    monkeypatch.setenv("GRAPHKILN_DUMP_IR", str(tmp_path))
    (tmp_path / "0007_earlier.ir").write_text("kept")
    Compiled(way)(*inputs())
    files = sorted(tmp_path.glob("0*"))
    assert [int(each.name[:4]) for each in files] == list(range(7, 7 + len(files))) and files[0].read_text() == "kept"
    names, texts = [each.name[5:] for each in files], [each.read_text() for each in files]
    assert names[1] == "input.ir" and "simplify.ir" in names and "widen_half_precision.ir" not in names
    assert names[-4:] == ["fuse.ir", "final_graph.ir", "order.txt", "memory.txt"]
    assert f"{line('tanh')} in layers.0/tanh" in texts[1] and line("tanh") in texts[-2] and "arena0" in texts[-1]
    assert all(each.stem in "".join(texts) for each in (tmp_path / "kernels").iterdir())
    assert "session" in way or "layers.1.fc.weight: float32[8, 8]" in texts[names.index("memory.txt")]


def test_a_kernel_runs_on_its_own_on_given_operands(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GRAPHKILN_DUMP_IR", str(tmp_path))
    x = torch.randn(8, 16)
    torch.compile(lambda x: x[2:].exp().sum(1), backend="graphkiln", dynamic=True)(x)
    (kernel,) = (tmp_path / "kernels").iterdir()
    np.save(tmp_path / "x.npy", x.numpy())
    main(["kernel", str(kernel), str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npy")])
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), x[2:].exp().sum(1), rtol=1e-5)
    assert "rounding" in capsys.readouterr().out
    np.save(tmp_path / "x.npy", x[1:].numpy())
    for arguments, code in (([kernel, tmp_path / "x.npy"], 4), ([__file__], 3)):
        with pytest.raises(SystemExit, match=str(code)):
            main(["kernel", *map(str, arguments)])


def record_of(error):
    folder = Path(error.__notes__[-1].removeprefix("graphkiln recorded this failure in "))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    return folder, {each.name: each.read_text() for each in folder.iterdir()}


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.full((4, 2), 1234.5), freeze=False)

    def forward(self, ids):
        return (self.table(ids) * torch.tensor([6789.25, 1.0])).sum()


def test_a_failed_run_is_recorded_once_with_no_values(way):
    compiled, folders = Compiled(way, Lookup(), (torch.tensor([0, 1]),)), set()
    for _ in range(2):
        with pytest.raises(IndexError) as caught:
            compiled(torch.tensor([1, 987654321]))
        folder, files = record_of(caught.value)
        folders.add(folder)
    assert caught.value.__notes__[0] == f"at {__file__}:{Lookup.forward.__code__.co_firstlineno + 1} in table/embedding"
    assert len(folders) == 1
    assert files.keys() == {"error.txt", "graph.ir", "final_graph.ir", "order.txt", "memory.txt", "addresses.txt"}
    assert "ids" in files["addresses.txt"] or "args[0]" in files["addresses.txt"] or way == "session-triton"
    assert not any(value in text for value in ("1234.5", "6789.25", "987654321") for text in files.values())


def test_a_failed_compilation_is_recorded_and_old_records_go(tmp_path, monkeypatch):
    def merge_sums(graph):
        raise KeyError("a secret")

    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "merge_sums", merge_sums)
    for number in range(20):
        (tmp_path / "failures" / f"old{number}").mkdir(parents=True)
    with pytest.raises(KeyError) as caught:
        Compiled("step")(*inputs())
    _, files = record_of(caught.value)
    assert files["latest_graph.ir"].startswith("# After simplify") and line("log") in files["graph.ir"]
    assert "in merge_sums" in files["error.txt"] and len(list((tmp_path / "failures").iterdir())) == 16


def test_calls_show_in_the_timeline_and_in_torchs_profiler(way, tmp_path):
    compiled = Compiled(way)
    with graphkiln.profile(tmp_path / "trace.json"):
        compiled(*inputs()), compiled(*inputs())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls, kernels = ([each for each in events if each["cat"] == kind] for kind in ("call", "kernel"))
    assert len(kernels) == 2 * len(graphkiln.explain(compiled.target).kernels)
    for kernel in kernels:
        assert any(x["ts"] <= kernel["ts"] <= kernel["ts"] + kernel["dur"] <= x["ts"] + x["dur"] for x in calls)
    assert any(line("tanh") in each["args"]["sources"] and "tanh" in each["name"] for each in kernels)
    with torch.profiler.profile() as profiler:
        compiled(*inputs())
    assert 2 * sum(each.name.startswith("graphkiln: ") for each in profiler.events()) == len(calls)


def test_the_timeline_has_each_trip_of_a_loop_and_host_ops(tmp_path):
    def function(x):
        _, y = torch.while_loop(lambda n, y: n < 5, lambda n, y: (n + 1, y.sin()), (torch.tensor(0), x))
        return y.mode().values

    with graphkiln.profile(tmp_path / "trace.json"):
        torch.compile(function, backend="graphkiln")(torch.randn(50))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum("sin" in each["name"] for each in events if each["cat"] == "kernel") == 5
    assert {("host", "aten.mode.default"), ("compile", "simplify")} <= {(x["cat"], x["name"]) for x in events}
