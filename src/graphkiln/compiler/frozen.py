"""Compiles a graph with constant weights, for inference: all that depends only on them is folded and pre-packed."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from graphkiln.backends.cpu.executor.program import BoundCpuProgram
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.backends.target import Target
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.system import HUGE_PAGE_BYTES
from graphkiln.compiler.driver import cached_program, compile_program
from graphkiln.compiler.stages import Compilation, entering, stage
from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import hint_of
from graphkiln.memory.problem import round_up
from graphkiln.passes.weights.constants import Split, split_constants
from graphkiln.passes.weights.convolutions import freeze_convolutions
from graphkiln.passes.weights.quantized_layers import fuse_quantized_layers
from graphkiln.runtime import cache
from graphkiln.runtime.origin import Origin, Timing, compressed
from graphkiln.runtime.program import BoundProgram, Program

Value = TypeVar("Value")
_SPLITS = "splits"
_SMALLEST_MAPPED_BYTES = 1 << 20


class FrozenProgram:
    """A graph and the values of some of its parameters. Immutable, so calls may overlap.

        program = FrozenProgram(graph, {weight: array})
        program.bind({"batch": 8}).run([x.ctypes.data, y.ctypes.data])

    Each array has its parameter's dtype and shape. It is never written to, so it may be a read-only memory map. The
    program may keep it and read it at any call, so nobody else may change it either.

    Whatever depends only on the weights is computed here, once.
    """

    @collector_paused()
    def __init__(self, graph: Graph, weights: Mapping[Node, Array], target: CpuTarget | None = None) -> None:
        parameters, target = set(graph.parameters), target or CpuTarget()
        for node, array in weights.items():
            if node not in parameters or node.type != Tensor(DType(array.dtype.name), array.shape):
                raise TypeError(f"A {array.dtype} array of shape {array.shape} cannot be the value of {node}.")
        self.parameters = tuple(node for node in graph.parameters if node not in weights)
        fixed = {node: np.require(weights[node], requirements="C") for node in graph.parameters if node in weights}
        arrays = list(fixed.values())

        def run_once(once: Graph) -> list[Array]:
            program = compile_program(once, target, is_rewritten=True)
            assert program.origin
            self._once = program.origin.key, [hint_of(output.tensor.nbytes) for output in once.outputs]
            return run_into_block(program, arrays, self._once[1])

        self.program, values = fold_constants(graph, fixed, arrays, target, run_once)
        numbers = {id(array): number for number, array in enumerate(arrays)}
        self._kept = [numbers[id(value)] for value in values if id(value) in numbers]
        self.arrays = list(map(_resident, values))

    def recipe(self) -> bytes:
        """What `restored` needs to find the programs in the cache."""
        return program_recipe(self.program, [*self._once, self._kept])

    @classmethod
    def restored(
        cls, recipe: bytes, outline: Graph, weights: Mapping[Node, Array], target: CpuTarget
    ) -> "FrozenProgram | None":
        """For a graph of which only the parameters are at hand. None if it must be compiled after all."""
        numbered = {
            n: np.require(weights[x], requirements="C") for n, x in enumerate(outline.parameters) if x in weights
        }
        program, (once_key, sizes, kept) = restored_program(recipe, numbered, target)
        if not program or not (once := cached_program(once_key, target)):
            return None
        *folded, may_merge = run_into_block(once, arrays := list(numbered.values()), sizes)
        if not may_merge:
            return None
        frozen = cls.__new__(cls)
        frozen.program, frozen.arrays = program, [*(_resident(arrays[number]) for number in kept), *folded]
        frozen.parameters = tuple(node for node in outline.parameters if node not in weights)
        return frozen

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        """Its `run` takes the addresses of `parameters`, which are the graph's other ones, then of the outputs."""
        return _BoundWithWeights(self, sizes)


