"""Ops with no tensor operand: parameters, constants, index ranges and sizes, and also random bits from a seed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Node, Op, constant, require
from graphkiln.ir.symbolic import Shape, Size
from graphkiln.ir.types import Tensor, Type


@dataclass(frozen=True)
class Blob:
    """The bytes of a constant tensor. It prints as their hash."""

    data: bytes = field(repr=False)

    def __repr__(self) -> str:
        return f"blob:{hashlib.sha256(self.data).hexdigest()[:32]}"


# With `repeats` it is an int64 ref, and the graph runs again for as long as a run leaves that nonzero.
PARAMETER = Op("parameter", Kind.SOURCE, lambda name, type, repeats=False: type, None, effects=True)
LITERAL = Op(
    "literal",
    Kind.SOURCE,
    lambda blob, dtype, shape: Tensor(dtype, shape),
    lambda blob, dtype, shape: np.frombuffer(blob.data, dtype.numpy).reshape(shape),
)
CONSTANT = Op(
    "constant",
    Kind.MAP,
    lambda value, dtype, shape: Tensor(dtype, shape),
    lambda value, dtype, shape: np.full(shape, value, dtype.numpy),
)
SIZE = Op("size", Kind.MAP, lambda size: Tensor(DType.I64, ()), lambda size: np.int64(size))
IOTA = Op(
    "iota",
    Kind.MAP,
    lambda shape, axis: Tensor(DType.I64, shape),
    lambda shape, axis: np.broadcast_to(np.indices(shape, sparse=True)[axis], shape),
    cost=1,
)


def random_word(seed: Any, stream: Any, position: Any, narrow: Any) -> Any:
    """32 random bits from a uint64 seed and stream, and the two uint32 halves of a position.

    The seed and stream go through the SplitMix64 finaliser to give two 32-bit keys. The position's low half then
    takes two keyed multiply-xorshift rounds. It is written on operators alone, so that NumPy and every target run
    this one definition; `narrow` takes a uint64 to a uint32.
    """

    def scramble(word: Any) -> Any:
        word = (word ^ (word >> 16)) * 0x7FEB352D
        word = (word ^ (word >> 15)) * 0x846CA68B
        return word ^ (word >> 16)

    key = seed + (stream + 1) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key = key ^ (key >> 31)
    low, high = position
    return scramble(scramble(low ^ narrow(key)) + (narrow(key >> 32) + high * 0x9E3779B9))


def _infer_random(seed: Type, shape: Shape, stream: Size) -> Tensor:
    require(seed == Tensor(DType.I64, ()), "the seed is one int64")
    return Tensor(DType.U32, shape)


def _random_reference(seed: Any, shape: tuple[int, ...], stream: int) -> Any:
    position = np.arange(np.prod(shape, dtype=np.int64), dtype=np.uint64).reshape(shape)
    halves = position.astype(np.uint32), (position >> 32).astype(np.uint32)
    return random_word(seed.astype(np.uint64), np.uint64(stream), halves, lambda x: x.astype(np.uint32))


RANDOM = Op("random", Kind.MAP, _infer_random, _random_reference, cost=12)


def parameter(name: str, type: Type) -> Node:
    return PARAMETER(name=name, type=type)


def literal(array: np.ndarray[Any, Any]) -> Node:
    return LITERAL(blob=Blob(array.tobytes()), dtype=DType(array.dtype.name), shape=array.shape)


def size_value(size: Size) -> Node:
    """A size as an int64 scalar."""
    return constant(size, DType.I64) if isinstance(size, int) else SIZE(size=size)


def iota(shape: Sequence[Size], axis: int = 0) -> Node:
    return IOTA(shape=tuple(shape), axis=axis % len(shape))


def random_bits(seed: Node, shape: Sequence[Size], stream: int) -> Node:
    """Uniform uint32 values. A draw is a pure function of its stream, so separate draws need separate streams."""
    return RANDOM(seed, shape=tuple(shape), stream=stream)
