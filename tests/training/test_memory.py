"""Recomputation by default, by budget and by checkpoint, and what a step allocates."""

import gc
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins, assert_same_bits, classify

import graphkiln
from graphkiln.backends.cpu.executor import program

WIDTH, ROWS = 32, 512


class Deep(nn.Module):
    def __init__(self, checkpointed=False, rate=0.0):
        super().__init__()
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Dropout(rate), nn.Linear(128, WIDTH)
            )
            for _ in range(10)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x


def rows(count=ROWS):
    return torch.randn(count, WIDTH), torch.randint(WIDTH, (count,))


def trained(model, **options):
    twins = Twins(model, **options)
    twins.train(2, rows)
    return twins.report


def flops(report):
    return sum(kernel.flops for kernel in report.kernels)


def test_by_default_only_each_blocks_input_and_one_wide_value_are_kept():
    assert trained(Deep()).arena_bytes <= (10 * (WIDTH + 128) + 3 * 128) * ROWS * 4


def test_a_tighter_budget_recomputes_more_and_the_smallest_one_named_fits():
    default = trained(Deep())
    with pytest.raises(graphkiln.BudgetError, match="the smallest budget that fits is") as refusal:
        trained(Deep(), memory_budget=1000)
    smallest = refusal.value.smallest_bytes
    assert smallest < 0.5 * default.workspace_bytes
    budgets = [default.workspace_bytes, (default.workspace_bytes + smallest) // 2, smallest]
    reports = [trained(Deep(), memory_budget=budget) for budget in budgets]
    assert all(report.workspace_bytes <= budget for report, budget in zip(reports, budgets, strict=True))
    assert flops(default) == flops(reports[0]) < flops(reports[1]) < flops(reports[2])


def test_a_budget_holds_as_batches_grow_and_a_refused_step_changes_nothing():
    budget = trained(Deep()).workspace_bytes
    twins = Twins(Deep(), memory_budget=budget)
    for count in (ROWS // 2, ROWS // 2 + 3, 2 * ROWS):
        twins.check(*rows(count))
        assert twins.report.workspace_bytes <= budget
    before = twins.state()
    with pytest.raises(graphkiln.BudgetError):
        twins.step(*rows(40 * ROWS))
    assert_same_bits(twins.state(), before)


@pytest.mark.parametrize("budget", [0, -5, "1GB", float("nan"), float("inf"), True])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(ValueError, match="memory_budget must be"):
        Twins(memory_budget=budget)


def test_a_checkpoint_is_recomputed_with_the_same_random_numbers():
    results = []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        twins = Twins(Deep(checkpointed, rate=0.3))
        twins.step(*rows())
        results.append((twins.state(), twins.report))
    (plain_state, plain), (state, report) = results
    torch.testing.assert_close(state, plain_state)
    assert report.arena_bytes < 0.5 * plain.arena_bytes
    assert flops(report) > flops(plain)


def test_torch_compile_saves_less_for_a_checkpoint_and_gives_the_same_gradients():
    saved_bytes, gradients = [], []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        model, saved = Deep(checkpointed, rate=0.3), []
        compiled = torch.compile(model, backend="graphkiln", options={"strict": True})
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            classify(compiled, *rows()).backward()
        saved_bytes.append(sum(each.nbytes for each in saved))
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert saved_bytes[1] < 0.5 * saved_bytes[0]


def test_steady_steps_keep_nothing_and_a_dropped_step_frees_its_arena():
    twins = Twins(Deep())
    twins.train(3, rows)
    inputs, (workspace,) = rows(), map(weakref.ref, program._workspaces._idle)
    tracemalloc.start()
    for _ in range(200):
        twins.step(*inputs)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert program._workspaces._idle == [workspace()]
    del twins
    gc.collect()
    assert workspace() is None


def test_a_profile_times_every_kernel_and_leaves_results_alone():
    twins = Twins(Deep())
    twins.train(1, rows)
    assert twins.report.profile == []
    with graphkiln.profile():
        twins.train(2, rows)
    report = twins.report
    assert all(kernel.seconds > 0 for kernel in report.kernels)
    assert sum(row.calls for row in report.profile) == len(report.kernels)
    assert sum(row.flops for row in report.profile) == 10 * 3 * 2 * 2 * ROWS * WIDTH * 128
    assert "of limit" in str(report)


def test_a_budget_can_drop_attention_too():
    def encoder():
        layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0, batch_first=True)
        return nn.TransformerEncoder(layer, 10, enable_nested_tensor=False)

    def loss(model, x):
        return model(x)[:, 0, 0].mean()

    default = Twins(encoder(), loss=loss)
    default.step(torch.randn(16, 32, 64))
    tight = Twins(encoder(), loss=loss, memory_budget=0.4 * default.report.workspace_bytes)
    tight.check(torch.randn(16, 32, 64))
    assert tight.report.workspace_bytes <= 0.4 * default.report.workspace_bytes
