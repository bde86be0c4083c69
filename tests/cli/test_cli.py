"""The `graphkiln` command and the package's front door."""

import re
import subprocess
import sys

import pytest

from graphkiln.cli import main


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_demo_learns_and_compares_with_eager(capsys):
    main(["demo", "--steps", "100"])
    printed = capsys.readouterr().out
    first, last = map(float, re.search(r"from (\S+) to (\S+) in 100 steps", printed).groups())
    assert last < first / 2
    for row in ["step time", "working memory", "kernels or operators"]:
        assert all(float(each) > 0 for each in re.search(rf"{row} +([\d.]+)\D+([\d.]+)", printed).groups())


@pytest.mark.parametrize("arguments", [[], ["bake"], ["demo", "--steps", "0"]])
def test_bad_arguments_print_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: graphkiln" in capsys.readouterr().err


def test_importing_graphkiln_does_not_import_torch():
    assert run_python("import sys, graphkiln.cli; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("use", ["graphkiln.cli.main(['demo'])", "graphkiln.train_step"])
def test_a_missing_torch_is_named(use):
    finished = run_python(f"import sys; sys.modules['torch'] = None; import graphkiln.cli; {use}")
    assert finished.returncode == 1
    assert "needs PyTorch" in finished.stderr
