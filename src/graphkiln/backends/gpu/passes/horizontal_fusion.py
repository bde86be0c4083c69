"""Horizontal fusion: reorders a fused graph so that independent kernels form packs, each of which is one launch."""

import itertools
from collections.abc import Callable, Iterable

from graphkiln.backends.gpu.codegen.kernel import main_node
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.effects import UPDATE_STATE
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.target_ops import LIBRARY
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.ir.types import Tensor
from graphkiln.passes.lifetimes import typical_bytes

_TINY_BYTES = 1 << 12
_LARGEST_TWIN_BYTES = 1 << 23  # A larger kernel fills the GPU alone, and its twins would only take memory early.
_MOST_BODIES = 16  # A launch compiles all of its kernels together.
_LOOK_AHEAD = 64
_LOOK_AHEAD_FOR_TWINS = 8
_LAUNCHES_OF_UPDATES = 12  # The fewer, the more gradients wait in memory.
_LEAST_BUDGET = 1 << 20


def _steps_before(token: Node) -> set[Node]:
    steps, pending, seen = set(), [token], {token}
    for node in pending:
        for operand in node.inputs:
            if operand.op is not UPDATE_STATE:
                steps.add(operand)
            elif operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return steps


def _made_bytes(kernel: Node) -> int:
    assert isinstance(kernel.type, tuple)
    return sum(hint_of(result.nbytes) for result in kernel.type if isinstance(result, Tensor))


def _held_bytes(kernel: Node) -> int:
    return sum(typical_bytes(operand) for operand in kernel.inputs[1:] if without_reshapes(operand).op is ITEM)


def _routine_of(kernel: Node) -> str | None:
    main = main_node(kernel.attrs["body"])
    return main.attrs["routine"] if main and main.op is LIBRARY else None


class _Packer:
    """Orders one sequence of kernels. Elementwise kernels mix freely, and any other packs only with identical ones."""

    def __init__(self, kernels: list[Node], needed_later: set[Node], is_plain: Callable[[Graph], bool]) -> None:
        self.packs: list[list[Node]] = []
        self._kernels, self._done, members = kernels, set[Node](), set(kernels)
        plain_bodies = set(filter(is_plain, {kernel.attrs["body"] for kernel in kernels}))
        self._plain = {kernel for kernel in kernels if kernel.attrs["body"] in plain_bodies}
        self._needs = {kernel: _steps_before(kernel.inputs[0]) & members for kernel in kernels}
        # Checks and an optimizer's scalars go first, since the host waits for them.
        self._early: dict[Node, None] = {}
        for kernel in kernels:
            is_tiny = kernel in self._plain and _made_bytes(kernel) <= _TINY_BYTES
            if is_tiny and self._needs[kernel] <= self._early.keys():
                self._early[kernel] = None
        # Nothing but maps waits for these, so they can wait for each other.
        self._leaves, urgent = set[Node](), set(needed_later)
        for kernel in reversed(kernels):
            if kernel in self._plain and kernel not in urgent:
                self._leaves.add(kernel)
            else:
                urgent.update(self._needs[kernel])
        self._budget = max(sum(map(_held_bytes, self._leaves)) // _LAUNCHES_OF_UPDATES, _LEAST_BUDGET)

    def run(self) -> None:
        self._launch_by_levels(self._early)
        for kernel in self._kernels:
            if _routine_of(kernel) == "bucket" and self._needs[kernel] <= self._early.keys():
                self._launch([kernel])  # It takes long, holds little, and fills none of the GPU.
        waiting, held = [], 0
        for number, kernel in enumerate(self._kernels):
            if kernel in self._done:
                continue
            if kernel not in self._leaves:
                self._launch([kernel, *self._mates(kernel, self._kernels[number + 1 : number + _LOOK_AHEAD])])
                continue
            waiting.append(kernel)
            if (held := held + _held_bytes(kernel)) >= self._budget:
                self._launch_by_levels(waiting)
                waiting, held = [], 0
        self._launch_by_levels(waiting)

    def _mates(self, kernel: Node, later: list[Node]) -> list[Node]:
        if _routine_of(kernel) or (_made_bytes(kernel) > _LARGEST_TWIN_BYTES and not self._is_feeder(kernel)):
            return []
        ready = [other for other in later if other not in self._done and self._needs[other] <= self._done]
        if not self._is_feeder(kernel):
            return [other for other in ready[:_LOOK_AHEAD_FOR_TWINS] if other.attrs["body"] is kernel.attrs["body"]][:3]
        mates, made = [], _made_bytes(kernel)
        for feeder in filter(self._is_feeder, ready):
            if (made := made + _made_bytes(feeder)) > self._budget:
                break
            mates.append(feeder)
        return mates

    def _is_feeder(self, kernel: Node) -> bool:
        """It works on inputs alone, as the cast of a weight does."""
        return kernel in self._plain and kernel not in self._leaves and self._needs[kernel] <= self._early.keys()

    def _launch_by_levels(self, kernels: Iterable[Node]) -> None:
        levels: dict[Node, int] = {}
        packs: dict[int, list[Node]] = {}
        for kernel in kernels:
            levels[kernel] = 1 + max((levels.get(need, 0) for need in self._needs[kernel]), default=0)
            packs.setdefault(levels[kernel], []).append(kernel)
        for level in sorted(packs):
            self._launch(packs[level])

    def _launch(self, kernels: list[Node]) -> None:
        self._done.update(kernels)
        bodies = list(dict.fromkeys(kernel.attrs["body"] for kernel in kernels))
        for first in range(0, len(bodies), _MOST_BODIES):
            chosen = bodies[first : first + _MOST_BODIES]
            self.packs.append([kernel for kernel in kernels if kernel.attrs["body"] in chosen])


def pack_kernels(graph: Graph, is_plain: Callable[[Graph], bool]) -> Graph:
    """Gives every kernel a tile group with no tiles. None passes a step of another kind, or a chunk loop's edge."""
    steps = [node for node in graph.nodes if isinstance(node.type, tuple)]
    new = {node: node for node in graph.parameters}

    def copy(node: Node) -> Node:
        if node not in new:
            new[node] = node.with_inputs(list(map(copy, node.inputs)))
        return new[node]

    number = 0
    runs = [list(run) for _, run in itertools.groupby(steps, lambda step: step.attrs.get("loop"))]
    for run, following in itertools.zip_longest(runs, runs[1:], fillvalue=list[Node]()):
        if run[0].op is not KERNEL:
            for step in run:
                copy(step)
            continue
        packer = _Packer(run, set().union(*(_steps_before(step.inputs[0]) for step in following)), is_plain)
        packer.run()
        for pack in packer.packs:
            number += 1
            for kernel in pack:
                new[kernel] = KERNEL(*map(copy, kernel.inputs), **{**kernel.attrs, "region": (number, None)})
    return Graph(graph.parameters, list(map(copy, graph.outputs)), list(map(copy, graph.effects)))
