"""Everything that running a compiled graph takes, as plain data with symbolic sizes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphkiln.ir import Tensor
from graphkiln.ir.ops.sources import Blob
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.symbolic import Size, evaluate, hint_of
from graphkiln.memory.buffers import Lifetime, Location


def aligned(size: int) -> int:
    return size + -size % 64


class Code(NamedTuple):
    """One generated function. Its sizes are in its own symbols."""

    name: str
    symbols: tuple[str, ...]
    operands: int  # A step's other locations are its results.
    units: Size
    scratch_bytes: Size
    cycles: Size
    ops: tuple[str, ...]
    flops: Size
    bytes_moved: Size


class KernelStep(NamedTuple):
    phase: int
    locations: tuple[Location, ...]
    code: int
    sizes: tuple[Size, ...]
    tiles: Size | None  # set in a tiled region, which is all of its phase
    writes_state: bool
    sources: tuple[str, ...]


class HostStep(NamedTuple):
    phase: int
    locations: tuple[Location, ...]
    call: str
    sizes: tuple[Size, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class Plan(NamedTuple):
    callers: tuple[Tensor, ...]  # what lies at each address that the caller passes
    threads: int  # what its blocks are sized for; any number can run it
    objects: dict[str, str]  # the cache key of each function's object code
    codes: tuple[Code, ...]
    steps: tuple[KernelStep | HostStep, ...]
    arena: tuple[Lifetime, ...]
    offsets: tuple[int, ...]  # for typical sizes
    tiles: tuple[Size, ...]
    literals: tuple[Blob, ...]
    errors: dict[str, tuple[str, str]]  # type and message, by the check's rank

    @property
    def typical_bytes(self) -> int:
        """The arena, and every thread's scratch, at the symbols' typical sizes."""
        ends = (offset + hint_of(each.nbytes) for offset, each in zip(self.offsets, self.arena, strict=True))
        return aligned(max(ends, default=0)) + self.threads * self.scratch_bytes(hint_of)

    def scratch_bytes(self, size: Callable[[Size], int]) -> int:
        """One thread's: a region's slices, then what the kernel itself needs."""
        most = 0
        for _, members in itertools.groupby(self.steps, lambda step: step.phase):
            steps = [step for step in members if isinstance(step, KernelStep)]
            own = max((evaluate(self.codes[s.code].scratch_bytes, self.sizes_of(s, size)) for s in steps), default=0)
            most = max(most, sum(map(aligned, self.slices(steps, size).values())) + own)
        return most

    def sizes_of(self, step: KernelStep, size: Callable[[Size], int]) -> dict[str, int]:
        return dict(zip(self.codes[step.code].symbols, map(size, step.sizes), strict=True))

    def slices(self, steps: Sequence[KernelStep], size: Callable[[Size], int]) -> dict[Location, int]:
        """The bytes of one tile's part of each value that stays inside a region."""
        return {
            each: size(self.tiles[each.number]) // max(size(step.tiles), 1)
            for step in steps
            if step.tiles is not None
            for each in step.locations
            if each.space == "tile"
        }

    def to_bytes(self) -> bytes:
        return to_json(self).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Plan":
        def step(phase: int, locations: Any, what: int | str, *rest: Any) -> KernelStep | HostStep:
            kind: Any = HostStep if isinstance(what, str) else KernelStep
            result: KernelStep | HostStep = kind(phase, tuple(map(Location._make, locations)), what, *rest)
            return result

        plan = Plan._make(from_json(data.decode()))
        return plan._replace(
            codes=tuple(map(Code._make, plan.codes)),
            steps=tuple(step(*each) for each in plan.steps),
            arena=tuple(map(Lifetime._make, plan.arena)),
        )
