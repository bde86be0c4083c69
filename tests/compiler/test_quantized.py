"""Integer products, against the interpreter."""

import numpy as np
import pytest
from differential import CPUS, check, check_frozen, tensor

from graphkiln.ir import DType, ops
from graphkiln.ir.library.quantized import integer_matmul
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
