"""Each kind of kernel, against the interpreter."""

from dataclasses import replace

import pytest
from differential import CPUS, check, tensor

from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir import DType, ops
from graphkiln.ir.library.spatial.convolution import (
    Geometry,
    convolution,
    convolution_transposed,
    convolution_weight_gradient,
)
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=32)
LENGTHS = [{"n": n} for n in (0, 1, 7, 8, 9, 33, 300)]


def softmax(x):
    shifted = ops.elementwise("exp", x - ops.reduce("max", x, [-1], keep_axes=True))
    return shifted / ops.reduce("add", shifted, [-1], keep_axes=True)


@pytest.mark.parametrize("dtype", DType)
def test_maps_and_broadcasts_in_every_dtype(dtype):
    x, row, column = tensor(5, N, dtype=dtype), tensor(N, dtype=dtype), tensor(5, 1, dtype=dtype)
    program = check([x, row, column], [ops.select(x < row, x * column, x + row)], sizes=LENGTHS)
    assert len(program.kernels) == 1


@pytest.mark.parametrize("length", [1, 3, 8, 31, 5000])
def test_views_fold_into_one_kernel(length):
    x = tensor(4, 6, length)
    turned = ops.narrow(ops.transpose(x, [2, 0, 1]), 2, 5, 3, -2)
    padded = ops.pad(ops.reshape(turned, (length, 12)), (1, 2), (0, -1), 7)
    assert len(check([x], [padded * 2]).kernels) == 1


def test_concat_place_and_iota():
    a, b = tensor(3, N), tensor(3, 5)
    joined = ops.concat([a, b, a], 1)
    spread = ops.place(ops.constant(0, DType.F32, (6, 2 * N + 1)), a, (1, 1), (2, 2))
    check([a, b], [joined + ops.cast(ops.iota(joined.shape, 1), DType.F32), spread], sizes=LENGTHS)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("combiner", ["add", "max"])
def test_reductions(axes, combiner):
    x, large = tensor(3, N, 10), tensor(150, 21, 19)
    check([x, large], [ops.reduce(combiner, each, axes) for each in (x, large)], sizes=LENGTHS)


def test_long_sums_split():
    x, y = tensor(100_003), tensor(20_000, 3)
    check([x, y], [ops.reduce("add", x * x, [0]), ops.reduce("add", y, [0])])


def test_softmax_is_stitched_into_one_kernel():
    x = tensor(6, N)
    assert len(check([x], [softmax(x * 3)], sizes=LENGTHS).kernels) == 1


def test_row_and_column_sums_share_a_pass():
    x = tensor(200, 24)
    centred = x - ops.reduce("add", x, [1], keep_axes=True)
    assert len(check([x], [centred, ops.reduce("add", centred * x, [0])]).kernels) == 2


@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn", "mk,kn->nm"])
@pytest.mark.parametrize("sizes", [(1, 9, 40), (13, 10, 7), (64, 96, 64), (101, 300, 790), (50, 2, 33), (9, 20, 4100)])
@pytest.mark.parametrize("cpu", CPUS, ids=["host", "avx512", "neon"])
def test_contractions(equation, sizes, cpu):
    extents = dict(zip("mnk", sizes, strict=True))
    a, b = (tensor(*map(extents.get, term)) for term in equation[:5].split(","))
    check([a, b], [ops.contract(equation, a, b)], cpu=cpu)


@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn"])
@pytest.mark.parametrize("varying", "mnk")
def test_contractions_with_a_symbolic_size(equation, varying):
    extents = {"m": 20, "n": 24, "k": 17, varying: N}
    a, b = (tensor(*map(extents.get, term)) for term in equation[:5].split(","))
    check([a, b], [ops.contract(equation, a, b)], sizes=LENGTHS)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F64, DType.I32])
def test_contractions_in_other_dtypes(dtype):
    a, b, c = tensor(19, 45, dtype=dtype), tensor(21, 45, dtype=dtype), tensor(19, 30, dtype=dtype)
    check([a, b, c], [ops.contract("mk,nk->mn", a, b), ops.contract("km,kn->mn", a, c)])


