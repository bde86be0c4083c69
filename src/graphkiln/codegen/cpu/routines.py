"""The routines that contraction kernels call."""

from graphkiln.codegen.cpu.amx import AmxWriter
from graphkiln.codegen.cpu.dot import Dot, DotWriter
from graphkiln.codegen.cpu.emitter import Function
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.microkernels import Engine
from graphkiln.codegen.cpu.transpose import Transpose

Routine = Dot | Transpose


def routine_text(routine: Routine, cpu: Cpu) -> str:
    if isinstance(routine, Transpose):
        return routine.text(cpu)
    writer = AmxWriter if routine.microkernel.engine is Engine.AMX else DotWriter
    return writer(routine, Function(routine.name, cpu)).text()
