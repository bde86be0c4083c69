import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, both_routes, randn

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -3.5, math.inf, -math.inf, math.nan, 1e-20]


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_functions(dtype):
    def functions(x, y):
        positive = y.abs()
        unary = [torch.neg, torch.exp, torch.expm1, torch.tanh, torch.erf, torch.sin, torch.cos, torch.tan, torch.atan,
                 torch.floor, torch.ceil, torch.trunc, torch.round, torch.sign, torch.reciprocal, torch.exp2,
                 torch.sigmoid, F.relu, F.silu, F.logsigmoid, F.hardtanh]  # fmt: skip
        of_positive = [torch.sqrt, torch.rsqrt, torch.log, torch.log1p, torch.log2, torch.log10]
        binary = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.atan2, torch.fmod]
        return (
            [each(x) for each in unary],
            [each(positive) for each in of_positive],
            [each(x, y) for each in binary],
            [x * 0.3, x / 0.3, x + 0.5, 2 - x, x**2, positive**0.5, positive**x, x.clamp(-0.3, 0.7)],
        )

    assert_matches_eager(functions, lambda: (torch.randn(3, 17).to(dtype), torch.randn(17).to(dtype)))


@both_routes
def test_gradients_of_activations(route):
    def activations(x, y):
        functions = [F.gelu, F.silu, F.relu, torch.tanh, torch.sigmoid, F.softplus, F.elu, F.leaky_relu, F.mish]
        return [each(x) for each in functions], F.gelu(x, approximate="tanh"), x * y, x.add(y, alpha=3), x**3

    assert_matches_eager(activations, lambda: (randn(5, 16), randn(16)), route, backward=True)


def test_special_values_follow_ieee():
    def identities(x, y):
        return (
            [x * 0, x + 0, x - x, x * 1, x / 1, 0 - x, -x, (x * x).sqrt().isinf(), x.abs(), x.relu(), x.sign()],
            [x // y, x.fmod(y), x.copysign(y), x.isnan(), x.isinf(), x.signbit(), x == y, x != y, x < y, x >= y],
            [x.clamp(-2, 2), x.maximum(y).abs(), x.fmin(y).abs(), (x % y).abs(), x.nan_to_num()],
        )

    def pairs():
        values = torch.tensor(SPECIAL)[torch.randperm(11)]
        return values.repeat(11), values.repeat_interleave(11)

    assert_matches_eager(identities, pairs, exact=True)


def test_the_largest_float_overflows_when_squared():
    assert_matches_eager(lambda x: (x * x).sqrt(), lambda: (torch.tensor([torch.finfo().max, 2.0]),), exact=True)


def test_float_floor_division_rounds_as_python_does():
    def inputs():
        return torch.tensor([1.0, -1.0, 6.0], dtype=torch.float64), torch.tensor([0.1, 0.1, -0.2], dtype=torch.float64)

    assert_matches_eager(lambda x, y: (x // y, x // 0.1, x % y), inputs, exact=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integer_arithmetic_wraps(dtype):
    def arithmetic(x, y):
        return (
            [x + y, x - y, x * y, -x, x.abs(), x.sign(), x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")],
            [x & y, x | y, x ^ y, ~x, x << 3, x >> 2, x**2, x**5, (x * 2).long(), x.clamp(3, 90), x > 5, x + 300],
        )

    def inputs():
        limits = torch.iinfo(dtype)
        divisors = torch.randint(1, 9, (33,)) * (torch.randint(0, 2, (33,)) * 2 - 1)
        return torch.randint(limits.min + 1, limits.max, (33,), dtype=dtype), divisors.to(dtype)

    assert_matches_eager(arithmetic, inputs, exact=True)


def test_the_smallest_integer_divided_by_minus_one_wraps():
    smallest = torch.iinfo(torch.int64).min
    quotient, remainder = Traced(lambda x, y: (x // y, x % y))(torch.tensor([smallest]), torch.tensor([-1]))
    assert (quotient.item(), remainder.item()) == (smallest, 0)


def test_type_promotion():
    def mixtures(flag, small, whole, half, single, double_scalar):
        return (
            [flag + flag, flag * whole, flag + 1, flag * 0.5, flag & (whole > 0), ~flag, flag.logical_xor(single)],
            [small + whole, small / 3, small == 2.5, small < whole, whole.sqrt(), whole * half, whole > single],
            [half + single, half * double_scalar, single - double_scalar, whole + double_scalar, half > 0.3],
            [torch.where(flag, whole, single), torch.where(flag, 1, 2.5), single.masked_fill(flag, -math.inf)],
        )

    def inputs():
        whole, single = torch.randint(-9, 9, (15,)), torch.randn(15)
        return single > 0, whole.to(torch.uint8), whole, single.bfloat16(), single + 1, torch.randn(()).double()

    assert_matches_eager(mixtures, inputs)


@both_routes
def test_every_cast_in_a_chain_rounds(route):
    def casts(x):
        return x.int().bool(), x.half().float(), x.bfloat16().double(), x.bool().float(), x.view(torch.int32) + 1

    assert_matches_eager(casts, lambda: (torch.cat([torch.randn(30), torch.tensor([0.5])]),), route, exact=True)


def test_tensors_made_from_numbers():
    def made(x):
        return (
            [
                torch.arange(7),
                torch.arange(2, 20, 3),
                torch.arange(1, 0, -0.125),
                torch.linspace(0, 1, 5),
                torch.eye(3),
            ],
            [torch.full((2, 3), 1.5), torch.zeros_like(x), x.new_ones(4), torch.full_like(x, 7, dtype=torch.int8)],
            [torch.tensor([[1.0, 2.0, 3.0]]) + x, torch.tensor(2) * x, x.tril(), x.triu(1)],
        )

    assert_matches_eager(made, lambda: (torch.randn(3, 3).t(),))
