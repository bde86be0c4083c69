"""Tells rounding error from miscompilation, by comparing a result's error against float64 with eager's own."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from graphkiln.ir import DType
from graphkiln.ir.interpreter import Array

Results = Mapping[str, Array]
# A float64 run may round each result to a coarse grid, to see how far this computation amplifies rounding.
# A value that one way leaves on the wrong side of a branch, such as a ReLU's, the other leaves on the right side.
Coarsening = Literal["nearest", "farthest"]
COARSENINGS: tuple[Coarsening, ...] = "nearest", "farthest"
_COARSE_BITS = {"float64": 48, "float32": 19, "float16": 11, "bfloat16": 8}
_LAST_BITS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_EAGER_FACTOR, _COARSE_FACTOR = 8, 4
_type_of = operator.attrgetter("dtype", "shape")


@dataclass(frozen=True)
class Difference:
    """One result. Each error is a distance from the float64 result, as a share of that result's 2-norm."""

    name: str
    compiled_error: float
    eager_error: float
    allowed_error: float

    @property
    def is_fault(self) -> bool:
        return self.compiled_error > self.allowed_error


def coarsened(bits: Any, dtype: str, way: Coarsening) -> Any:
    """Takes and gives the bits of float64 values as int64, in NumPy or PyTorch. Values on the grid stay."""
    dropped = 53 - _COARSE_BITS[dtype]
    mask, goes_up = (1 << dropped) - 1, (bits >> (dropped - 1)) & 1 ^ (way == "farthest")
    return (bits + goes_up * mask) & ~mask


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def _error(found: Array, exact: Array, excused: Callable[[Array], Any]) -> float:
    """For integers, the share of them that differ. `excused` picks the values to leave out."""
    if found.shape != exact.shape:
        return math.inf
    if not DType(found.dtype.name).is_float:
        return float(np.mean(found != exact)) if found.size else 0
    found, exact = found.astype(np.float64), exact.astype(np.float64, copy=False)
    gaps = np.where(_same(found, exact) | excused(found), 0, found - exact)
    finite = np.where(np.isfinite(exact), exact, 0)
    scale = np.abs(finite).max(initial=0) or 1  # Squares must not overflow.
    error = float(np.linalg.norm(gaps / scale) / (np.linalg.norm(finite / scale) or 1))
    return math.inf if math.isnan(error) else error


def _yardstick(found: Array, exact: Array) -> float:
    """Its own NaN and infinities excuse nothing else."""
    if found.shape != exact.shape:
        return 0
    return _error(found, exact, lambda wide: ~(np.isfinite(wide) & np.isfinite(exact)))


def _difference(name: str, compiled: Array | None, eager: Array | None, exact: Array | None) -> Difference:
    if compiled is None or eager is None or exact is None or _type_of(compiled) != _type_of(eager):
        return Difference(name, math.inf, 0, 0)
    error = _error(compiled, exact, lambda wide: _same(wide, eager.astype(np.float64)) & ~np.isfinite(wide - exact))
    eager_error, last_bit = _yardstick(eager, exact), _LAST_BITS.get(eager.dtype.name, 0)
    return Difference(name, error, eager_error, _EAGER_FACTOR * eager_error + last_bit)


@np.errstate(all="ignore")
def precision_errors(narrow: Results, original: Results) -> dict[str, float]:
    """A NaN or an infinity that the original lacks makes the error infinite."""
    return {name: _error(found, original[name], lambda _: False) for name, found in narrow.items()}


@np.errstate(all="ignore")
def distances(coarse: Results, exact: Results) -> dict[str, float]:
    return {name: _yardstick(coarse[name], exact[name]) for name in coarse.keys() & exact.keys()}


@np.errstate(all="ignore")
def compare(
    compiled: Results, eager: Results, exact: Results, moved_by: Callable[[Coarsening], Mapping[str, float]]
) -> list[Difference]:
    """An error well past eager's is still rounding if coarser rounding moves the float64 result as far."""
    found = [_difference(name, compiled.get(name), eager.get(name), exact.get(name)) for name in {**eager, **compiled}]
    for way in COARSENINGS:
        if any(difference.is_fault and math.isfinite(difference.compiled_error) for difference in found):
            moved = moved_by(way)
            found = [
                replace(x, allowed_error=max(x.allowed_error, _COARSE_FACTOR * moved.get(x.name, 0))) for x in found
            ]
    return found


def has_fault(differences: list[Difference]) -> bool:
    return any(difference.is_fault for difference in differences)
