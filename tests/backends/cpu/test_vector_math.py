import ctypes
import math
from functools import lru_cache

import mpmath
import numpy as np
import pytest
import torch
from lane_kernels import (
    AVX512,
    HOST,
    NEON,
    RUNNABLE,
    all_pairs,
    applying,
    assert_identical,
    build,
    compile_loop,
    random_bits,
    run,
    special_values,
)

from graphkiln.ir.dtypes import DType

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The bounds of docs/reference/numerics.md, in units in the last place.
UNARY_BOUNDS = {
    "exp": 2.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 1.5,
    "tanh": 3,
    "erf": 3,
    "sin": 2.5,
    "cos": 2.5,
    "tan": 4,
}
BINARY_BOUNDS = {"pow": 1, "atan2": 2.5}
BOUNDS = UNARY_BOUNDS | BINARY_BOUNDS
FLOATS = [DType.F32, DType.F64]
SAMPLES_PER_RANGE = {DType.F32: 50_000, DType.F64: 1000}


def unary_samples(op, dtype, count, rng):
    info = np.finfo(dtype.numpy)
    underflow, overflow = math.log(info.smallest_subnormal), math.log(info.max)
    ranges = [(-1, 1), (0.5, 2), (-6, 6), (-25, 25)]
    samples = [random_bits(dtype, count), rng.choice([-1, 1], count) * 2 ** rng.uniform(-60, 0, count)]
    if op in ("exp", "expm1"):
        ranges += [(underflow, overflow), (underflow - 2, underflow + 40), (overflow - 1, overflow + 1)]
    if op in ("sin", "cos", "tan"):
        ranges.append((-(2**21), 2**21))
        samples.append(np.rint(2 ** rng.uniform(0, 20, count)) * (math.pi / 2))
    samples += [rng.uniform(low, high, count) for low, high in ranges]
    return [np.concatenate([special_values(dtype), *(sample.astype(dtype.numpy) for sample in samples)])]


def binary_samples(dtype, count, rng):
    pairs = [
        all_pairs(special_values(dtype)),
        (random_bits(dtype, count), random_bits(dtype, count, seed=1)),
        (random_bits(dtype, count), rng.uniform(-2, 2, count)),
        rng.uniform(-10, 10, (2, count)),
        (rng.uniform(-10, 10, count), rng.integers(-60, 60, count)),
        (rng.uniform(0.999, 1.001, count), rng.uniform(-1e5, 1e5, count)),
    ]
    return [np.concatenate([part.astype(dtype.numpy) for part in side]) for side in zip(*pairs, strict=True)]


@lru_cache(maxsize=2)
def case(op, dtype, count):
    """Operands, and the true results as a float64 plus what that lacks."""
    rng = np.random.default_rng(0)
    operands = unary_samples(op, dtype, count, rng) if op in UNARY_BOUNDS else binary_samples(dtype, count, rng)
    wide = [operand.astype(np.float64) for operand in operands]
    # NumPy has no erf, and PyTorch's log1p loses the smallest subnormal.
    nearest = torch.erf(torch.tensor(wide[0])).numpy() if op == "erf" else getattr(np, op)(*wide)
    residue = np.zeros_like(nearest)
    if dtype is DType.F64:
        function = mpmath.power if op == "pow" else getattr(mpmath, op)
        ordinary = np.all([np.isfinite(array) & (array != 0) for array in (nearest, *operands)], axis=0)
        with mpmath.workprec(80):
            for index in np.flatnonzero(ordinary):
                exact = function(*(float(operand[index]) for operand in operands))
                residue[index] = mpmath.re(exact) - float(nearest[index])
    return operands, nearest, residue


def largest_error(op, dtype, count, **target):
    """Also checks that infinities, NaNs and signs are the right ones."""
    operands, nearest, residue = case(op, dtype, count)
    actual = run(applying([op]), *operands, **target)[op]
    rounded = nearest.astype(dtype.numpy)
    exact = ~np.isfinite(rounded) | ~np.isfinite(actual) | ((nearest == 0) & (dtype is DType.F32))
    assert_identical(actual[exact], rounded[exact], op)
    assert (np.signbit(actual) == np.signbit(nearest))[~exact].all()
    info = np.finfo(dtype.numpy)
    _, exponent = np.frexp(np.maximum(abs(nearest), info.tiny))
    return (abs(actual - nearest - residue) / np.ldexp(float(info.eps), exponent - 1))[~exact].max()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", BOUNDS)
