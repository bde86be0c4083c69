"""The interface that a backend gives the compiler: its passes, fusion, kernel compiler and loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.ir import Graph, Node
from graphkiln.memory.buffers import Buffers
from graphkiln.runtime.plan import Code, Plan
from graphkiln.runtime.program import Program

Rewrite = Callable[[Graph], Graph]


class Target(ABC):
    """Its `repr` goes into the cache key of a plan, so it must cover everything that changes one."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def rewrites(self, weights: Sequence[Node] = ()) -> list[Rewrite]:
        """The passes from an imported graph, or a region, to one of primitives. `weights` never change."""

    @abstractmethod
    def fuse(self, graph: Graph) -> Graph: ...

    @abstractmethod
    def kernel_compiler(self) -> KernelCompiler: ...

    def fit_buffers(self, buffers: Buffers) -> Buffers:
        """May enlarge arena buffers and lengthen their lives."""
        return buffers

    def scratch_bytes(self, plan: Plan) -> int:
        """What a run takes beside its arena, at the symbols' typical sizes."""
        return 0

    @abstractmethod
    def load(self, plan: Plan, objects: Mapping[str, bytes]) -> Program: ...

    @abstractmethod
    def generated_code(self, program: Program, codes: Sequence[Code]) -> str:
        """The text of one of the program's launches."""

    def tidy_up(self) -> None:  # noqa: B027
        """Called after a large compilation."""
