"""Graphs with constant weights, against the interpreter."""

import os

import numpy as np
import pytest
from differential import CPUS, check_frozen, tensor
from random_graphs import RandomGraph

from graphkiln.compiler import frozen
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.ir import Builder, DType, Graph, ops
from graphkiln.ir.library.indexing import take
from graphkiln.ir.library.normalization import affine, standardize
from graphkiln.ir.library.spatial.convolution import Geometry, convolution
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=32)


def test_a_layer_runs_on_its_other_parameters():
    x, residual, weight, bias = tensor(N, 20), tensor(N, 30), tensor(30, 20), tensor(30)
    y = ops.contract("mk,nk->mn", x, weight) + bias + residual
    assert len(check_frozen([x, residual], [weight, bias], [y], [{"n": n} for n in (0, 1, 13)]).kernels) == 1


def test_a_weight_of_another_type_is_refused():
    x, weight = tensor(3), tensor(3)
    with pytest.raises(TypeError, match="float64"):
        FrozenProgram(Graph([x, weight], [x * weight]), {weight: np.zeros(3)})


def ops_of(program):
    return {op for kernel in program.kernels for op in kernel.ops}


def test_what_depends_only_on_weights_runs_once():
    x, a, b = tensor(N, 20), tensor(20, 30), tensor(30, 20)
    table = ops.elementwise("tanh", ops.contract("mk,kn->mn", a, b))
    scale = ops.elementwise("sin", ops.cast(ops.iota((20,)), DType.F32))
    program = check_frozen([x], [a, b], [x * scale + ops.reduce("add", table, [0])], [{"n": 5}])
    assert ops_of(program) == {"mul", "add"}


def test_outputs_that_are_constants_or_weights():
    x, weight, unused = tensor(4), tensor(3, 4), tensor(9)
    check_frozen([x], [weight, unused], [weight, weight * 2, ops.transpose(weight, [1, 0]), x])


def test_a_slice_of_symbolic_length_stays_in_the_graph():
    x, positions = tensor(N, 8), tensor(40, 8)
    last = ops.narrow(positions * 2, 0, N - 1, 1)
    check_frozen([x], [positions], [x + ops.narrow(positions, 0, 0, N) + last], [{"n": n} for n in (1, 40)])


def test_tied_half_precision_weights():
    ids, table = tensor(N, dtype=DType.I64), tensor(50, 24, dtype=DType.BF16)
    check_frozen([ids], [table], [ops.contract("mk,nk->mn", take(table, ids, 0), table)], [{"n": 3}])


@pytest.mark.parametrize("seed", range(24))
def test_random_contractions_with_packed_weights(seed):
    rng = np.random.default_rng(seed)
    equations = (
        "mk,nk->mn",
        "mk,kn->mn",
        "km,kn->mn",
        "mk,nk->nm",
        "bmk,bkn->bmn",
        "bmk,nk->bmn",
        "mbk,nkb->mn",
        "k,nk->n",
    )
    equation, dtype = equations[seed % 8], DType.F64 if seed % 5 == 0 else DType.F32
    choices = {"b": [1, 3], "m": [1, 2, 3, 16, 131, N, N], "n": [1, 5, 16, 70, 200], "k": [2, 7, 64, 801, 4100]}
    extents = {letter: sizes[rng.integers(len(sizes))] for letter, sizes in choices.items()}
    x, weight = (tensor(*map(extents.get, term), dtype=dtype) for term in equation.split("->")[0].split(","))
    sizes = [{"n": n} for n in ((0, 1, 2, 3, 4, 5, 6, 50) if extents["m"] is N else (1,))]
    check_frozen([x], [weight], [ops.contract(equation, x, weight)], sizes, cpu=CPUS[seed % 3])


def test_a_uniform_matrix_is_not_packed():
    x, row = tensor(9, 40), tensor(1, 50)
    matrices = ops.constant(2, DType.F32, (40, 50)), ops.broadcast(row, (40, 50))
    check_frozen([x], [row], [ops.contract("mk,kn->mn", x, each) for each in matrices])


