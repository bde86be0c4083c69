"""The routines that contraction kernels call."""

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.contraction.amx import AmxWriter
from graphkiln.backends.cpu.contraction.dot import Dot, DotWriter
from graphkiln.backends.cpu.contraction.microkernels import Engine
from graphkiln.backends.cpu.contraction.transpose import Transpose
from graphkiln.backends.cpu.host import Cpu

Routine = Dot | Transpose


def routine_text(routine: Routine, cpu: Cpu) -> str:
    if isinstance(routine, Transpose):
        return routine.text(cpu)
    writer = AmxWriter if routine.microkernel.engine is Engine.AMX else DotWriter
    return writer(routine, LlvmFunction(routine.name, cpu)).text()
