"""A kernel's text, and what launching it takes."""

from dataclasses import dataclass, field

from graphkiln.backends.gpu.codegen.emitter import Accumulate, Emitter, Tile
from graphkiln.ir.symbolic import Size, Symbol
from graphkiln.tile.in_place import safe_overwrites
from graphkiln.tile.program import Program, statements_below

MAP_WARPS = 4  # Kernels that share a launch need the same number.


@dataclass(frozen=True)
class Body:
    """The lines of a function of `unit`. Sizes are in the kernel's own symbols."""

    lines: list[str]
    units: Size
    warps: int = MAP_WARPS
    stages: int = 1
    overwrites: list[tuple[int, int]] = field(default_factory=list)
    accumulators: list[int] = field(default_factory=list)  # arguments that must start as zeros


def lower(program: Program, tiles: dict[Symbol, Tile], warps: int, stages: int = 1, spare_rows: int = 1) -> Body:
    emitter = Emitter(tiles, spare_rows)
    emitter.bind_scalar(program.unit, "unit")
    emitter.statements(program.body)
    additions = (statement for statement in statements_below(program.body) if isinstance(statement, Accumulate))
    accumulators = [addition.buffer.argument for addition in additions if addition.buffer.argument is not None]
    overwrites = [pair for pair in safe_overwrites(program) if pair[0] not in accumulators]
    return Body(emitter.lines, program.units, warps, stages, overwrites, accumulators)
