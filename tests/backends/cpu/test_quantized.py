"""Integer products, against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from differential import CPUS, check, check_frozen, tensor

from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.library.quantized import integer_matmul, quantized_matmul
from graphkiln.ir.library.spatial.convolution import Geometry
from graphkiln.ir.library.spatial.integer_convolution import integer_convolution
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=32)
BYTES = DType.U8, DType.I8


def extreme_arrays(nodes, seed=0):
    """Mostly the ends of the range, where a sum of two products overflows 16 bits."""
    rng = np.random.default_rng(seed)
    return [
        np.asarray(rng.choice([x.dtype.lowest, x.dtype.highest, x.dtype.highest, 3], x.shape), x.dtype.numpy)
        for x in nodes
    ]


def contractions(program):
    return sum("contract" in kernel.ops for kernel in program.kernels)


@pytest.mark.parametrize("left", BYTES)
@pytest.mark.parametrize("right", BYTES)
def test_products_are_exact(left, right):
    nodes = tensor(2, 7, 45, dtype=left), tensor(45, 19, dtype=right), tensor(dtype=left), tensor(19, dtype=right)
    assert contractions(check(nodes, [integer_matmul(*nodes)], arrays=extreme_arrays(nodes))) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_zero_points(seed):
    rng = np.random.default_rng(seed)
    m, k, n = (int(rng.choice(sizes)) for sizes in ([1, 2, 5, 13, 70], [1, 3, 64, 101, 1603], [1, 3, 16, 37, 150]))
    left, right = (BYTES[each] for each in rng.integers(0, 2, 2))
    a, b = tensor(3, m, k, dtype=left), tensor(*[3] * (seed % 2), k, n, dtype=right)
    a_zero = [None, tensor(dtype=left), tensor(3, m, 1, dtype=left)][rng.integers(3)]
    b_zero = [None, tensor(dtype=right), tensor(n, dtype=right)][rng.integers(3)]
    nodes = [each for each in (a, b, a_zero, b_zero) if each]
    check(nodes, [integer_matmul(a, b, a_zero, b_zero)], cpu=CPUS[seed % 3], arrays=extreme_arrays(nodes, seed))


@pytest.mark.parametrize("varying", "mkn")
def test_a_symbolic_size(varying):
    m, k, n = ({"m": 9, "k": 21, "n": 20, varying: N}[letter] for letter in "mkn")
    nodes = tensor(m, k, dtype=DType.U8), tensor(k, n, dtype=DType.I8), tensor(dtype=DType.U8), tensor(dtype=DType.I8)
    check(nodes, [integer_matmul(*nodes)], sizes=[{"n": each} for each in (0, 1, 2, 7, 33, 301)])


def test_constant_weights_are_packed_once_and_scaling_is_an_epilogue():
    x, zero, weight = tensor(N, 70, dtype=DType.U8), tensor(dtype=DType.U8), tensor(70, 50, dtype=DType.I8)
    y = ops.cast(integer_matmul(x, weight, zero, None), DType.F32) * 0.1
    program = check_frozen([x, zero], [weight], [y], [{"n": n} for n in (1, 4, 20)])
    assert {"contract", "mul"} <= set(program.kernels[-1].ops)
    assert not any("reduce" in kernel.ops for kernel in program.kernels)


INTEGER_CPUS = {
    "host": None,
    "avx2": host_cpu().limited_to("avx2"),
    **{name: replace(host_cpu().limited_to("avx2"), modelled=(name,)) for name in ("vpdpbusd", "sdot")},
}
MATRIX_CPUS = [replace(host_cpu(), modelled=(name,)) for name in ("tdpbusd", "smmla")]


@pytest.mark.parametrize("seed", range(18))
def test_integer_convolutions_are_exact(seed):
    rng = np.random.default_rng(seed)
    left, right = (BYTES[each] for each in rng.integers(0, 2, 2))
    groups, channels, outputs = [(1, 3, 20), (1, 64, 70), (2, 5, 9), (16, 1, 1)][seed % 4]
    taps, stride, dilation, padding = (int(rng.choice(sizes)) for sizes in ([1, 3], [1, 2], [1, 2], [0, 1, 2]))
    geometry = Geometry((stride,) * 2, (padding, 0), (dilation,) * 2, groups)
    counts = [(side - dilation * (taps - 1) - 1) // stride + 1 for side in (9 + 2 * padding, 8)]
    x, weight = (
        tensor(2, groups * channels, 9, 8, dtype=left),
        tensor(groups * outputs, channels, taps, taps, dtype=right),
    )
    zeros = tensor(dtype=left), [None, tensor(dtype=right), tensor(groups * outputs, dtype=right)][seed % 3]
    nodes = [node for node in (x, weight, *zeros) if node]
    result, arrays = integer_convolution(x, weight, *zeros, geometry, tuple(counts)), extreme_arrays(nodes, seed)
    check(nodes, [result], cpu=[*INTEGER_CPUS.values(), *MATRIX_CPUS][seed // 3], arrays=arrays)
    centred_x = torch.tensor(arrays[0].astype(float) - arrays[2])
    centred_weight = torch.tensor(arrays[1].astype(float) - (arrays[3].reshape(-1, 1, 1, 1) if zeros[1] else 0))
    expected = torch.conv2d(centred_x, centred_weight, None, stride, (padding, 0), dilation, groups)
    np.testing.assert_array_equal(interpret(Graph(nodes, [result]), arrays, {})[0], expected)


@pytest.mark.parametrize("cpu", INTEGER_CPUS.values(), ids=INTEGER_CPUS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("depth", "columns", "block"), [(90, 37, 32), (3328, 200, 128)])
def test_block_quantized_weights_are_expanded_only_in_registers(depth, columns, block, bits, cpu):
    blocks, rng = -(-depth // block), np.random.default_rng(0)
    codes = tensor(columns, blocks * block * bits // 8, dtype=DType.I8 if bits == 8 else DType.U8)
    x, scales = tensor(N if depth < 100 else 13, depth), tensor(columns, blocks, dtype=DType.BF16)
    values = {codes: rng.integers(0, 256, codes.shape).astype(codes.dtype.numpy)}
    sizes = [{"n": n} for n in (0, 1, 2, 5, 6, 45)[: 6 if depth < 100 else 1]]
    program = check_frozen([x], [codes, scales], [quantized_matmul(x, codes, scales, block) + 1], sizes, values, cpu)
    assert contractions(program) == 1 and "dequantize" not in program.kernels[-1].ops
    assert sum(array.nbytes for array in program._arrays) <= (columns + 63) * (codes.shape[1] + 2 * blocks)


@pytest.mark.parametrize("dtype", BYTES)
def test_quantized_weights_that_are_too_narrow_for_a_microkernel(dtype):
    x, codes, scales = tensor(N, 32 * (1 + (dtype is DType.U8))), tensor(2, 32, dtype=dtype), tensor(2, 1)
    check([x, codes, scales], [quantized_matmul(x, codes, scales, x.shape[1])], sizes=[{"n": 3}])
