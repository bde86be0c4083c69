"""Calls a bound program on arrays or tensors: draws the seed, allocates the outputs and runs it."""

import functools
import math
import operator
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from graphkiln.ir import Node
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.symbolic import evaluate
from graphkiln.runtime.program import BoundProgram

Value = TypeVar("Value")
Sizes = Mapping[str, int]
_LINE_BYTES = 64


class CallingConvention(NamedTuple, Generic[Value]):
    """How a program exchanges one kind of value, such as NumPy arrays or PyTorch tensors, with its caller."""

    address_of: Callable[[Value], int]
    allocators: Callable[[Sizes], Sequence[Callable[[], Value]]]  # one for each output, at the given sizes
    draw_seed: Callable[[], Value] | None = None  # one int64 in host memory; None if the program takes no seed
    host: HostHandler | None = None


class BoundCall(Generic[Value]):
    """A program at one set of sizes, with all work that depends only on the sizes done. Calls may overlap."""

    def __init__(self, bound: BoundProgram, convention: CallingConvention[Value]) -> None:
        self.bound = bound
        self._address_of, self._allocators_at, self._draw_seed, self._host = convention
        self._allocators = None if bound.program.has_late_outputs else convention.allocators(bound.sizes)

    def run(self, addresses: list[int], after_seed: Sequence[int] = ()) -> tuple[list[Value], Sizes | None]:
        """Gives the outputs, and the symbols' values if data decided the outputs' sizes.

        The program's parameters are `addresses`, then any seed, then `after_seed`. It extends `addresses` in place.
        """
        if self._draw_seed:
            seed = self._draw_seed()  # It must outlive the run.
            addresses.append(self._address_of(seed))
        addresses += after_seed
        if self._allocators is None:
            return self._run_with_late_outputs(addresses)
        outputs = list(map(operator.call, self._allocators))
        addresses += map(self._address_of, outputs)
        self.bound.run(addresses, self._host)
        return outputs, None

    def _run_with_late_outputs(self, addresses: list[int]) -> tuple[list[Value], Sizes]:
        outputs, final_sizes = list[Value](), dict[str, int]()

        def allocate(sizes: Sizes) -> list[int]:
            final_sizes.update(sizes)
            outputs.extend(map(operator.call, self._allocators_at(sizes)))
            return list(map(self._address_of, outputs))

        self.bound.allocating(allocate).run(addresses, self._host)
        return outputs, final_sizes


class BindingCache(dict[Hashable, Value]):
    """Bindings by their inputs' sizes. It is emptied when full, so that a hit needs no bookkeeping."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def add(self, key: Hashable, binding: Value) -> Value:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = binding
        return binding


def run_unobserved(bound: BoundProgram, convention: CallingConvention[Value], inputs: Sequence[Value]) -> list[Value]:
    """For the compiler's own runs, which no profile or watchpoint should see. They take no seed."""
    outputs = list(map(operator.call, convention.allocators(bound.sizes)))
    bound.execute(list(map(convention.address_of, (*inputs, *outputs))))
    return outputs


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """It starts on a cache line, so that no vector load of it straddles two."""
    block = np.zeros(math.prod(shape) * dtype.itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % _LINE_BYTES)


def array_allocators(nodes: Sequence[Node], sizes: Sizes) -> list[Callable[[], Array]]:
    return [functools.partial(np.empty, shape_at(node, sizes), node.dtype.numpy) for node in nodes]


def shape_at(node: Node, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in node.shape)


def _random_seed() -> Array:
    return np.array(random.getrandbits(63), np.int64)


def on_arrays(
    outputs: Sequence[Node], takes_seed: bool = False, host: HostHandler | None = None
) -> CallingConvention[Array]:
    """The convention for NumPy arrays that are dense and aligned."""
    allocators = functools.partial(array_allocators, outputs)
    return CallingConvention(address_of, allocators, _random_seed if takes_seed else None, host)
