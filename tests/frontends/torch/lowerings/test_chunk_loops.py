"""Attention and the cross-entropy take memory linear in the length, whatever sizes came first."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, kilned, randn
from torch import nn

import graphkiln
from graphkiln.backends.cpu.executor.program import CpuProgram
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.frontends.torch.tracing import executable

pytestmark = pytest.mark.cpu_only
double = functools.partial(randn, dtype=torch.float64)


def workspace_at(bound, old, new):
    """With every size that was `old` at `new`. Nothing runs."""
    assert old in bound.sizes.values()
    return bound.program.bind(
        {name: new if size == old else size for name, size in bound.sizes.items()}
    ).workspace_bytes


def assert_linear(bound, length):
    assert workspace_at(bound, length, 32_000) < 4.2 * workspace_at(bound, length, 8_000)


def plan_for(threads, monkeypatch):
    monkeypatch.setattr(executable, "target_for", lambda device, settings: CpuTarget(threads=threads))


@pytest.fixture
def bindings(monkeypatch):
    """The bound programs, in the order in which they are made."""
    made, bind = [], CpuProgram.bind
    monkeypatch.setattr(CpuProgram, "bind", lambda *given: made.append(bind(*given)) or made[-1])
    return made


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def padded_and_biased(query, key, value):
    queries, keys = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    bias = torch.where(key[:, :1, None, :, 0].detach() > -1, (queries - keys).abs() / -64, -torch.inf)
    return F.scaled_dot_product_attention(query, key, value, bias.double(), enable_gqa=True)


@pytest.mark.parametrize("attend", [causal, padded_and_biased])
def test_attention_around_whole_chunks(attend):
    def inputs(length):
        return double(2, 4, length, 5), double(2, 2, length, 5), double(2, 2, length, 5)

    # One chunk holds up to 512 queries of that length, and two hold 724.
    (compiled,) = assert_matches_eager(attend, inputs, sizes=[20, 512, 513, 724, 725], backward=True).executables
    assert_linear(compiled.bound, 725)


def test_a_fixed_length_is_linear_too():
    def workspace(length):
        compiled, x = kilned(F.scaled_dot_product_attention, dynamic=False), double(1, 1, length, 8).detach()
        torch.testing.assert_close(compiled(x, x, x), F.scaled_dot_product_attention(x, x, x))
        return compiled_parts(compiled).executables[-1].bound.workspace_bytes

    assert workspace(96 * 96) < 3.2 * workspace(32 * 96 + 1)


def test_a_long_causal_mask_is_made_chunk_by_chunk():
    def attend(x, is_token):
        positions = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (positions <= positions[:, None]) & is_token)

    compiled, inputs = kilned(attend), (double(1, 2, 8000, 4).detach(), torch.arange(8000) % 7 < 6)
    torch.testing.assert_close(compiled(*inputs)[:, :, :2100], attend(inputs[0][:, :, :2100], inputs[1][:2100]))
    assert compiled_parts(compiled).executables[-1].bound.arena_bytes < 8000**2 / 3


def test_chunks_that_are_all_alike():
    def attend(key):
        return F.scaled_dot_product_attention(torch.ones_like(key), key, key)

    assert_matches_eager(attend, lambda: [double(1, 1, 32 * 96, 4)], backward=True)


def test_dropout_drops_the_same_scores_in_both_passes():
    compiled = kilned(functools.partial(F.scaled_dot_product_attention, dropout_p=0.5), dynamic=True)
    query, key, value = (double(1, 2, 700, 4) for _ in range(3))
    result, weights = compiled(query, key, value), torch.randn(1, 2, 700, 4, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(result, value, weights)
    torch.testing.assert_close((gradient * value).sum(), (result * weights).sum())  # It is linear in the values.


def test_the_bits_do_not_depend_on_the_threads_nor_memory_on_the_first_batch(monkeypatch):
    results = []
    for threads in (1, 8, 64):
        plan_for(threads, monkeypatch)
        parts = assert_matches_eager(
            causal, lambda batch: [double(batch, 2, 530, 4) for _ in range(3)], sizes=[5, 3], backward=True
        )
        (compiled,) = parts.executables
        torch.manual_seed(0)
        results.append(compiled([double(3, 2, 530, 4) for _ in range(3)]))
        # Scores exist for one chunk of each head, or of each thread if those are fewer.
        for batch in (2, 100):
            sizes = {name: {3: batch, 530: 8000}.get(size, size) for name, size in compiled.bound.sizes.items()}
            scores, others = min(threads, 2 * batch) * 96 * 8000 * 8, batch * 2 * 8000 * 4 * 8
            needed = compiled.bound.program.bind(sizes).workspace_bytes
            assert needed < 2.1 * scores + 8 * others + threads * 300_000
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def train_beside_eager(model, loss, batches):
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(network.parameters(), lr=0.1) for network in (model, twin))
    step = graphkiln.train_step(functools.partial(loss, model), ours, strict=True)
    for batch in batches:
        theirs.zero_grad()
        (expected := loss(twin, *batch)).backward()
        theirs.step()
        torch.testing.assert_close([step(*batch), *model.parameters()], [expected, *twin.parameters()])
    assert graphkiln.explain(step).compilations == 2


def test_an_encoder_layer_first_seen_short(bindings):
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    batches = [(torch.randn(1, length, 128),) for length in (20, 24, 601)]
    train_beside_eager(layer, lambda model, x: model(x).square().mean(), batches)
    assert workspace_at(bindings[-1], 601, 8000) < 100e6


def test_hand_written_attention_makes_its_scores_again_for_the_gradients(bindings):
    def loss(model, x):
        query, key, value = model(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return ((query @ key.mT / 4).softmax(-1) @ value).square().mean()

    train_beside_eager(nn.Linear(16, 48), loss, [(torch.randn(2, length, 16),) for length in (20, 24, 601)])
    assert_linear(bindings[-1], 601)


def test_two_cross_entropies_after_small_batches(bindings):
    def loss(heads, x, labels):
        first, second = heads[0](x), heads[1](x)
        return F.cross_entropy(first, labels) + F.cross_entropy(second, labels, ignore_index=1, label_smoothing=0.1)

    heads = nn.ModuleList(nn.Linear(16, classes) for classes in (32_000, 20_000))
    batches = [(torch.randn(rows, 16), torch.randint(9, (rows,))) for rows in (24, 40, 256, 257)]
    train_beside_eager(heads, loss, batches)
    assert workspace_at(bindings[-1], 257, 4096) < 50e6


def test_nearest_neighbours_among_a_growing_set():
    def nearest(x):
        points = x[:, :6]
        return (points @ points.T).amax(1)

    (compiled,) = assert_matches_eager(nearest, lambda rows: [double(rows, 8)], sizes=[20, 1500]).executables
    assert_linear(compiled.bound, 1500)


def test_chunk_loops_beside_control_flow_and_sizes_from_data():
    def attend(x, keep):
        x = causal(x, x, x)
        picked = torch.cond(keep.any(), lambda y: causal(y, y, y).sum(2), lambda y: y.sum(2), (x,))
        kept = x[0][:, keep]
        return picked, torch.bmm(torch.bmm(kept, x[0].mT).softmax(-1), x[0]).sum(1)

    def inputs(length):
        return double(1, 2, length, 4).detach(), torch.arange(length) % 8 > 0

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches_eager(attend, inputs, "compiled", sizes=[20, 700])


def test_a_convolution_first_seen_shorter_than_its_kernel():
    layer = nn.Conv1d(4, 4, 31, padding=15).requires_grad_(False)
    (compiled,) = assert_matches_eager(layer, lambda n: [torch.randn(3, 4, n)], "compiled", sizes=[5, 50]).executables
    assert_linear(compiled.bound, 50)
