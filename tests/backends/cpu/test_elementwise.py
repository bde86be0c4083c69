import re

import numpy as np
import pytest
import torch
from lane_kernels import (
    AVX512,
    HOST,
    NEON,
    RUNNABLE,
    SSE2,
    all_pairs,
    applying,
    assert_identical,
    build,
    random_bits,
    run,
    special_values,
)

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.elementwise import apply
from graphkiln.ir.dtypes import DType

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [dtype for dtype in DType if dtype.is_integer]
FLOATS = [DType.F32, DType.F64]
HALVES = [DType.F16, DType.BF16]
TARGETS = {"scalar": {"lanes": 1}} | {name: {"cpu": cpu} for name, cpu in RUNNABLE.items()}
on_each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)

ARITHMETIC = {
    "add": np.add,
    "mul": np.multiply,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}
EXTREMES = {"max": np.maximum, "min": np.minimum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
SIGNS = {"neg": np.negative, "abs": np.abs}
FLOAT_UNARY = SIGNS | {
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
}


def operand_pairs(dtype):
    left, right = all_pairs(special_values(dtype))
    spread = random_bits(dtype, 600, seed=1)
    if dtype.is_integer:
        spread = spread >> (np.arange(600) % dtype.bits).astype(dtype.numpy)
    return np.concatenate([left, random_bits(dtype, 600)]), np.concatenate([right, spread])


def check(references, *arrays, **target):
    for op, actual in run(applying(references), *arrays, **target).items():
        assert_identical(actual, references[op](*arrays), op)


def wrapping(function):
    """Lifts a function of Python integers to arrays."""

    def reference(left, right):
        dtype = DType(left.dtype.name)
        pairs = zip(left.tolist(), right.tolist(), strict=True)
        return np.array([dtype.scalar(function(a, b)) for a, b in pairs], left.dtype)

    return reference


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def power(base, exponent):
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


INTEGER_BINARY = {
    **ARITHMETIC,
    **EXTREMES,
    **BITWISE,
    "sub": np.subtract,
    "div": wrapping(quotient),
    "rem": wrapping(lambda a, b: a - b * quotient(a, b) if b else 0),
    "pow": wrapping(power),
    "shl": np.left_shift,
    "shr": np.right_shift,
}


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops_wrap_and_never_trap(dtype, lanes):
    left, right = operand_pairs(dtype)
    check(INTEGER_BINARY, left, right, lanes=lanes)
    check(SIGNS | {"not": np.invert}, left, lanes=lanes)


@pytest.mark.parametrize("dtype", [DType.I8, DType.U8, DType.I32, DType.I64])
def test_integer_powers_and_shifts_match_pytorch(dtype):
    functions = {"pow": torch.pow, "shl": torch.bitwise_left_shift, "shr": torch.bitwise_right_shift}
    left, right = operand_pairs(dtype)
    for op, actual in run(applying(functions), left, right).items():
        assert_identical(actual, functions[op](torch.tensor(left), torch.tensor(right)).numpy(), op)


@pytest.mark.parametrize("dtype", [DType.I8, DType.U8])
def test_every_byte_divides_rightly_in_the_widest_vector(dtype):
    pairs = all_pairs(np.arange(256, dtype=np.uint8).view(dtype.numpy))
    check({"div": INTEGER_BINARY["div"]}, *pairs, lanes=64)


@pytest.mark.parametrize("divisor", [0, -1, 7])
def test_constant_divisors(divisor):
    values = special_values(DType.I32)
    results = run(lambda x: applying(["div", "rem"])(x, x.function.constant(divisor, x.dtype)), values)
    for op, actual in results.items():
        assert_identical(actual, INTEGER_BINARY[op](values, np.full_like(values, divisor)), op)


@pytest.mark.parametrize("lanes", [1, 2, 64])
def test_booleans_are_logical(lanes):
    left, right = operand_pairs(DType.BOOL)
    check(ARITHMETIC | EXTREMES | BITWISE, left, right, lanes=lanes)
    check({"not": np.logical_not, "abs": np.abs}, left, lanes=lanes)


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_ops(dtype, target):
    left, right = operand_pairs(dtype)
    check(ARITHMETIC | {"sub": np.subtract, "div": np.divide, "rem": np.fmod}, left, right, **target)
    check(FLOAT_UNARY, left, **target)


@on_each_target
def test_float32_remainder_is_exact_beside_multiples_of_the_divisor(target):
    rng = np.random.default_rng(0)
    divisor = rng.standard_normal(20_000, np.float32)
    dividend = (divisor * np.rint(2 ** rng.uniform(0, 31, len(divisor)))).astype(np.float32)
    check({"rem": np.fmod}, dividend, divisor, **target)


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_wins_max_and_min(dtype, target):
    left, right = operand_pairs(dtype)
    for op, actual in run(applying(EXTREMES), left, right, **target).items():
        np.testing.assert_array_equal(actual, EXTREMES[op](left, right))


@pytest.mark.parametrize("bound", [0.0, np.nan])
@pytest.mark.parametrize("order", [1, -1])
def test_nan_wins_against_a_constant(bound, order):
    values = special_values(DType.F32)
    results = run(lambda x: applying(EXTREMES)(*[x, x.function.constant(bound, x.dtype)][::order]), values)
    for op, actual in results.items():
        np.testing.assert_array_equal(actual, EXTREMES[op](values, bound))


@pytest.mark.parametrize("dtype", DType)
def test_select_mixes_scalars_with_vectors(dtype):
    def body(condition, a, b):
        return {
            "vectors": apply("select", [condition, a, b]),
            "scalar condition": apply("select", [condition.lane(0), a, b]),
            "scalar values": apply("select", [condition, a.lane(0), b.lane(0)]),
        }

    condition, a, b = random_bits(DType.BOOL, 64), random_bits(dtype, 64, 1), random_bits(dtype, 64, 2)
    first = np.arange(64) // 8 * 8
    results = run(body, condition, a, b, lanes=8)
    assert_identical(results["vectors"], np.where(condition, a, b), "vectors")
    assert_identical(results["scalar condition"], np.where(condition[first], a, b), "scalar condition")
    assert_identical(results["scalar values"], np.where(condition, a[first], b[first]), "scalar values")


def test_an_op_that_a_type_lacks_is_named():
    with pytest.raises(NotImplementedError, match="'add' on float16"):
        build(applying(["add"]), [DType.F16] * 2, 8, HOST)


def to_every_dtype(value):
    return {dtype: cast(value, dtype) for dtype in DType}


def pytorch_cast(values, dtype):
    source = torch.tensor(values.view(np.uint8)).view(getattr(torch, values.dtype.name))
    return source.to(getattr(torch, dtype.value)).view(torch.uint8).numpy().view(dtype.numpy)


def cast_samples(dtype):
    if dtype.is_half:
        return np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    samples = [special_values(dtype), random_bits(dtype, 5000)]
    if dtype.is_float:
        samples.append(np.arange(-300, 300, 0.25, dtype.numpy))
        for half in HALVES:
            exact = np.sort(cast_samples(half).astype(np.float64))
            ties = ((exact[1:] + exact[:-1]) / 2).astype(dtype.numpy)
            samples += [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
        samples.append(np.array([65519.996, 65520, -(2**31), 2**31, 2**32 - 256, 2**63], dtype.numpy))
    return np.concatenate(samples)


@on_each_target
@pytest.mark.parametrize("source", DType)
def test_casts_match_pytorch(source, target):
    values = cast_samples(source)
    whole = np.trunc(values.astype(np.float64))
    for dtype, actual in run(to_every_dtype, values, **target).items():
        defined = slice(None)
        if source.is_float and dtype.is_integer:
            promised = DType.I64 if dtype is DType.U8 else dtype
            defined = (whole >= promised.lowest) & (whole < float(promised.highest + 1))
        assert_identical(actual[defined], pytorch_cast(values, dtype)[defined], dtype)


@pytest.mark.parametrize("lanes", [2, 4, 64])
@pytest.mark.parametrize("source", [DType.BOOL, DType.I64, DType.F16, DType.F64])
def test_casts_take_any_lane_count(source, lanes):
    values = cast_samples(source)
    scalars = run(to_every_dtype, values, lanes=1)
    for dtype, actual in run(to_every_dtype, values, lanes=lanes).items():
        assert_identical(actual, scalars[dtype], dtype)


@on_each_target
def test_floats_out_of_range_become_the_lowest_integer(target):
    values = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], np.float32)
    results = run(lambda x: {dtype: cast(x, dtype) for dtype in (DType.I32, DType.I64)}, values, **target)
    for dtype, actual in results.items():
        assert (actual == dtype.lowest).all()


@pytest.mark.parametrize("half", HALVES)
def test_a_round_trip_through_half_precision_rounds(half):
    values = cast_samples(DType.F32)
    actual = run(lambda x: {"back": cast(cast(x, half), DType.F32)}, values)["back"]
    assert_identical(actual, pytorch_cast(pytorch_cast(values, half), DType.F32), half)


@pytest.mark.parametrize("cpu", [SSE2, AVX512, NEON], ids=lambda cpu: cpu.name)
@pytest.mark.parametrize("dtype", DType)
def test_other_cpus_need_no_compiler_runtime(dtype, cpu):
    def body(left, right):
        results = to_every_dtype(left)
        if dtype in (DType.I8, DType.U32, DType.I64):
            results |= applying(INTEGER_BINARY)(left, right)
        if dtype in FLOATS:
            results |= applying(ARITHMETIC | EXTREMES)(left, right) | applying(FLOAT_UNARY)(left)
        return results

    for lanes in (1, cpu.lanes(DType.F32)):
        code, _ = build(body, [dtype] * 2, lanes, cpu)
        assert not re.findall(rb"\0(__[a-z]\w+)\0", code)
