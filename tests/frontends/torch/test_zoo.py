"""A seeded slice of `make zoo`, and proof that its comparison can fail."""

from types import SimpleNamespace

import pytest
import torch

from conformance.comparing import Mismatch
from conformance.verdicts import COMPILED, FALLBACK, Verdict
from conformance.zoo.running import Case, compare, judge
from conformance.zoo.table import page
from conformance.zoo.tasks import SIZES


@pytest.mark.parametrize("model_type, task", [("mixtral", "causal"), ("hubert", "ctc")])
def test_an_architecture_trains_as_one_program(model_type, task):
    assert judge(Case(model_type, task, "train", SIZES[:1], seed=0)) == Verdict(COMPILED)


def test_the_comparison_finds_a_wrong_gradient():
    eager = {"the gradient of a": torch.ones(9), "the gradient of b": torch.full((9,), 0.1)}
    compare({name: x * 1.0001 for name, x in eager.items()}, eager, lambda: eager)
    with pytest.raises(Mismatch, match="gradient of b"):
        compare(eager | {"the gradient of b": torch.full((9,), 0.101)}, eager, lambda: eager)


def test_the_page_counts_verdicts_by_cause():
    verdicts = {("a", "ctc", "train"): Verdict(COMPILED), ("b", "ctc", "train"): Verdict(FALLBACK, "why (at x.py:1)")}
    text = page(verdicts, SimpleNamespace(one_in=1, seed=0, calls=1, routes=["train"]))
    assert "| all | 2 | 1 (50.0%) | 1 | 0 |" in text and "| `why` | `b` |" in text
