"""Folds and packs the weights of several programs once, wherever they need them in the same form."""

from collections.abc import Callable, Mapping, Sequence

from graphkiln.backends.target import Target
from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.driver import cached_program, compile_program
from graphkiln.compiler.frozen import fold_constants, program_recipe, restored_program, run_into_block
from graphkiln.compiler.stages import may_read_cache
from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime import cache
from graphkiln.runtime.calls import address_of
from graphkiln.runtime.program import Program

_SHARING = "shared_weights"


def recipe_of(value: Node, identities: Mapping[Node, int]) -> str:
    """A digest that is equal for values that are made alike from weights of the same identities."""
    sources = [node for node in Graph([], [value]).nodes if node in identities]
    unnamed = [ops.parameter("weight", source.type) for source in sources]
    text = to_json(Graph(unnamed, Graph(sources, [value]).inlined(unnamed)), sources=False)
    return cache.cache_key(text, repr([identities[source] for source in sources]))


class SharedWeights:
    """The weights must outlive it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._folded: dict[str, Array] = {}
        self._numbers: dict[int, int] = {}  # of each weight, by its address
        self._names: list[str | None] = []  # of the programs so far, which decide what is folded already

    @collector_paused()
    def compile(
        self, build: Callable[[], Graph], weights: Sequence[Array], name: str | None
    ) -> tuple[Program, list[Array]]:
        """The program, and the values of its leading parameters. The graph takes the weights first.

        A `name` stands for the graph in the disk cache, and with a warm one no graph is built.
        """
        numbers = [self._numbers.setdefault(address_of(weight), len(self._numbers)) for weight in weights]
        self._names.append(name)
        is_cached = None not in self._names and may_read_cache(self._target)
        key = cache.cache_key(repr((self._target, self._names)))
        if is_cached and (entry := cache.read(_SHARING, key)) and (found := self._restored(entry, weights)):
            return found
        graph, runs = build(), list[tuple[str, dict[str, int]]]()

        def run_once(once: Graph) -> list[Array]:
            identities = dict(zip(once.parameters, numbers, strict=True))
            recipes = [recipe_of(value, identities) for value in once.outputs]
            if missing := {x: value for x, value in zip(recipes, once.outputs, strict=True) if x not in self._folded}:
                program = compile_program(Graph(once.parameters, [*missing.values()]), self._target, is_rewritten=True)
                assert program.origin
                runs.append((program.origin.key, {x: hint_of(value.tensor.nbytes) for x, value in missing.items()}))
                self._fold(program, weights, runs[-1][1])
            return [self._folded[recipe] for recipe in recipes]

        fixed = dict(zip(graph.parameters, weights, strict=False))
        program, values = fold_constants(graph, fixed, weights, self._target, run_once)
        if is_cached:
            places = {id(x): place for place, x in (*enumerate(weights), *self._folded.items())}
            cache.write(_SHARING, key, program_recipe(program, [runs, [places[id(value)] for value in values]]))
        return program, values

    def _fold(self, program: Program, weights: Sequence[Array], sizes: Mapping[str, int]) -> None:
        self._folded |= zip(sizes, run_into_block(program, weights, list(sizes.values())), strict=True)

    def _restored(self, entry: bytes, weights: Sequence[Array]) -> tuple[Program, list[Array]] | None:
        """None if the cache has lost a plan."""
        program, (runs, places) = restored_program(entry, dict(enumerate(weights)), self._target)
        for key, sizes in runs if program else ():
            if not (once := cached_program(key, self._target)):
                return None
            self._fold(once, weights, sizes)
        if not program or any(isinstance(place, str) and place not in self._folded for place in places):
            return None
        return program, [self._folded[place] if isinstance(place, str) else weights[place] for place in places]
