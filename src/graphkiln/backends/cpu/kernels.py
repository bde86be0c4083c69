"""Generates the LLVM IR of one fused kernel, and estimates its cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.blocked_transpose import blocked_transpose_program
from graphkiln.backends.cpu.codegen.lowering import lower
from graphkiln.backends.cpu.contraction.generator import contraction_program
from graphkiln.backends.cpu.contraction.routines import Routine
from graphkiln.backends.cpu.gemm_blocks import BLOCK_SIZES, Gemm
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir import DType, Graph, Kind, Tensor
from graphkiln.ir.ops.reductions import BUCKET, CONTRACT, SCAN, SCATTER_IN_ORDER
from graphkiln.ir.symbolic import Size, Symbol
from graphkiln.tile.elements import loop_extent
from graphkiln.tile.in_place import safe_overwrites
from graphkiln.tile.rows import rows_program
from graphkiln.tile.scans import bucket_program, scan_program, scatter_program
from graphkiln.tile.stencils import stencil_program

_BYTES_PER_CYCLE = 16
_SERIAL = {SCAN: scan_program, BUCKET: bucket_program, SCATTER_IN_ORDER: scatter_program}


@dataclass(frozen=True)
class Source:
    """Sizes here are in the body's own symbols."""

    text: str
    routines: tuple[Routine, ...]
    units: Size
    scratch_bytes: Size
    cycles: Size
    overwrites: list[tuple[int, int]]
    blocking: Gemm | None


def generate(name: str, body: Graph, sizes: Sequence[Symbol], cpu: Cpu) -> Source:
    routines: list[Routine] = []
    gemm = None
    if contraction := next((node for node in body.nodes if node.op is CONTRACT), None):
        program, routines, gemm = contraction_program(body, contraction, cpu)
    else:
        special = _SERIAL.get(body.outputs[0].op, blocked_transpose_program)
        program = special(body) or stencil_program(body) or rows_program(body)
    buffer_count = len(body.parameters) + len(body.outputs) + bool(gemm)
    text = lower(program, name, cpu, buffer_count, [*sizes, *BLOCK_SIZES] if gemm else sizes)
    return Source(
        text,
        tuple(routines),
        program.units // (gemm.passes + 2) if gemm and gemm.pass_depth else program.units,
        program.scratch_bytes,
        program.cycles + _cycles(body, cpu),
        safe_overwrites(program),
        gemm,
    )


def _cycles(body: Graph, cpu: Cpu) -> Size:
    instructions: Size = 0
    for node in body.nodes:
        extent = node.inputs[0].numel if node.op.kind is Kind.REDUCE else loop_extent(node)
        instructions += int(node.op.cost) * extent
    moved = sum(node.type.nbytes for node in (*body.parameters, *body.outputs) if isinstance(node.type, Tensor))
    return instructions // (2 * cpu.lanes(DType.F32)) + moved // _BYTES_PER_CYCLE
