"""Folds and packs the weights of several programs once, wherever they need them in the same form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.backends.target import Target
from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.driver import cached_program, compile_program
from graphkiln.compiler.frozen import fold_constants, program_recipe, restored_program, run_into_block
from graphkiln.compiler.stages import may_read_cache
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime import cache
from graphkiln.runtime.calls import address_of, aligned_zeros
from graphkiln.runtime.program import Program

_SHARING = "shared_weights"
Place = int | str  # of a program's leading parameter: a weight's position, or a folded value's recipe
Run = tuple[str, dict[str, int]]  # the key of a plan that folds weights, and the bytes of each value by its recipe


def recipe_of(value: Node, identities: Mapping[Node, int]) -> str:
    """A digest that is equal for values that are made alike from weights of the same identities."""
    sources = [node for node in Graph([], [value]).nodes if node in identities]
    unnamed = [ops.parameter("weight", source.type) for source in sources]
    text = to_json(Graph(unnamed, Graph(sources, [value]).inlined(unnamed)), sources=False)
    return cache.cache_key(text, repr([identities[source] for source in sources]))


@dataclass(frozen=True)
class Memory:
    """Where a target's programs keep large values. For the CPU, that is in arrays."""

    target: Target

    def address_of(self, value: Any) -> int:
        return address_of(value)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        return aligned_zeros(shape, dtype.storage)

    def placed(self, weight: Array) -> Any:
        return weight

    def results_of(self, program: Program, operands: Sequence[Any], sizes: Sequence[int]) -> Sequence[Any]:
        """Runs it once, and gives the bytes of each output."""
        return run_into_block(program, operands, sizes)


class SharedWeights:
    """The weights must outlive it."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._target = memory, memory.target
        self._folded: dict[str, Any] = {}
        self._kept: dict[int, Any] = {}  # the weights that programs read as they are, by their numbers
        self._numbers: dict[int, int] = {}  # of each weight, by its address
        self._names: list[str | None] = []  # of the programs so far, which decide what is folded already

    @collector_paused()
    def compile(
        self, build: Callable[[], Graph], weights: Sequence[Array], name: str | None
    ) -> tuple[Program, list[Any]]:
        """The program, and the values of its leading parameters. The graph takes the weights first.

        A `name` stands for the graph in the disk cache, and with a warm one no graph is built.
        """
        numbers = [self._numbers.setdefault(address_of(weight), len(self._numbers)) for weight in weights]
        self._names.append(name)
        is_cached = None not in self._names and may_read_cache(self._target)
        key = cache.cache_key(repr((self._target, self._names)))
        placed = [
            self._kept[n] if n in self._kept else self._memory.placed(x) for n, x in zip(numbers, weights, strict=True)
        ]
        entry = cache.read(_SHARING, key) if is_cached else None
        if not (found := entry and self._restored(entry, weights, placed)):
            found, runs = self._compiled(build(), weights, placed, numbers)
            if is_cached:
                cache.write(_SHARING, key, program_recipe(found[0], [runs, found[1]]))
        program, places = found
        self._kept |= {numbers[place]: placed[place] for place in places if isinstance(place, int)}
        return program, [placed[place] if isinstance(place, int) else self._folded[place] for place in places]

    def _compiled(
        self, graph: Graph, weights: Sequence[Array], placed: Sequence[Any], numbers: Sequence[int]
    ) -> tuple[tuple[Program, list[Place]], list[Run]]:
        runs: list[Run] = []

        def run_once(once: Graph) -> list[Any]:
            identities = dict(zip(once.parameters, numbers, strict=True))
            recipes = [recipe_of(value, identities) for value in once.outputs]
            if missing := {x: value for x, value in zip(recipes, once.outputs, strict=True) if x not in self._folded}:
                program = compile_program(Graph(once.parameters, [*missing.values()]), self._target, is_rewritten=True)
                assert program.origin
                runs.append((program.origin.key, {x: hint_of(value.tensor.nbytes) for x, value in missing.items()}))
                self._fold(program, placed, runs[-1][1])
            return [*recipes[:-1], self._folded[recipes[-1]]]  # The last is a flag, which the caller reads.

        fixed = dict(zip(graph.parameters, weights, strict=False))
        return fold_constants(graph, fixed, list[Place](range(len(weights))), self._target, run_once), runs

    def _fold(self, program: Program, placed: Sequence[Any], sizes: Mapping[str, int]) -> None:
        self._folded |= zip(sizes, self._memory.results_of(program, placed, list(sizes.values())), strict=True)

    def _restored(
        self, entry: bytes, weights: Sequence[Array], placed: Sequence[Any]
    ) -> tuple[Program, list[Place]] | None:
        """None if the cache has lost a plan."""
        program, (runs, places) = restored_program(entry, dict(enumerate(weights)), self._target)
        for key, sizes in runs if program else ():
            if not (once := cached_program(key, self._target)):
                return None
            self._fold(once, placed, sizes)
        is_whole = all(isinstance(place, int) or place in self._folded for place in places)
        return (program, places) if program and is_whole else None
