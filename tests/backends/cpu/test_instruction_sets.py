"""Tails of loops on each instruction set: no store passes its last element, and no load its buffer."""

import ctypes
import os
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from fuzzing.guard_pages import POISON, guarded_bytes
from graphkiln.backends.cpu.codegen import assembler, casts
from graphkiln.backends.cpu.codegen.access import Address
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.codegen.lowering import lower
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.host import INSTRUCTION_SETS, Cpu, host_cpu
from graphkiln.ir import DType
from graphkiln.ir.symbolic import Symbol, of_atom
from graphkiln.tile.program import Buffer, Load, Loop, Program, Reduction, Store

llvm.set_option("graphkiln", "-x86-asm-syntax=intel")  # It names each width, but only if set before any compilation.
HOST = host_cpu()
RUNNABLE = {"host": HOST} | {name: HOST.limited_to(name) for name in INSTRUCTION_SETS if HOST.runs(name)}
# Each width is stored from each wider one, from itself and from a narrower one.
CASTS = [
    ("float32", "bfloat16"), ("float32", "float16"), ("float32", "uint8"), ("float32", "bool"), ("int32", "int16"),
    ("int64", "int32"), ("int64", "int16"), ("int64", "int8"), ("int16", "int8"), ("float64", "float32"),
    ("uint8", "uint8"), ("bfloat16", "float32"), ("float32", "float32"), ("bool", "int64"), ("float64", "float64"),
]  # fmt: skip
if os.environ.get("GRAPHKILN_SWEEP"):
    CASTS = [(source.value, target.value) for source in DType for target in DType]
ROW = 400  # elements from one loop's output to the next
SHORT = range(1, 34)
# A loop that carries a sum takes up to four registers at a time, which LLVM splits together with their mask.
LONG = range(257, 320) if os.environ.get("GRAPHKILN_SWEEP") else (257, 265, 273, 289, 305)


def tail_program(source, target, lengths, stride):
    """One loop for each length, which casts the last elements of the input into a row of the output."""
    program = Program()
    given, made, largest = Buffer(source, 2 * ROW, 0), Buffer(target, ROW * len(lengths), 1), Buffer(source, 999, 2)
    for row, length in enumerate(lengths):
        over = program.range(length, tiled=True)
        value = Load(given, 2 * ROW - 1 + (over.index + 1 - length) * stride)
        store = Store(made, row * ROW + 1 + over.index * stride, value.cast(target))
        carried = [Reduction("max", value.cast(source.widened), over)] if length in LONG else []
        program.add(Loop(over, [store], carried))
        for reduction in carried:
            program.add(Store(largest, row, reduction.cast(source)))
    return program


def check_tails(cpu, source, target, lengths, stride=1, sizes=()):
    symbols = [Symbol("n", hint=300)] if sizes else []
    program = tail_program(source, target, [of_atom(symbols[0])] if sizes else lengths, stride)
    library = Library({"kernel": assembler.assemble(lower(program, "kernel", cpu, 3, symbols), cpu)})
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(library.address("kernel"))
    given, largest = guarded_bytes(2 * ROW * source.itemsize).view(source.numpy), np.empty(999, source.numpy)
    given[:] = np.random.default_rng(0).integers(0, 3, len(given))
    for wanted in [[size] for size in sizes] or [lengths]:
        made = np.full((len(wanted), ROW * target.itemsize), POISON, np.uint8)
        expected = made.copy()
        for row, length in zip(expected.view(target.numpy), wanted, strict=True):
            row[1::stride][:length] = given[::-stride][:length][::-1]
        addresses = [array.ctypes.data for array in (given, made, largest)]
        arguments = np.array([*addresses, *wanted[: len(symbols)], 0, 0], np.int64)
        kernel(arguments.ctypes.data, 0, 1)
        assert not [length for length, a, b in zip(wanted, made, expected, strict=True) if (a != b).any()]


