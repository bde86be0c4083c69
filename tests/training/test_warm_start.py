"""A later process starts a step without tracing it, unless anything that the trace depends on has changed."""

import json
import os
import subprocess
import sys

import pytest
import torch
import warm_programs
from torch import nn
from twins import Twins, assert_same_bits, batch, classify

from graphkiln.compat import dynamo_guards
from graphkiln.compat.probes import IncompatibleTorchError
from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.runtime import cache

IN_SWEEP = pytest.mark.skipif(not os.environ.get("GRAPHKILN_SWEEP"), reason="it runs in `make sweep`")


@pytest.fixture(autouse=True)
def no_saved_captures():
    cache.remove(entry for entry in cache.entries() if entry.kind == "frames")


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def train(sizes, **options):
    """How many graphs Dynamo makes for a new step, and the step's twins."""
    torch.manual_seed(0)
    before, twins = graphs(), Twins(**options)
    for size in sizes:
        twins.check(*batch(size))
    return graphs() - before, twins


@pytest.mark.parametrize(
    "names",
    [
        pytest.param([*warm_programs.PROGRAMS], id="small"),
        pytest.param([*warm_programs.STOCK_PROGRAMS], id="stock", marks=IN_SWEEP),
    ],
)
def test_a_second_process_traces_only_what_has_changed(names, tmp_path):
    def process(versions):
        command = [sys.executable, warm_programs.__file__, str(tmp_path), versions, *names]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])

    (cold,), (warm, changed) = process("0"), process("01")
    assert all(cold.values())
    assert warm == dict.fromkeys(names, 0)
    assert all(changed.values())


def test_a_warm_step_gives_the_bits_and_the_report_of_a_cold_one():
    (cold_graphs, cold), (warm_graphs, warm) = train([5, 6, 7]), train([5, 6, 7])
    assert (cold_graphs, warm_graphs) == (2, 0)
    assert_same_bits(warm.state(), cold.state())
    assert [reason.why for reason in warm.report.recompiles] == [reason.why for reason in cold.report.recompiles]


def test_sizes_become_symbolic_after_a_loaded_capture_as_after_a_traced_one():
    train([5])
    count, twins = train([5, 6, 7, 8])
    assert count == 1
    assert "the size, strides, dtype or device of a tensor" in twins.report.recompiles[0].why


def test_a_capture_with_symbolic_sizes_keeps_their_conditions():
    def loss(model, x, y):
        return classify(model, x, y) * (2 if len(x) > 8 else 3)

    assert train([5, 6], loss=loss, dynamic=True)[0] == 1
    assert train([6, 7], loss=loss, dynamic=True)[0] == 0
    assert train([6, 9], loss=loss, dynamic=True)[0] == 1


CHANGES = {
    "setting": lambda model: setattr(model[1], "negative_slope", 0.5),
    "layer": lambda model: model.__setitem__(1, nn.Tanh()),
    "more layers": lambda model: model.append(nn.Tanh()),
    "hook": lambda model: model[0].register_forward_hook(lambda *given: -given[2]),
    "method": lambda model: setattr(model[1], "forward", torch.sin),
    "frozen": lambda model: model[0].bias.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_loaded_capture_checks_its_guards_at_each_call(change):
    for expected_graphs in (1, 0):
        count, twins = train([5, 5], model=nn.Sequential(nn.Linear(6, 3), nn.LeakyReLU()))
        assert count == expected_graphs
    for model in twins.models:
        change(model)
    twins.check(*batch())


def test_a_loaded_capture_notices_grad_mode_and_a_reset(monkeypatch):
    train([5])
    _, twins = train([5])
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        twins.step(*batch())
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    torch.compiler.reset()
    twins.check(*batch())


def test_a_capture_whose_trace_is_gone_is_made_again(monkeypatch):
    train([5])
    cache.remove(entry for entry in cache.entries() if entry.kind == "traces")
    monkeypatch.setattr(trace_cache, "_in_memory", {})
    assert [train([5, 5])[0], train([5, 5])[0], train([5, 5], accumulate=2)[0]] == [1, 0, 1]


def test_what_cannot_be_proved_unchanged_is_traced_again():
    factors = [2]

    @torch.compiler.assume_constant_result
    def factor():
        return factors[0]

    for factors[0] in (2, 3):
        assert train([5], loss=lambda *given: classify(*given) * factor())[0] == 1


def test_a_pytorch_without_the_needed_names_traces_each_time(monkeypatch):
    def missing(_):
        raise IncompatibleTorchError("a name is missing")

    monkeypatch.setattr(dynamo_guards, "recording", missing)
    assert [train([5])[0] for _ in range(2)] == [1, 1]
