"""Tries each dot instruction once against its portable model on this CPU, before any kernel relies on it."""

import ctypes
import warnings
from dataclasses import replace
from functools import cache

import numpy as np

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.contraction.dot import Dot
from graphkiln.backends.cpu.contraction.microkernels import Microkernel
from graphkiln.backends.cpu.contraction.routines import Routine, routine_text
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType
from graphkiln.ir.interpreter import Array

_STEPS = 19  # one of AMX's tiles, and part of another


def trusted(routine: Routine, cpu: Cpu) -> Routine:
    """The routine, with the portable model in place of an instruction that fails its check."""
    if not isinstance(routine, Dot) or not routine.microkernel.intrinsic:
        return routine
    if _matches_model(replace(routine.microkernel, nibbles=False), cpu):
        return routine
    return replace(routine, microkernel=routine.microkernel.modelled())


@cache
def _matches_model(microkernel: Microkernel, cpu: Cpu) -> bool:
    rng, depth = np.random.default_rng(0), _STEPS * microkernel.group

    def operand(dtype: DType, *shape: int) -> Array:
        """Whole numbers, whose sums are exact in any order."""
        return rng.integers(-128, 128, shape).astype(dtype.numpy)

    operands = (
        operand(microkernel.left, microkernel.rows, depth),
        operand(microkernel.right, depth, microkernel.columns),
    )
    if np.array_equal(_product(microkernel, cpu, *operands), _product(microkernel.modelled(), cpu, *operands)):
        return True
    warnings.warn(
        f"This CPU's {microkernel.intrinsic} gives wrong sums, so graphkiln uses slower portable code in its place.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def _product(microkernel: Microkernel, cpu: Cpu, a: Array, b: Array) -> Array:
    dot = Dot(microkernel, microkernel.rows, microkernel.vectors, packed=False, in_place=False)
    library = Library({dot.name: assemble(routine_text(dot, cpu), cpu)})
    c = np.zeros((microkernel.rows, microkernel.columns), microkernel.total.numpy)
    addresses, strides = [a.ctypes.data, b.ctypes.data, c.ctypes.data, 0, 0, 0], [a.strides[0], b.nbytes, c.strides[0]]
    arguments = [*addresses, *strides, 1, a.shape[1], 0, 0, 0, 0, microkernel.rows]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(library.address(dot.name))(*arguments)
    return c