@pytest.mark.parametrize(("source", "target"), CASTS)
@pytest.mark.parametrize("instruction_set", RUNNABLE)
def test_every_tail_stays_within_its_elements(instruction_set, source, target):
    cpu, source, target = RUNNABLE[instruction_set], DType(source), DType(target)
    check_tails(cpu, source, target, [*SHORT[: 2 * cpu.lanes(DType.F32) + 1], *LONG])
    check_tails(cpu, source, target, [1, 3, 5, 9, 17], stride=3)
    check_tails(cpu, source, target, [], sizes=range(66))


WIDTHS = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32, "zmmword": 64}
# The bytes that one bit of the mask covers in memory.
MASKED = {
    r"vmovdqu8|vpmov[wdq]b|vpmov[sz]xb[wdq]": 1,
    r"vmovdqu16|vpmov[dq]w|vpmov[sz]xw[dq]|vcvtps2ph": 2,
    r"vmovdqu32|vmovups|vpmovqd|vpmov[sz]xdq|vcvttps2u?qq|vmaskmovps|vpmaskmovd|vmovss": 4,
    r"vmovdqu64|vmovupd|vmaskmovpd|vpmaskmovq|vmovsd": 8,
}


def assembly_of_tails(cpu, source, target, lanes):
    """One function for each tail, which reads through `rdi` and writes through `rsi`."""
    declarations, bodies = {}, []
    for count in range(1, lanes):
        function = LlvmFunction(f"tail{count}", cpu)
        given, made = function.pointer_parameter(), function.pointer_parameter()
        mask = function.vector([lane < count for lane in range(lanes)], DType.BOOL)
        Address(made, target, lanes).store(casts.cast(Address(given, source, lanes).load(mask), target), mask, count)
        head, body = function.module_text().split("define ")
        declarations |= dict.fromkeys(head.splitlines())
        bodies.append(f"define {body}")
    text = assembler._assemble("\n".join([*declarations, *bodies]), cpu, llvm.TargetMachine.emit_assembly)
    return re.findall(r"^tail(\d+):(.*?)^\.Lfunc_end", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("source", "target"), CASTS)
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_the_assembly_of_every_tail_touches_only_its_elements(instruction_set, source, target):
    """This needs no CPU that has the instructions."""
    cpu = Cpu("x86_64-unknown-linux-gnu", *INSTRUCTION_SETS[instruction_set])
    dtypes = {"rdi": DType(source), "rsi": DType(target)}
    lanes = cpu.lanes(DType.F32) * (2 if os.environ.get("GRAPHKILN_SWEEP") else 1)
    tails = assembly_of_tails(cpu, *dtypes.values(), lanes)
    assert len(tails) == lanes - 1
    for count, text in tails:
        pattern = r"^\s*(\w+)\s(?:.*\s)?(\w+) ptr \[(rdi|rsi)(?: \+ (\d+))?\].*$"
        accesses = list(re.finditer(pattern, text, re.MULTILINE))
        assert {access[3] for access in accesses} == set(dtypes), text
        for access in accesses:
            line, mnemonic, width, pointer, offset = access[0], *access.groups(0)
            itemsize = dtypes[pointer].itemsize
            if "{k" in line or "maskmov" in mnemonic:
                assert [size for names, size in MASKED.items() if re.fullmatch(names, mnemonic)] == [itemsize], line
            else:
                assert int(offset) + WIDTHS[width] <= int(count) * itemsize, f"a tail of {count}: {line}"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint8, torch.int16])
def test_a_write_in_place_spares_the_next_element(dtype):
    memory = torch.ones(34, dtype=dtype)
    torch.compile(lambda x: x.mul_(2), backend="graphkiln")(memory[:33])
    assert memory.tolist() == [2] * 33 + [1]


def test_rows_with_a_tail_of_one_spare_each_other():
    x, row = torch.ones(197, 769, dtype=torch.bfloat16), torch.ones(769, dtype=torch.bfloat16)
    assert torch.equal(torch.compile(lambda x, row: x * row, backend="graphkiln")(x, row), x)
