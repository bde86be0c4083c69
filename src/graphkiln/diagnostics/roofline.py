"""The roofline model: measures the machine's peak FLOP/s and memory bandwidth on the threads that programs use."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Variable
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.executor.table import Argument, KernelCall, Launch, Table
from graphkiln.backends.cpu.executor.workspace import SCRATCH_SLOT, Workspace
from graphkiln.backends.cpu.host import host_cpu
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compat.system import default_threads
from graphkiln.compiler.driver import compile_program
from graphkiln.ir import DType, Graph, Ref, Tensor, ops

_CHAINS = 12  # Enough to hide the latency of two FMA units, and few enough for AVX2's registers.
_ROUNDS = 5_000_000
_STREAMED_ELEMENTS = 1 << 26  # 256 MiB, which is past any cache


class Limits(NamedTuple):
    """Peak rates, from which follows the least time that a kernel can take."""

    flops: float  # each second: float32 on a CPU, and bfloat16 on a GPU
    bytes_moved: float  # read plus written, each second, by an update in place

    def seconds_for(self, flops: int, bytes_moved: int) -> float:
        return max(flops / self.flops, bytes_moved / self.bytes_moved)


def _best_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_flops() -> float:
    cpu, threads = host_cpu(), default_threads()
    function, lanes = LlvmFunction("multiply_add", cpu), cpu.lanes(DType.F32)
    scratch = function.pointer_parameter().load_pointer()
    places = [scratch.offset(chain * lanes, DType.F32) for chain in range(_CHAINS + 1)]
    factor, chains = places.pop().load(DType.F32, lanes), [Variable(place.load(DType.F32, lanes)) for place in places]
    with function.loop(0, _ROUNDS):
        for chain in chains:
            chain.set(factor.fma(factor, chain.get()))
    for place, chain in zip(places, chains, strict=True):
        place.store(chain.get())
    library = Library({function.name: assemble(function.module_text(), cpu)})
    launches = [Launch((KernelCall(library.address(function.name), (Argument(SCRATCH_SLOT),), 1),), threads, threads)]
    table, workspace = Table(launches), Workspace(0, (_CHAINS + 1) * cpu.vector_bytes, 0, threads)
    return 2 * lanes * _CHAINS * _ROUNDS * threads / _best_seconds(lambda: table.run(workspace, [], threads, print))


def _peak_bandwidth() -> float:
    state, effects = ops.parameter("state", Ref(Tensor(DType.F32, (_STREAMED_ELEMENTS,)))), ops.Effects()
    effects.assign(state, effects.load(state) + 1)
    program = compile_program(Graph([state], [], effects.tokens()), CpuTarget()).bind({})
    array = np.zeros(_STREAMED_ELEMENTS, np.float32)
    return 2 * array.nbytes / _best_seconds(lambda: program.execute([array.ctypes.data]))


@cache
def machine_limits(gpu: int | None = None) -> Limits:
    if gpu is not None:
        from graphkiln.backends.gpu.executor.peak_rates import peak_rates

        return Limits(*peak_rates(gpu))
    return Limits(peak_flops(), _peak_bandwidth())
