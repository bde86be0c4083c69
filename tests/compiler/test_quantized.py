"""Integer products, against NumPy."""

import numpy as np
import pytest
from differential import check, tensor

from graphkiln.ir import DType
from graphkiln.ir.library.quantized import integer_matmul


def extreme_array(rng, node):
    """Mostly the ends of the range, where a sum of two products overflows 16 bits."""
    choices = [node.dtype.lowest, node.dtype.highest, node.dtype.highest, 3]
    return np.asarray(rng.choice(choices, node.shape), node.dtype.numpy)


@pytest.mark.parametrize("left", [DType.U8, DType.I8])
@pytest.mark.parametrize("right", [DType.U8, DType.I8])
def test_products_are_exact(left, right):
    nodes = tensor(2, 7, 45, dtype=left), tensor(45, 19, dtype=right), tensor(dtype=left), tensor(19, dtype=right)
    rng = np.random.default_rng(0)
    check(nodes, [integer_matmul(*nodes)], arrays=[extreme_array(rng, each) for each in nodes])
