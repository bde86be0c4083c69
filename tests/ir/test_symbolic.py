"""Index arithmetic against brute force."""

import itertools
import random

import pytest

from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Symbol, at_most, evaluate, maximum, minimum, of_atom, symbol

N = symbol("n", low=2)
I, J = of_atom(Symbol("i", limit=6)), of_atom(Symbol("j", limit=N))  # noqa: E741
POINTS = [{"n": n, "i": i, "j": j} for n in (2, 3, 8) for i, j in itertools.product(range(6), range(n))]


def random_expression(rng, depth):
    """An expression, and its value at each point by plain integer arithmetic."""
    if not depth:
        leaf = rng.choice([N, I, J, I, J, rng.randint(-9, 9), 4, 8])
        return leaf, [evaluate(leaf, point) for point in POINTS]
    (a, xs), (b, ys) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    divisor = rng.choice([2, 3, 4, 8, 12, N, 2 * N, N - 1, N * N])
    divisors = [evaluate(divisor, point) for point in POINTS]
    expression, function, others = rng.choice(
        [
            (a + b, int.__add__, ys),
            (a - b, int.__sub__, ys),
            (a * divisor + b, None, None),
            (a // divisor, int.__floordiv__, divisors),
            (a % divisor, int.__mod__, divisors),
            (minimum(a, b), min, ys),
            (maximum(a, b), max, ys),
        ]
    )
    if function is None:
        return expression, [x * d + y for x, d, y in zip(xs, divisors, ys, strict=True)]
    return expression, list(map(function, xs, others))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_and_proofs_agree_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(100):
        expression, values = random_expression(rng, 5)
        assert [evaluate(expression, point) for point in POINTS] == values, expression
        for bound in (0, 5):
            assert not at_most(bound, expression) or min(values) >= bound, expression
            assert not at_most(expression, bound) or max(values) <= bound, expression


def test_splitting_and_joining_an_index_cancel():
    position = of_atom(Symbol("p", limit=12 * N))
    assert flatten(unflatten(position, (3, N, 4)), (3, N, 4)) == position
    assert unflatten(flatten((I, J), (6, N)), (6, N)) == (I, J)


def test_a_symbolic_size_has_no_truth_value():
    with pytest.raises(TypeError, match="no truth value"):
        bool(N)
