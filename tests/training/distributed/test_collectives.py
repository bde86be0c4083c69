import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from ranks import on_ranks
from replicas import Replica, classify
from torch.testing import assert_close

import graphkiln
from graphkiln.compiler.driver import compile_program
from graphkiln.frontends.torch.tracing.host import run_host_op
from graphkiln.ir import DType, Graph, Ref, Tensor, ops
from graphkiln.ir.graph import GraphError
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops.collectives import START, VOTE, WAIT
from graphkiln.ir.symbolic import symbol
from graphkiln.runtime.plan import HostStep, KernelStep


def backward_pass(batch, layers=6):
    """A chain of products, each with a gradient of 2 MiB that is averaged and applied."""
    effects = ops.Effects()
    group, x = ops.Group(effects, "0", 2), ops.parameter("x", Tensor(DType.F32, (batch, 1024)))
    saved = ops.parameter("saved", Tensor(DType.F32, (batch, 512)))
    square = ops.parameter("square", Tensor(DType.F32, (1024, 1024)))
    weights = [ops.parameter(f"w{n}", Ref(Tensor(DType.F32, (512, 1024)))) for n in range(layers)]
    gradients, flowing = [], x
    for _ in weights:
        gradients.append(ops.contract("bi,bo->io", saved, flowing := ops.contract("bi,io->bo", flowing, square)))
    effects.check(flowing < 1, ValueError, "a late check")
    averages = [group.all_reduce(each * 0.5) for each in gradients]
    group.vote()
    for weight, average in zip(weights, averages, strict=True):
        effects.assign(weight, effects.load(weight) - average)
    return compile_program(Graph([x, saved, square, *weights], [], effects.tokens())).plan


def calls_of(plan, kind):
    return [n for n, step in enumerate(plan.steps) if isinstance(step, HostStep) and step.call.startswith(kind)]


def test_products_store_straight_into_buckets_that_start_early_and_are_awaited_late():
    plan = backward_pass(8)
    starts, waits, (vote,) = (calls_of(plan, each) for each in (START, WAIT, VOTE))
    kernels = {n: step for n, step in enumerate(plan.steps) if isinstance(step, KernelStep)}
    products = [n for n, step in kernels.items() if "contract" in plan.codes[step.code].ops]
    assert [sum(each < start for each in products) for start in starts] == [4, 8, 12]
    assert min(waits) > products[-1] and max(waits) < vote
    for start in starts:
        (bucket,) = plan.steps[start].locations
        stores = {n: step.locations[-1] for n, step in kernels.items() if n < start}
        writers = {n: each.offset for n, each in stores.items() if each[:2] == bucket[:2]}
        assert list(writers.values()) == [0, 2 << 20] and set(writers) <= set(products)
    assert all(n < vote for n, step in kernels.items() if any(each.space == "check" for each in step.locations))
    assert all(n > vote for n, step in kernels.items() if step.writes_state)
    assert plan.typical_placement()[1].height < 1.1 * 6 * (2 << 20)  # The averages lie where the gradients did.


def test_buckets_do_not_depend_on_a_ranks_shapes():
    def buckets(plan):
        return [(plan.steps[n].call, plan.steps[n].operands) for n in calls_of(plan, START)]

    assert buckets(backward_pass(8)) == buckets(backward_pass(symbol("n", hint=4096)))


def test_only_independent_collectives_of_one_group_reduction_and_dtype_fuse():
    effects = ops.Effects()
    one, other = (ops.Group(effects, name, 2) for name in "ab")
    x, n = ops.parameter("x", Tensor(DType.F32, (3,))), ops.parameter("n", Tensor(DType.I64, ()))
    first = one.all_reduce(x)
    apart = [one.all_reduce(n), one.all_reduce(x, "max"), other.all_reduce(x)]
    fused, chained = one.all_reduce(ops.reduce("add", x, [0])), one.all_reduce(first * 2)
    plan = compile_program(Graph([x, n], [*apart, fused, chained], effects.tokens())).plan
    found = [
        (*json.loads(plan.steps[n].call[len(START) :])[2:], str(*plan.steps[n].operands)) for n in calls_of(plan, START)
    ]
    sizes = "float32[4]", "int64[1]", "float32[3]", "float32[3]", "float32[3]"
    assert found == list(zip("aaaba", ["sum", "sum", "max", "sum", "sum"], sizes, strict=True))
    with pytest.raises(GraphError, match="one entry for each rank"):
        one.reduce_scatter(x)


