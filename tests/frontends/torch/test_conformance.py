"""A seeded slice of `make conformance`, and proof that its comparison can fail."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from conformance.comparing import Mismatch, Seen, compare


def test_a_slice_of_the_databases(tmp_path):
    """In a process of its own, since importing them changes PyTorch's global settings."""
    results, table = tmp_path / "results.jsonl", tmp_path / "coverage.md"
    options = ["--one-in", "50", "--samples", "2", "--jobs", "1", "--results", results, "--table", table]
    run = subprocess.run(
        [sys.executable, "-m", "conformance", *options], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    counts = Counter(json.loads(line)["status"] for line in results.read_text().splitlines())
    assert counts["compiled"] >= 60
    assert "| ops | float32 |" in table.read_text()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x: x * (1 + 1e-5), "differs at"),
        (lambda x: x.index_fill(0, torch.tensor(1), torch.nan), "differs at"),
        (lambda x: x.double(), "dtype"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "distance"),
    ],
)
def test_the_comparison_finds_faults(spoil, complaint):
    x, case = torch.rand(3, 4) + 1, SimpleNamespace(way=SimpleNamespace(name="forward", one_program=False))

    def check(result):
        in_float64 = lambda nudge: Seen([x.double() * (1 - nudge)], [], [x.double()])  # noqa: E731
        compare(Seen([result], [], [x]), Seen([x.clone()], [], [x]), case, True, in_float64)

    check(torch.nextafter(x, x + 1))
    with pytest.raises(Mismatch, match=complaint):
        check(spoil(x))
