"""On 64-bit ARM, real or emulated: the dot instructions are found, chosen, and right."""

from pathlib import Path

import pytest
from differential import check, check_frozen, tensor
from test_quantized import extreme_arrays

from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir import DType, ops
from graphkiln.ir.library.quantized import integer_matmul

CPUINFO = Path("/proc/cpuinfo")
pytestmark = [
    pytest.mark.skipif(not host_cpu().is_arm or not CPUINFO.exists(), reason="needs Linux on ARM"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),  # An instruction that fails its self-check warns.
]


def routines(bound):
    return " ".join(name for name in bound.program.plan.objects if name.startswith("dot_"))


def first_listed(routines_by_feature, otherwise):
    features = CPUINFO.read_text().split()
    return next((routine for feature, routine in routines_by_feature.items() if feature in features), otherwise)


def test_int8_products_use_smmla_or_sdot():
    nodes = [tensor(*shape, dtype=DType.U8) for shape in ((13, 203), (203, 37), (), (37,))]
    bound = check(nodes, [integer_matmul(*nodes)], arrays=extreme_arrays(nodes))
    assert first_listed({"i8mm": "int8_int8_pairs8", "asimddp": "int8_int8_vector4"}, "int16") in routines(bound)


def test_bfloat16_products_use_bfmmla():
    a, b = tensor(13, 71, dtype=DType.BF16), tensor(37, 71, dtype=DType.BF16)
    product = ops.contract("mk,nk->mn", ops.cast(a, DType.F32), ops.cast(b, DType.F32))
    for bound in check([a, b], [product]), check_frozen([a], [b], [product]):
        assert first_listed({"bf16": "bfloat16_bfloat16_pairs4"}, "dot_float32") in routines(bound)
