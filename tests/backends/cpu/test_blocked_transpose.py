"""Large transposes, which go square by square."""

import pytest
from differential import check, state, tensor

from graphkiln.ir import DType, ops
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=600)


@pytest.mark.parametrize(
    ("shape", "order"), [((515, 133), [1, 0]), ((2, 520, 256), [0, 2, 1]), ((3, 19, 30, 17), [0, 3, 2, 1])]
)
@pytest.mark.parametrize("dtype", [DType.F32, DType.U8])
def test_a_transpose_beside_an_operand_in_order(shape, order, dtype):
    x, y = tensor(*shape, dtype=dtype), tensor(*(shape[axis] for axis in order), dtype=dtype)
    check([x, y], [ops.transpose(x, order) + y, ops.transpose(x, order) < y])


def test_a_square_of_any_size_turns_in_place():
    square, effects = state(N, N), ops.Effects()
    effects.assign(square, ops.transpose(effects.load(square), [1, 0]) * 2)
    check([square], [], effects, sizes=[{"n": n} for n in (0, 1, 33, 300)])
