"""Integer expressions, for sizes and for index maps.

An expression is a polynomial over atoms, kept in a normal form so that equal forms compare equal. A constant is a
plain `int`. `a % b` is stored as `a - b * (a // b)`, so splitting an index and joining it again cancels by itself.
Divisors are positive, and division rounds down.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Symbol:
    """A size known at run time, or, when it has a `limit`, an index below that limit."""

    name: str
    low: int = 0
    limit: Size | None = None
    hint: int = 64  # A typical value. It steers the cost model and never changes a result's meaning.

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True)
class Binary:
    """An atom that is no polynomial: a floor division, minimum or maximum. `function` is "//", "min" or "max"."""

    function: str
    left: Size
    right: Size

    @cached_property
    def text(self) -> str:
        if self.function == "//":
            return f"(({self.left}) // ({self.right}))"
        return f"{self.function}({self.left}, {self.right})"


Atom = Symbol | Binary
Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]


class Expr:
    """A polynomial over atoms that is not constant, in normal form."""

    __slots__ = ("__dict__", "_hash", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _collect((*self.terms, *terms_of(other)))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return _collect((_product(a, b), x * y) for a, x in self.terms for b, y in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic size {self} has no truth value")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in atoms_of(self) if isinstance(atom, Symbol))

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.text for atom in monomial])

        return " + ".join(term(*parts) for parts in self.terms).replace("+ -", "- ")


Size = int | Expr
Shape = tuple[Size, ...]


def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def symbol(name: str, low: int = 0, hint: int = 64) -> Expr:
    return of_atom(Symbol(name, low, None, hint))


def terms_of(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Expr) else (((), size),)


def atoms_of(size: Size) -> Iterator[Atom]:
    """Every atom, nested ones too, in a fixed order."""
    for monomial, _ in terms_of(size):
        for atom in monomial:
            yield atom
            if isinstance(atom, Binary):
                yield from atoms_of(atom.left)
                yield from atoms_of(atom.right)


def symbols_of(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def constant_term(size: Size) -> int:
    return sum(factor for monomial, factor in terms_of(size) if not monomial)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return _collect(term for a, b in zip(left, right, strict=True) for term in terms_of(a * b))


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def divides(divisor: Size, size: Size) -> bool:
    return divisor != 0 and size % divisor == 0


def maximum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else of_atom(Binary("max", *sorted((left, right), key=repr)))


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else of_atom(Binary("min", *sorted((left, right), key=repr)))


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved."""
    low = _bounds(right - left)[0]
    return low is not None and _is_nonnegative(low)


CALLS: dict[str, Callable[[Size, Size], Size]] = {"//": lambda a, b: a // b, "min": minimum, "max": maximum}
_NUMERIC_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // b if (b if type(b) is int else np.all(b)) else 0 * a,  # Zero means an empty tensor.
    "min": lambda a, b: np.minimum(a, b) if np.ndarray in (type(a), type(b)) else min(a, b),
    "max": lambda a, b: np.maximum(a, b) if np.ndarray in (type(a), type(b)) else max(a, b),
}


