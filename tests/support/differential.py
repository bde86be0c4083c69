"""Runs a graph natively and in the interpreter, and compares them."""

from dataclasses import astuple, dataclass

import numpy as np

from fuzzing.guard_pages import guarded_bytes
from graphkiln.backends.cpu.host import Cpu, host_cpu
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler import driver
from graphkiln.compiler.driver import compile_program
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.ir import DType, Graph, Ref, Tensor, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.symbolic import evaluate

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-13}
GUARD = 0xA5


def tensor(*shape, dtype=DType.F32):
    return ops.parameter("x", Tensor(dtype, shape))


def state(*shape, dtype=DType.F32):
    return ops.parameter("state", Ref(Tensor(dtype, shape)))


def tensor_of(node):
    return node.type.tensor if isinstance(node.type, Ref) else node.tensor


def random_array(rng, tensor, sizes):
    shape = [evaluate(size, sizes) for size in tensor.shape]
    if tensor.dtype.is_float:
        return np.asarray(rng.standard_normal(shape)).astype(tensor.dtype.numpy)
    return np.asarray(rng.integers(0, 2 if tensor.dtype is DType.BOOL else 7, shape)).astype(tensor.dtype.numpy)


def before_guard_page(array):
    """A copy that ends where unreadable memory begins, so that reading past it crashes."""
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class ShapedLike(Cpu):
    """This machine's instructions with another CPU's tile shapes. LLVM splits vectors that are too wide."""

    vector_bytes: int = 0
    vector_registers: int = 32


CPUS = [None, *(ShapedLike(*astuple(host_cpu())[:3], 1 << 20, (), width) for width in (64, 16))]


def on_triton():
    return driver.CpuTarget is not CpuTarget


def run_on_gpu(bound, arrays, fenced, host):
    """Launches one by one, and then as a graph. Only the last run's effects stay."""
    import torch

    def on_host(call, operands, sizes, results):
        made = [np.empty(each.shape, str(each.dtype).removeprefix("torch.")) for each in results]
        host(call, [each.cpu().numpy() for each in operands], sizes, made)
        for result, array in zip(results, made, strict=True):
            result.copy_(torch.from_numpy(array))

    memories = [torch.from_numpy(each.reshape(-1).view(np.uint8)) for each in (*arrays, *fenced)]
    copies = [each.to("cpu" if bound.program.index is None else "cuda", copy=True) for each in memories]
    addresses = [each.data_ptr() + 256 * (number >= len(arrays)) for number, each in enumerate(copies)]
    for _ in range(1 if host else 2):
        for copy, memory in zip(copies, memories, strict=True):
            copy.copy_(memory)
        bound.run(addresses, on_host)
    for copy, memory in zip(copies, memories, strict=True):
        memory.copy_(copy)


def run_natively(program, graph, arrays, sizes=None, host=None):
    """Returns the outputs. Fails if a kernel writes beside one."""
    fenced, outputs = [], []
    for node in graph.outputs:
        nbytes = evaluate(node.tensor.nbytes, sizes or {})
        fenced.append(np.full(nbytes + 512, GUARD, np.uint8))
        shape = [evaluate(size, sizes or {}) for size in node.shape]
        outputs.append(fenced[-1][256 : 256 + nbytes].view(node.dtype.numpy).reshape(shape))
    if hasattr(program, "gpu"):
        run_on_gpu(program.bind(sizes or {}), arrays, fenced, host)
    else:
        program.bind(sizes or {}).run([each.ctypes.data for each in (*arrays, *outputs)], host)
    assert all((each[:256] == GUARD).all() and (each[-256:] == GUARD).all() for each in fenced)
    return outputs


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance := TOLERANCES.get(actual.dtype.name):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def check(parameters, outputs, effects=None, sizes=({},), host=None, cpu=None, arrays=None):
    """Compares outputs and state for each binding of the sizes, and returns the program at the last."""
    graph = Graph(parameters, outputs, effects.tokens() if effects else ())
    program = compile_program(graph, None if on_triton() else cpu and CpuTarget(cpu))
    rng = np.random.default_rng(0)
    for binding in sizes:
        given = arrays or [random_array(rng, tensor_of(each), binding) for each in parameters]
        given, copies = list(map(before_guard_page, given)), [each.copy() for each in given]
        expected = interpret(graph, copies, binding, host)
        actual = run_natively(program, graph, given, binding, host)
        for ours, reference in zip(actual + given, expected + copies, strict=True):
            assert_close(ours, np.asarray(reference))
    return program.bind(sizes[-1])


def check_frozen(inputs, weights, outputs, sizes=({},), values=(), cpu=None, effects=()):
    """Compares the outputs for each binding of the sizes, and returns the program at the last."""
    graph, rng = Graph([*inputs[:1], *weights, *inputs[1:]], outputs, effects), np.random.default_rng(0)
    values = {each: random_array(rng, each.tensor, {}) for each in weights} | dict(values)
    fixed = {each: before_guard_page(values[each]) for each in weights}
    for array in fixed.values():
        array.flags.writeable = False
    program = FrozenProgram(graph, fixed, cpu and CpuTarget(cpu))
    for binding in sizes:
        given = {each: random_array(rng, tensor_of(each), binding) for each in inputs} | values
        expected = interpret(graph, [given[each].copy() for each in graph.parameters], binding)
        actual = run_natively(program, graph, [before_guard_page(given[each]) for each in inputs], binding)
        for ours, reference in zip(actual, expected, strict=True):
            assert_close(ours, np.asarray(reference))
    return program.bind(sizes[-1])
