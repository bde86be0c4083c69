"""Folds and packs the weights of several programs once, wherever they need them in the same form."""

from collections.abc import Mapping

from graphkiln.backends.target import Target
from graphkiln.compiler.driver import collector_paused, compile_program
from graphkiln.compiler.frozen import fold_constants, run_into_block
from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime.program import Program


def recipe_of(value: Node, arrays: Mapping[Node, Array]) -> tuple[object, ...]:
    """Equal for values that are made alike from the same memory, which the caller must keep alive."""
    sources = [node for node in Graph([], [value]).nodes if node in arrays]
    unnamed = [ops.parameter("weight", source.type) for source in sources]
    text = to_json(Graph(unnamed, Graph(sources, [value]).inlined(unnamed)), sources=False)
    return text, *(arrays[source].ctypes.data for source in sources)


class SharedWeights:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._folded: dict[tuple[object, ...], Array] = {}

    @collector_paused()
    def compile(self, graph: Graph, weights: Mapping[Node, Array]) -> tuple[Program, list[Array]]:
        """The program, and the values of its leading parameters. The weights must outlive this object."""
        arrays = list(weights.values())

        def run_once(once: Graph) -> list[Array]:
            given = dict(zip(once.parameters, arrays, strict=True))
            recipes = [recipe_of(value, given) for value in once.outputs]
            missing = {key: x for key, x in zip(recipes, once.outputs, strict=True) if key not in self._folded}
            if missing:
                program = compile_program(
                    Graph(once.parameters, list(missing.values())), self._target, is_rewritten=True
                )
                made = run_into_block(program, arrays, [hint_of(value.tensor.nbytes) for value in missing.values()])
                self._folded |= zip(missing, made, strict=True)
            return [self._folded[recipe] for recipe in recipes]

        return fold_constants(graph, weights, arrays, self._target, run_once)
