"""Everything that running a compiled graph takes, as plain data with symbolic sizes."""

from typing import Any, NamedTuple

from graphkiln.ir import Tensor
from graphkiln.ir.ops.sources import Blob
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.symbolic import Size
from graphkiln.memory.buffers import Lifetime, Location


class Code(NamedTuple):
    """One generated function. Its sizes are in its own symbols."""

    name: str
    symbols: tuple[str, ...]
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
    addresses: int  # how many the caller passes
    objects: dict[str, str]  # the cache key of each function's object code
    codes: tuple[Code, ...]
    steps: tuple[KernelStep | HostStep, ...]
    arena: tuple[Lifetime, ...]
    offsets: tuple[int, ...]  # for typical sizes
    tiles: tuple[Size, ...]
    literals: tuple[Blob, ...]
    errors: dict[str, tuple[str, str]]  # type and message, by the check's rank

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