class _BoundWithWeights(BoundCpuProgram):
    def __init__(self, frozen: FrozenProgram, sizes: Mapping[str, int]) -> None:
        super().__init__(frozen.program, sizes)
        self._arrays, self._weights = frozen.arrays, [array.ctypes.data for array in frozen.arrays]

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        return super().run([*self._weights, *addresses], host)


def program_recipe(program: Program, details: object) -> bytes:
    """Names the cached plan of a program from `fold_constants`. The details are plain data of the caller's."""
    origin = program.origin
    assert origin
    return json.dumps([details, origin.key, origin.timings, origin.folded]).encode() + b"\n" + origin.description


def restored_program(recipe: bytes, weights: Mapping[int, Array], target: Target) -> tuple[Program | None, Any]:
    """The program, unless the cache has lost it, and the details."""
    header, _, description = recipe.partition(b"\n")
    details, key, timings, folded = json.loads(header)
    if program := cached_program(key, target):
        timings = tuple(map(Timing._make, timings))
        program.origin = Origin(description, target, None, False, timings, True, weights, folded, key)
    return program, details


def fold_constants(
    graph: Graph,
    weights: Mapping[Node, Array],
    values: Sequence[Value],
    target: Target,
    run_once: Callable[[Graph], list[Value]],
) -> tuple[Program, list[Value]]:
    """The program, and the values of its leading parameters.

    `values` are the weights where the target reads them, and `run_once` runs a rewritten graph of them.
    """
    description = to_json(graph)
    for merging in (True, False):
        split, timings = _split(graph, description, list(weights), target, merging)
        *folded, may_merge = run_once(split.once)
        if may_merge:
            break
    program = compile_program(split.rest, target, is_rewritten=True)
    assert program.origin
    program.origin = program.origin._replace(
        description=compressed(description),
        is_rewritten=False,
        timings=timings + program.origin.timings,
        weights={number: weights[node] for number, node in enumerate(graph.parameters) if node in weights},
        folded=len(split.kept) + len(folded),
    )
    return program, [*(values[number] for number in split.kept), *folded]


def _split(
    graph: Graph, description: str, weights: Sequence[Node], target: Target, merging: bool
) -> tuple[Split, tuple[Timing, ...]]:
    """The last output of its `once` tells whether merging kept the meaning."""
    numbers = {node: number for number, node in enumerate(graph.parameters)}
    key = cache.cache_key(repr((target, merging, [numbers[weight] for weight in weights])), description)
    with Compilation(graph, target).running() as compilation:
        if cached := compilation.read(_SPLITS, key):
            return Split(*from_json(cached.decode())), compilation.timings
        graph = stage(freeze_convolutions, stage(fuse_quantized_layers, entering(graph)), weights, merging)
        for rewrite in target.rewrites(weights):
            graph = stage(rewrite, graph)
        results = Graph(graph.parameters, graph.outputs[:-1], graph.effects)
        split = stage(split_constants, results, weights, graph.outputs[-1:])
        compilation.write(_SPLITS, key, to_json(split).encode())
    return split, compilation.timings


def _resident(weight: Array) -> Array:
    """A small weight is copied from its file, where it may be unaligned and between pages that are not needed.

    A large one is a table or a matrix that is read as it is, and its loads need no alignment.
    """
    return weight.copy() if weight.nbytes < _SMALLEST_MAPPED_BYTES and not weight.flags.writeable else weight


def run_into_block(program: Program, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
    """Gives each output's bytes. They share one block, for which NumPy asks for huge pages."""
    total = sum(map(round_up, sizes))
    alignment = HUGE_PAGE_BYTES if total > HUGE_PAGE_BYTES else round_up(1)
    block = np.empty(total + alignment, np.uint8)
    start, results = -block.ctypes.data % alignment, []
    for size in sizes:
        results.append(block[start : start + size])
        start += round_up(size)
    program.bind({}).execute([array.ctypes.data for array in (*arrays, *results)])
    return results