def test_bias_activation_and_statistics_are_an_epilogue():
    a, b, bias = tensor(300, 40), tensor(50, 40), tensor(50)
    y = ops.elementwise("tanh", ops.contract("mk,nk->mn", a, b) + bias)
    assert len(check([a, b, bias], [y, ops.reduce("add", y, [0])]).kernels) == 2


@pytest.mark.cpu_only
def test_attention_scores_never_reach_the_arena():
    q, k, v = (tensor(2, N, 3, 16) for _ in range(3))
    weights = softmax(ops.contract("bshd,bthd->bhst", q, k) * 0.25)
    result = ops.transpose(ops.contract("bhst,bthd->bhsd", weights, v), [0, 2, 1, 3])
    bound = check([q, k, v], [result], sizes=LENGTHS)
    assert bound.arena_bytes == 4 * 2 * bound.sizes["n"] * 3 * 16  # the result's chunks


def test_gather_clamps_its_indices():
    table, ids = tensor(5, 20), tensor(N, 1, dtype=DType.I64)
    rows, columns = (
        ops.gather(table, [ids - 1, 1], (N, 20)),
        ops.gather(table, [0, ops.reshape(ids, (N,))], (5, N)),
    )
    check([table, ids], [rows, columns], sizes=LENGTHS)


@pytest.mark.parametrize("width", [1, 3, 40])
def test_scatter_sums_duplicates_and_drops_strays(width):
    values, targets = tensor(N, width), tensor(N, dtype=DType.I64)
    check([values, targets], [ops.scatter_reduce("add", values, targets - 1, 5) * 2], sizes=LENGTHS)


@pytest.mark.parametrize("axis", [0, 1])
def test_scans(axis):
    x = tensor(5, N)
    check([x], [ops.scan("add", x, axis), ops.scan("max", x, axis)], sizes=LENGTHS)


def test_random_bits_match_the_reference():
    seed = tensor(dtype=DType.I64)
    draws = [
        ops.random_bits(seed, (3, N), 0),
        ops.random_bits(seed, (3, N), 1),
        ops.random_bits(seed, (70,), 2),
    ]
    check([seed], draws, sizes=LENGTHS)


@pytest.mark.skipif(not host_cpu().is_x86, reason="names an x86 CPU")
@pytest.mark.cpu_only
def test_the_oldest_x86_runs_the_same_kernels():
    a, b = tensor(30, N), tensor(21, N)
    plain = replace(host_cpu(), name="x86-64", features="")
    check([a, b], [softmax(ops.contract("mk,nk->mn", a, b))], sizes=LENGTHS, cpu=plain)


@pytest.mark.parametrize("cpu", CPUS, ids=["host", "avx512", "neon"])
@pytest.mark.parametrize(("channels", "outputs", "stride"), [(3, 20, 2), (20, 70, 1), (96, 32, 2), (64, 48, 1)])
def test_convolutions_in_each_cpus_tile_shapes(channels, outputs, stride, cpu):
    geometry, side = Geometry((stride,) * 2, (1, 1), (1, 1), 1), 14 // stride
    x, weight, dy = tensor(4, 14, 14, channels), tensor(outputs, channels, 3, 3), tensor(4, side, side, outputs)
    results = [
        channels_last(convolution(channels_first(x), weight, geometry, (side, side))),
        channels_last(convolution_transposed(channels_first(dy), weight, geometry, (14, 14))),
        convolution_weight_gradient(channels_first(x), channels_first(dy), geometry, weight.shape),
    ]
    check([x, weight, dy], results, cpu=cpu)


@pytest.mark.parametrize("widths", [(32, 64), (16, 8, 40), (32, 5, 32)])
@pytest.mark.parametrize("fill", [0.0, -0.0, 3.0])
def test_parts_and_padding_that_end_between_vectors(widths, fill):
    parts = [tensor(N, width) for width in widths]
    padded = ops.pad(parts[0], (1, 32), (0, 64), fill)
    check(parts, [ops.concat(parts, 1) * 2, 1 / padded], sizes=LENGTHS[:3])