def _fold(size: Size, leaf: Callable[[Symbol], Any], calls: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    if not isinstance(size, Expr):
        return size
    total: Any = 0
    for monomial, factor in size.terms:
        value: Any = factor
        for atom in monomial:
            if isinstance(atom, Symbol):
                value = value * leaf(atom)
            else:
                value = value * calls[atom.function](_fold(atom.left, leaf, calls), _fold(atom.right, leaf, calls))
        total = total + value
    return total


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if not isinstance(size, Expr) or values.keys().isdisjoint(size.symbols):
        return size
    result: Size = _fold(size, lambda atom: values[atom] if atom in values else of_atom(atom), CALLS)
    return result


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """The value for integers, or NumPy arrays of them, given by symbol name."""
    return _fold(size, lambda atom: values[atom.name], _NUMERIC_CALLS) if isinstance(size, Expr) else size


@lru_cache(maxsize=4096)
def hint_of(size: Size) -> int:
    return int(_fold(size, lambda atom: atom.hint, _NUMERIC_CALLS))


def _product(left: Monomial, right: Monomial) -> Monomial:
    return tuple(sorted(left + right, key=lambda atom: atom.text)) if left and right else left + right


def _collect(terms: Iterable[Term]) -> Size:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Expr(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in part:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and remainder with `size == quotient * divisor + remainder`."""
    lead, lead_factor = terms_of(divisor)[0]
    quotient: Size = 0
    while lead_factor:
        step = _collect(
            (rest, factor // lead_factor)
            for monomial, factor in terms_of(size)
            if (rest := _without(monomial, lead)) is not None and (factor % lead_factor == 0 or not monomial)
        )
        if step == 0:
            break
        quotient, size = quotient + step, size - step * divisor
    return quotient, size


def _shared_factors(size: Size, divisor: Size) -> list[Size]:
    """What single terms of `size` have in common with the divisor, largest first."""
    if len(terms_of(divisor)) > 1:
        return []
    ((lead, lead_factor),) = terms_of(divisor)
    shared = {
        _collect([(tuple(a for a in dict.fromkeys(lead) if a in monomial), math.gcd(factor, lead_factor))])
        for monomial, factor in terms_of(size)
    }
    return sorted(shared - {1, divisor}, key=lambda size: (-hint_of(size), repr(size)))


@lru_cache(maxsize=2048)
def _floor_divide(size: Size, divisor: Size) -> Size:
    if divisor == 0:
        return 0
    quotient, rest = _long_divide(size, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return quotient
    constant = constant_term(rest)
    match terms_of(rest - constant):
        case (((Binary("//", numerator, inner),), 1),):
            return quotient + (numerator + constant * inner) // (inner * divisor)
    known = set(atoms_of(rest))
    for shared in _shared_factors(rest, divisor):
        reduced = rest // shared
        if known.issuperset(atoms_of(reduced)):
            return quotient + reduced // (divisor // shared)
    return quotient + of_atom(Binary("//", rest, divisor))


Bounds = tuple[Size | None, Size | None]


def _has_index(size: Size) -> bool:
    return any(variable.limit is not None for variable in symbols_of(size))


def _atom_bounds(atom: Atom) -> Bounds:
    if not _has_index(of_atom(atom)):
        return of_atom(atom), of_atom(atom)
    if isinstance(atom, Symbol):
        assert atom.limit is not None
        return atom.low, atom.limit - 1
    if atom.function == "//" and _has_index(atom.right):
        return None, None
    low, high = (
        None if a is None or b is None else CALLS[atom.function](a, b)
        for a, b in zip(_bounds(atom.left), _bounds(atom.right), strict=True)
    )
    return low, high


@lru_cache(maxsize=2048)
def _bounds(size: Size) -> Bounds:
    """The range over all indices, in terms of run-time sizes."""
    if not _has_index(size):
        return size, size
    low: Size = 0
    high: Size = 0
    for monomial, factor in terms_of(size):
        least: Size = factor
        most: Size = factor
        for atom in monomial:
            atom_low, atom_high = _atom_bounds(atom)
            if atom_low is None or atom_high is None or (len(monomial) > 1 and not _is_nonnegative(atom_low)):
                return None, None
            least, most = least * atom_low, most * atom_high
        low, high = (low + least, high + most) if factor > 0 else (low + most, high + least)
    return low, high


def _atom_is_nonnegative(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    sides = _is_nonnegative(atom.left), _is_nonnegative(atom.right)
    return sides[0] if atom.function == "//" else any(sides) if atom.function == "max" else all(sides)


@lru_cache(maxsize=2048)
def _is_nonnegative(size: Size) -> bool:
    if not isinstance(size, Expr):
        return size >= 0
    if any(variable.low < 0 for variable in size.symbols):
        return False
    shifted = substitute(size, {atom: symbol(atom.name) + atom.low for atom in size.symbols if atom.low})
    return all(factor >= 0 and all(map(_atom_is_nonnegative, monomial)) for monomial, factor in terms_of(shifted))


def clear_caches() -> None:
    for cached in (_floor_divide, _bounds, _is_nonnegative):
        cached.cache_clear()