class TestErrorBounds:
    @pytest.mark.parametrize("cpu", RUNNABLE.values(), ids=RUNNABLE)
    def test_vectors(self, op, dtype, cpu):
        assert largest_error(op, dtype, SAMPLES_PER_RANGE[dtype], cpu=cpu) <= BOUNDS[op]

    def test_lane_count_changes_no_bit(self, op, dtype):
        operands, _, _ = case(op, dtype, SAMPLES_PER_RANGE[dtype])
        scalar, wide = (run(applying([op]), *operands, lanes=lanes)[op] for lanes in (1, 32))
        assert_identical(wide, scalar, op)


@pytest.mark.parametrize("cpu", RUNNABLE.values(), ids=RUNNABLE)
@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_and_limits_are_exact(dtype, cpu):
    values = np.array([0.0, -0.0, 1e30, -1e30, np.inf, -np.inf, np.nan], dtype.numpy)
    for op, actual in run(applying(["exp", "expm1", "tanh", "erf"]), values, cpu=cpu).items():
        assert_identical(actual, getattr(torch, op)(torch.tensor(values)).numpy(), op)


@pytest.mark.parametrize("cpu", RUNNABLE.values(), ids=RUNNABLE)
@pytest.mark.parametrize("dtype", FLOATS)
def test_sigmoids_never_pass_one(dtype, cpu):
    results = run(applying(["tanh", "erf"]), np.linspace(3, 25, 200_000, dtype=dtype.numpy), cpu=cpu)
    assert results["tanh"].max() == results["erf"].max() == 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_representable_powers_are_exact(dtype):
    base, exponent = all_pairs(np.arange(-7, 9, dtype=dtype.numpy))
    exponent = abs(exponent)
    expected = (base.astype(np.int64) ** exponent.astype(np.int64)).astype(dtype.numpy)
    assert_identical(run(applying(["pow"]), base, exponent)["pow"], expected, "pow")


@pytest.mark.skipif(not HOST.is_x86, reason="the status bits are those of x86")
@pytest.mark.parametrize("dtype", FLOATS)
def test_exp_of_masked_scores_never_underflows(dtype):
    libm, underflow = ctypes.CDLL(None), 0x10
    exp = compile_loop(applying(["exp"]), [dtype])
    scores = np.array([-np.inf, np.finfo(dtype.numpy).min, -1e9, -1e4, -750], dtype.numpy)
    libm.feclearexcept(underflow)
    result = exp(scores)["exp"]
    assert not libm.fetestexcept(underflow)
    assert_identical(result, np.zeros_like(scores), "exp")


@pytest.mark.parametrize("cpu", [AVX512, NEON], ids=lambda cpu: cpu.name)
@pytest.mark.parametrize("dtype", FLOATS)
def test_other_cpus_get_inline_code(dtype, cpu):
    def body(x, y):
        return applying(UNARY_BOUNDS)(x) | applying([*BINARY_BOUNDS, "rem"])(x, y)

    code, _ = build(body, [dtype] * 2, cpu.lanes(dtype), cpu)
    suffix = "f" if dtype is DType.F32 else ""
    called = {name for name in [*BOUNDS, "fmod"] if f"\0{name}{suffix}\0".encode() in code}
    assert called == {"sin", "cos", "tan", "fmod"} | ({"pow"} if dtype is DType.F64 else set())


def print_largest_errors():
    """The measured columns of docs/benchmarks/accuracy.md."""
    for op in BOUNDS:
        errors = [
            largest_error(op, dtype, 20 * count, cpu=cpu)
            for dtype, count in SAMPLES_PER_RANGE.items()
            for cpu in RUNNABLE.values()
        ]
        print(f"| `{op}` | {BOUNDS[op]} |", *(f"{error:.2f} |" for error in errors))


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        print_largest_errors()