def normalized_convolution(channels, outputs, taps, stride, groups):
    x, weight = tensor(N, 9, 9, channels), tensor(outputs, channels // groups, taps, taps)
    bias, mean, inverse, gain, shift = vectors = [tensor(1, outputs, 1, 1) for _ in range(5)]
    geometry, side = Geometry((stride,) * 2, (taps // 2,) * 2, (1, 1), groups), 8 // stride + 1
    y = convolution(channels_first(x), weight, geometry, (side, side)) + bias
    return x, [weight, *vectors], y, affine(standardize(y, mean, inverse), gain, shift)


@pytest.mark.parametrize("layer", [(3, 20, 3, 2, 1), (48, 50, 3, 1, 1), (16, 16, 3, 1, 16), (12, 30, 1, 1, 3)])
def test_batch_norm_merges_into_a_convolution(layer):
    x, weights, _, y = normalized_convolution(*layer)
    program = check_frozen([x], weights, [channels_last(y)], [{"n": 1}, {"n": 3}])
    assert program.kernels[-1].ops[-1] == "add"
    assert sum(kernel.ops.count("mul") for kernel in program.kernels) == (layer[4] == 16)


def test_a_convolution_that_is_also_used_unnormalised():
    x, weights, plain, y = normalized_convolution(5, 6, 3, 1, 1)
    check_frozen([x], weights, [plain, y], [{"n": 2}])


def test_an_infinite_factor_is_not_merged():
    x, weights, _, y = normalized_convolution(5, 6, 3, 1, 1)
    check_frozen([x], weights, [y], [{"n": 2}], {weights[3]: np.full((1, 6, 1, 1), np.inf, np.float32)})


def test_a_second_opening_takes_the_split_from_the_cache(monkeypatch):
    x, weight = tensor(7, 33), tensor(21, 33)
    y = ops.contract("mk,nk->mn", x, weight * 3)
    check_frozen([x], [weight], [y])
    monkeypatch.delattr(frozen, "split_constants")
    check_frozen([x], [weight], [y], values={weight: np.ones((21, 33), np.float32)})


@pytest.mark.parametrize("biased", [False, True])
def test_projections_of_one_input_merge_unless_they_have_an_activation(biased):
    x, widths = tensor(2 * N, 24), (16, 16, 5, 9)
    weights, biases = [tensor(width, 24) for width in widths], [tensor(width) for width in widths]
    products = [ops.reshape(ops.contract("mk,nk->mn", x, each), (2, N, each.shape[0])) for each in weights]
    q, k, v, gate = (y + bias if biased else y for y, bias in zip(products, biases, strict=True))
    outputs = [ops.contract("bqd,bkd->bqk", q, k), v, ops.elementwise("tanh", gate)]
    program = check_frozen([x], weights + biases, outputs, [{"n": 1}, {"n": 7}])
    assert sum(kernel.ops.count("contract") for kernel in program.kernels) == 3


@pytest.mark.parametrize("batch", [1, 7, N])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_loop_gets_its_weight_packed(batch, is_frozen):
    builder, xs, h, weight, bias = Builder(), tensor(5, batch, 20), tensor(batch, 20), tensor(20, 20), tensor(20)

    def trip(state, x):
        product = ops.contract("bi,io->bo", state, ops.transpose(weight, [1, 0]))
        following = ops.elementwise("tanh", product * 0.2 + x + bias * 2)
        return [following], [following]

    (last,), (states,) = builder.scan(trip, [h], [xs])
    inputs, weights = ([xs, h], [weight, bias]) if is_frozen else ([xs, h, weight, bias], [])
    program = check_frozen(inputs, weights, [last, states], [{"n": 3}])
    assert "contract" in ops_of(program)
    assert not any(name.startswith("transpose") for name in program.program.plan.objects)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", "15"))))
def test_random_graphs_with_some_parameters_frozen(seed):
    made = RandomGraph(seed + 5000)
    fixed = [x for x in made.parameters if x not in made.refs and isinstance(x.numel, int) and made.rng.random() < 0.8]
    inputs = [each for each in made.parameters if each not in fixed]
    check_frozen(inputs, fixed, made.outputs, [{"n": 2}, {"n": 19}], cpu=CPUS[seed % 3], effects=made.effects.tokens())
