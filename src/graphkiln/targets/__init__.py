"""What the pipeline asks of a processor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from graphkiln.ir import Graph
from graphkiln.memory.buffers import Buffers
from graphkiln.runtime.builder import Functions
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import Program

Rewrite = Callable[[Graph], Graph]


class Target(ABC):
    """Its `repr` goes into the cache key of a plan, so it must cover everything that changes one."""

    @abstractmethod
    def rewrites(self) -> list[Rewrite]:
        """The passes from an imported graph to one of primitives."""

    def region_rewrites(self) -> list[Rewrite]:
        """The same for a branch, a loop's body or a function, which the passes over its graph leave as it is."""
        return self.rewrites()

    @abstractmethod
    def fuse(self, graph: Graph) -> Graph: ...

    @abstractmethod
    def functions(self) -> Functions: ...

    def fit_buffers(self, buffers: Buffers) -> Buffers:
        """May enlarge arena buffers and lengthen their lives."""
        return buffers

    @abstractmethod
    def load(self, plan: Plan, objects: Mapping[str, bytes]) -> Program: ...

    def tidy_up(self) -> None:  # noqa: B027
        """Called after a large compilation."""
