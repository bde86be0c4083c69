"""What each unit of a GEMM kernel does with its block of the result.

The first units each make all passes over the depth. A kernel that may split the depth has further stages of as many
units: one for each pass on its own, and a last one that adds the passes up. A call runs either the first stage, or the
others.
"""

from contextlib import AbstractContextManager, nullcontext

from graphkiln.ir.symbolic import Size, maximum, minimum
from graphkiln.tile.program import Index, Program, Value, When


class Stages:
    def __init__(self, program: Program, blocks: Size, passes: Size, may_split: bool, threads: Size) -> None:
        self._blocks, self._threads = blocks, threads
        self._program, self._passes, self._may_split = program, passes, may_split
        self.unit, self.trips = program.grid(blocks * (passes + 2 if may_split else 1)), passes
        self._stage: Size = 0
        if may_split:
            self._stage = program.indirect(Index(self.unit // blocks), passes + 2)
            self.unit = program.indirect(Index(self.unit - self._stage * blocks), blocks)
            self.trips = program.indirect(Index(self._stage).equals(0).select(Index(passes), Index(1)), passes + 1)
        self.is_adding = Index(self._stage).equals(Index(passes + 1))
        self.is_lone_pass = (Index(0) < Index(self._stage)) & self.is_adding.equals(False)

    def step(self, trip: Size) -> tuple[Size, Size, Size]:
        """The number of this trip's pass, then the unit and the pass to prefetch for."""
        program, passes = self._program, self._passes
        if self._threads == 1:
            return trip, self.unit + (trip + 1) // passes, (trip + 1) % passes
        first = minimum(maximum(self._stage - 1, 0), passes - 1) if self._may_split else 0
        number = program.computed_once(first + trip, passes - 1) if self._may_split else trip
        is_over, is_followed = Index(trip + 1).equals(Index(self.trips)), self._is_followed(first)
        later_unit = self.unit + program.indirect((is_over & is_followed).select(Index(1), Index(0)), 2)
        later = is_over.select(is_followed.select(Index(first), Index(number)), Index(trip + 1))
        return number, later_unit, 0 if passes == 1 else program.indirect(later, passes)

    def _is_followed(self, first_pass: Size) -> Value:
        """Whether the next unit is in the same thread's share. Fetching another thread's would double the traffic."""
        position, count = self.unit + self._blocks * first_pass, self._blocks
        if self._may_split:
            count += self._blocks * minimum(self._stage, 1) * (self._passes - 1)
            count = self._program.computed_once(count, self._blocks * self._passes)
        this, following = (Index(unit * self._threads // count) for unit in (position, position + 1))
        return this.equals(following)

    def ends_sum(self, trip: Size) -> Value:
        """Whether the epilogue follows this trip."""
        is_last = Index(trip).equals(Index(self.trips - 1))
        return is_last & self.is_lone_pass.equals(False) if self._may_split else is_last

    def multiplying(self) -> AbstractContextManager[None]:
        return self._program.inside(When(self.is_adding.equals(False))) if self._may_split else nullcontext()
