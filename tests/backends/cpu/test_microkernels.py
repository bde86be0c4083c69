"""Every microkernel's layouts, with its real instruction where this CPU has it and with its portable model anywhere."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from differential import check, check_frozen, tensor
from test_quantized import extreme_arrays

from graphkiln.backends.cpu.codegen import assembler
from graphkiln.backends.cpu.contraction import microkernels
from graphkiln.backends.cpu.contraction.dot import Dot
from graphkiln.backends.cpu.contraction.microkernels import DOT_INSTRUCTIONS, choose_microkernel
from graphkiln.backends.cpu.contraction.routines import routine_text
from graphkiln.backends.cpu.host import Cpu, host_cpu
from graphkiln.ir import DType, ops
from graphkiln.ir.library.quantized import integer_matmul
from graphkiln.ir.library.spatial.convolution import (
    Geometry,
    convolution,
    convolution_transposed,
    convolution_weight_gradient,
)
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.symbolic import symbol

N = symbol("n", hint=32)
HOST = host_cpu()
# Without the host's own dot instructions, operands are widened.
BFLOAT16_CPUS = {
    "host": HOST,
    "dot": replace(HOST.limited_to("avx2"), modelled=("vdpbf16ps",)),
    "amx": replace(HOST, modelled=("tdpbf16ps",)),
    "mmla": replace(HOST.limited_to("sse2"), modelled=("bfmmla",)),
    "widening": HOST.limited_to("avx2"),
}
on_each_cpu = pytest.mark.parametrize("cpu", BFLOAT16_CPUS.values(), ids=BFLOAT16_CPUS)


def half(*shape):
    return tensor(*shape, dtype=DType.BF16)


def wide(x):
    return ops.cast(x, DType.F32)


def product(equation, extents):
    """The sum stays float32, so it is held to float32's tolerance."""
    a, b = (half(*map(extents.get, term)) for term in equation.split("->")[0].split(","))
    return [a, b], [ops.contract(equation, wide(a), wide(b))]


