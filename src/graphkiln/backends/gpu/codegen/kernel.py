"""A kernel's schedule, its text, and what launching it takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from graphkiln.backends.gpu.codegen.emitter import Accumulate, Emitter, Tile
from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.symbolic import Size, Symbol
from graphkiln.tile.in_place import safe_overwrites
from graphkiln.tile.program import Program, statements_below

POINTER_ALIGNMENT = 16  # what kernels assume of every tensor whose bytes are a multiple of it
MAP_WARPS = 4  # Kernels that share a launch need the same number.


class Schedule(NamedTuple):
    """How a kernel's work is cut into tiles and spread over threads. It changes results only by rounding."""

    rows: int  # of one tile
    columns: int
    warps: int = MAP_WARPS
    stages: int = 1  # of the software pipeline that loads a loop's operands
    depth: int = 0  # of one step of a product's sum
    epilogue_columns: int = 0  # The epilogue takes a tile in slices this wide, which saves registers.
    resident: int = 0  # the blocks that should fit on one multiprocessor, which caps their registers
    is_persistent: bool = False  # Only the resident blocks are launched, and each loops over tiles.
    uses_tma: bool = False  # Hopper's tensor memory accelerator loads a product's operands.
    block: int = 0  # the rows that one block takes, tile by tile, in a kernel that sums columns

    @property
    def most_registers(self) -> int:
        return min(255, 2048 // (self.warps * max(self.resident, 1)) // 8 * 8)


@dataclass(frozen=True)
class Body:
    """The lines of a function of `unit`. Sizes are in the kernel's own symbols."""

    lines: list[str]
    units: Size
    schedule: Schedule
    overwrites: list[tuple[int, int]] = field(default_factory=list)
    accumulators: list[int] = field(default_factory=list)  # arguments that must start as zeros


def main_node(body: Graph) -> Node | None:
    """The product, attention or library call that a kernel is built around."""
    return next((node for node in body.nodes if node.op.kind is Kind.CONTRACT), None)


def body_of(program: Program, lines: list[str], schedule: Schedule) -> Body:
    additions = (statement for statement in statements_below(program.body) if isinstance(statement, Accumulate))
    accumulators = {addition.buffer.argument for addition in additions}
    overwrites = [pair for pair in safe_overwrites(program) if pair[0] not in accumulators]
    return Body(lines, program.units, schedule, overwrites, sorted(n for n in accumulators if n is not None))


def lower(program: Program, tiles: dict[Symbol, Tile], schedule: Schedule, spare_rows: int = 1) -> Body:
    emitter = Emitter(tiles, spare_rows)
    emitter.bind_scalar(program.unit, "unit")
    emitter.statements(program.body)
    return body_of(program, emitter.lines, schedule)
