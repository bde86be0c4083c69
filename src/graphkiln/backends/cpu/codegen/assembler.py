"""LLVM IR text to object code."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from graphkiln.backends.cpu.host import Cpu
from graphkiln.compat.system import hold_during_fork

_parallel_build = threading.RLock()
_idle_machines: dict[Cpu, list[llvm.TargetMachine]] = {}

# A fork waits until no thread is inside LLVM, or the child would inherit locks that nobody releases.
hold_during_fork(ffi.lib._lock._lock)
hold_during_fork(_parallel_build)


def assemble(text: str, cpu: Cpu) -> bytes:
    """Raises RuntimeError if the text is not valid IR."""
    return _assemble(text, cpu, llvm.TargetMachine.emit_object)


def assemble_all(texts: Sequence[str], cpu: Cpu, threads: int) -> list[bytes]:
    """Gives what `assemble` gives for each text, using up to `threads` threads."""
    if min(threads, len(texts)) <= 1:
        return [assemble(text, cpu) for text in texts]
    _initialize()
    with _parallel_build, ThreadPoolExecutor(threads, "graphkiln-assembler") as executor:
        return list(executor.map(lambda text: _assemble(text, cpu, _emit_unlocked), texts))


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def _leased_machine(cpu: Cpu) -> Iterator[llvm.TargetMachine]:
    """A new one spends a tenth of a small kernel's build on its tables."""
    _initialize()
    idle = _idle_machines.setdefault(cpu, [])
    try:
        machine = idle.pop()
    except IndexError:
        target = llvm.Target.from_triple(cpu.triple)
        machine = target.create_target_machine(cpu.name, cpu.features, 2, reloc="pic", codemodel="small")
    yield machine
    idle.append(machine)


def _assemble(text: str, cpu: Cpu, emit: Callable[[llvm.TargetMachine, llvm.ModuleRef], bytes]) -> bytes:
    with (
        _leased_machine(cpu) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        _clean_up(module, machine)
        return emit(machine, module)


def _clean_up(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The generators write vector code themselves, so only the cheapest passes run."""
    with (
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


def _emit_unlocked(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`machine.emit_object`, outside the one lock that llvmlite holds around every call.

    LLVM lets threads work at once if they share no context and no target machine, and builds share neither.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