@pytest.mark.parametrize("cpu", [HOST, HOST.limited_to("avx2")], ids=["host", "avx2"])
@pytest.mark.parametrize("extents", [{"m": 3, "k": 19, "n": N}, {"m": 8, "k": N, "n": 70}], ids=["keys", "values"])
def test_a_few_rows_read_halves_in_place(extents, cpu):
    sizes = [{"n": n} for n in (0, 1, 64, 65, 700)]
    check(*product("bmk,bkn->bmn", {"b": 2, **extents}), sizes=sizes, cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn"])
def test_bfloat16_products(equation, cpu):
    for sizes in [(13, 10, 7), (64, 96, 64), (53, 150, 1301)]:
        check(*product(equation, dict(zip("mnk", sizes, strict=True))), cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("equation", ["mk,nk->mn", "km,kn->mn"])
@pytest.mark.parametrize("varying", "mnk")
def test_bfloat16_products_with_a_symbolic_size(equation, varying, cpu):
    sizes = [{"n": n} for n in (0, 1, 2, 7, 33, 700)]
    check(*product(equation, {"m": 20, "n": 24, "k": 17, varying: N}), sizes=sizes, cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("equation", ["mk,nk->mn", "km,kn->mn"])
def test_an_odd_depth_spreads_no_infinity(equation, cpu):
    """The last word of each row is half full, and what lies beside it belongs to another row."""
    operands, results = product(equation, {"m": 8, "n": 9, "k": 5})
    arrays = [np.ones(operand.shape, DType.BF16.numpy) for operand in operands]
    for array in arrays:
        array[1, 0] = array[-1, -1] = np.inf
    check(operands, results, cpu=cpu, arrays=arrays)


@on_each_cpu
def test_skipped_zeros_hide_no_nan(cpu):
    operands, results = product("mk,kn->mn", {"m": 60, "n": 64, "k": 256})
    a, b = (np.ones(operand.shape, DType.BF16.numpy) for operand in operands)
    a[:, 32:200], a[7, 101] = 0, 1
    check(operands, results, cpu=cpu, arrays=[a, b])
    for term in (40, 41):
        spoiled = b.copy()
        spoiled[term, 3] = np.nan
        check(operands, results, cpu=cpu, arrays=[a, spoiled])


@on_each_cpu
@pytest.mark.parametrize(("channels", "outputs", "stride"), [(3, 20, 2), (21, 70, 1), (96, 32, 2), (64, 48, 1)])
def test_bfloat16_convolutions_and_their_gradients(channels, outputs, stride, cpu):
    geometry, side = Geometry((stride,) * 2, (1, 1), (1, 1), 1), 14 // stride
    given = half(5, 14, 14, channels), half(outputs, channels, 3, 3), half(5, side, side, outputs)
    x, weight, dy = channels_first(wide(given[0])), wide(given[1]), channels_first(wide(given[2]))
    results = [
        channels_last(convolution(x, weight, geometry, (side, side))),
        channels_last(convolution_transposed(dy, weight, geometry, (14, 14))),
        convolution_weight_gradient(x, dy, geometry, weight.shape),
    ]
    check(given, results, cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16])
def test_constant_weights_stay_16_bits_wide(dtype, cpu):
    x, weight = tensor(N, 71, dtype=dtype), tensor(128, 71, dtype=dtype)
    result = ops.contract("mk,nk->mn", wide(x), wide(weight))
    program = check_frozen([x], [weight], [result], [{"n": n} for n in (1, 4, 20)], cpu=cpu)
    assert sum(array.nbytes for array in program._arrays) <= 2 * 128 * 72


@pytest.mark.parametrize("name", [dot.name for dot in DOT_INSTRUCTIONS if dot.right is DType.I8])
def test_integer_layouts(name):
    nodes = [tensor(*shape, dtype=DType.U8) for shape in ((14, 803), (803, 37), (), (37,))]
    check(nodes, [integer_matmul(*nodes)], cpu=replace(HOST, modelled=(name,)), arrays=extreme_arrays(nodes))


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = "+avx2,+avx512f,+avx512bw,+avx512vl,+avx512vnni"


@pytest.mark.parametrize(
    ("cpu", "dtype", "instruction"),
    [
        (Cpu(X86, "znver4", f"{AVX512},+avx512bf16,+sse4a"), DType.BF16, "vdpbf16ps"),
        (Cpu(X86, "sapphirerapids", f"{AVX512},+amx-tile,+amx-bf16"), DType.BF16, "tdpbf16ps"),
        (Cpu(X86, "sapphirerapids", f"{AVX512},+amx-tile,+amx-int8"), DType.I8, "tdpbusd"),
        (Cpu(X86, "cooperlake", f"{AVX512},+avx512bf16"), DType.BF16, "vfmadd"),
        (Cpu(X86, "icelake-server", AVX512), DType.I8, "vpdpbusd"),
        (Cpu(X86, "alderlake", "+avx2,+avxvnni"), DType.I8, "vpdpbusd"),
        (Cpu(ARM, "neoverse-n1", "+neon,+dotprod"), DType.I8, "sdot"),
        (Cpu(ARM, "neoverse-v1", "+neon,+dotprod,+bf16"), DType.BF16, "bfmmla"),
        (Cpu(ARM, "neoverse-v1", "+neon,+dotprod,+i8mm"), DType.I8, "smmla"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_cpu_gets_its_quickest_instruction(cpu, dtype, instruction):
    microkernel = choose_microkernel(cpu, dtype, dtype, DType.F32 if dtype.is_float else DType.I32)
    text = routine_text(
        Dot(microkernel, microkernel.rows, microkernel.vectors, False, False, ragged=microkernel.group > 1), cpu
    )
    assert instruction in assembler._assemble(text, cpu, llvm.TargetMachine.emit_assembly)


@pytest.mark.skipif(not HOST.has("avx512vnni"), reason="needs another dot instruction to stand in for a faulty one")
def test_an_instruction_that_differs_from_its_model_is_not_used(monkeypatch):
    (dot,) = (dot for dot in DOT_INSTRUCTIONS if dot.name == "vpdpbusd" and dot.left is DType.U8)
    monkeypatch.setattr(microkernels, "DOT_INSTRUCTIONS", [dot._replace(intrinsic="llvm.x86.avx512.vpdpwssd.{bits}")])
    nodes = [tensor(14, 83, dtype=DType.U8), tensor(83, 37, dtype=DType.I8)]
    with pytest.warns(RuntimeWarning, match="wrong sums"):
        check(nodes, [integer_matmul(*nodes, None, None)], arrays=extreme_arrays(nodes))


def test_bytes_that_are_widened_to_floats_get_no_integer_instruction():
    a, b = tensor(9, 40, dtype=DType.I8), tensor(40, 20, dtype=DType.I8)
    check([a, b], [ops.contract("mk,kn->mn", wide(a), wide(b))], cpu=replace(HOST, modelled=("sdot",)))