def every_collective(x, whole, half):
    world, ranks = dist.group.WORLD, dist.get_world_size()
    scattered = [collectives.reduce_scatter_tensor(each, "sum", 0, world) for each in (x * 2, x[:, :1])]
    gathered = [collectives.all_gather_tensor(each, axis, world) for each, axis in ((x.T + 1, 1), (x[:0], 0), (x, 0))]
    reduced = [collectives.all_reduce(each, op, world) for each in (x.sum(), whole, half) for op in ("sum", "max")]
    reduced += collectives.all_reduce_coalesced([x, x[0]], "avg", world)
    swapped = collectives.all_to_all_single(x, None, None, world)
    collectives.all_reduce(x, "min", world)  # Nothing uses it.
    chained = collectives.broadcast(collectives.all_reduce(gathered[2].cos(), "sum", world), ranks - 1, world)
    dist.all_reduce(x)
    return [each * 1 for each in (*scattered, *gathered, *reduced, swapped, chained)]


@pytest.mark.parametrize("target", [None, "triton"])
@on_ranks
def test_functional_collectives_equal_eagers(target):
    torch.manual_seed(dist.get_rank())
    options = {"strict": True, "target": target}
    compiled = torch.compile(every_collective, backend="graphkiln", fullgraph=True, options=options)
    for width in (3,) if target else (3, 17, 40):
        inputs = torch.randn(8, width), torch.randint(99, (5,)), torch.randint(9, (7,)).bfloat16()
        copies = [each.clone() for each in inputs]
        assert_close([compiled(*inputs), inputs], [every_collective(*copies), copies])


@on_ranks
def test_a_wait_for_a_collective_from_outside_is_left_to_pytorch():
    native, x = torch.ops._c10d_functional, torch.ones(1 << 20)
    compiled = torch.compile(lambda pending: native.wait_tensor(pending) + 1, backend="graphkiln")
    assert_close(compiled(native.all_reduce(x, "sum", dist.group.WORLD.group_name)), x + dist.get_world_size())
    assert "has not started" in str(graphkiln.explain(compiled).fallbacks)


class Summed(torch.nn.Module):
    def forward(self, x):
        return collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + 1


@on_ranks
def test_a_session_runs_collectives_but_cannot_save_them(tmp_path):
    session = graphkiln.export(Summed(), (x := torch.ones(3),))
    assert_close(session(x), 2 * x * dist.get_world_size() + 1)
    with pytest.raises(graphkiln.ModelError, match="all_reduce"):
        session.save(tmp_path / "model.kiln")


@on_ranks
def test_a_loss_that_gathers_its_batch_from_all_ranks():
    def loss(model, x, y):
        if model is replica.whole:
            return classify(model, x, y)
        logits, y = (collectives.all_gather_tensor(each, 0, dist.group.WORLD) for each in (model(x), y))
        return torch.nn.functional.cross_entropy(logits, y)

    replica = Replica(loss=loss)
    batches = [replica.batch(rank) for rank in range(dist.get_world_size())]
    replica.step(*batches[dist.get_rank()])
    replica.whole_step(batches)
    assert_close(replica.model.state_dict(), replica.whole.state_dict())


@on_ranks
def test_the_interpreter_gives_the_collectives_meaning():
    rank, ranks, effects = dist.get_rank(), dist.get_world_size(), ops.Effects()
    group, x = ops.Group(effects, dist.group.WORLD.group_name, ranks), ops.parameter("x", Tensor(DType.I64, (ranks, 2)))
    swapped = group.all_to_all(x, ops.constant(1, DType.I64, (2, ranks)), ranks)
    outputs = group.all_reduce(x), group.all_gather(x), group.reduce_scatter(x, "max"), group.broadcast(x, 1), swapped
    values = np.random.default_rng(0).integers(99, size=(ranks, ranks, 2))
    expected = values.sum(0), values, values.max(0)[rank], values[1], values[:, rank]
    assert_close(interpret(Graph([x], outputs, effects.tokens()), [values[rank]], host=run_host_op), expected)
