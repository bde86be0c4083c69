"""Interval analysis: bounds on the least and the greatest value of an index expression."""

from collections.abc import Mapping

from graphkiln.ir.symbolic import (
    CALLS,
    Atom,
    Binary,
    Size,
    Symbol,
    divides,
    maximum,
    minimum,
    of_atom,
    product,
    symbols_of,
    terms_of,
)

Lengths = Mapping[Symbol, Size]  # Each index runs from zero to just below its length.


def _moves(size: Size, lengths: Lengths) -> bool:
    return not symbols_of(size).isdisjoint(lengths)


def _linear_form(size: Size, lengths: Lengths) -> tuple[Size, dict[Atom, Size]] | None:
    """A fixed part, and the factor of each atom that holds an index. None if two such atoms are multiplied."""
    fixed: Size = 0
    factors: dict[Atom, Size] = {}
    for monomial, number in terms_of(size):
        moving = [atom for atom in monomial if _moves(of_atom(atom), lengths)]
        factor = number * product(of_atom(atom) for atom in monomial if atom not in moving)
        if len(moving) > 1:
            return None
        if moving:
            factors[moving[0]] = factors.get(moving[0], 0) + factor
        else:
            fixed += factor
    return fixed, factors


def is_affine(size: Size, lengths: Lengths) -> bool:
    """For such an expression, `extremes` is exact."""
    form = _linear_form(size, lengths)
    return form is not None and all(isinstance(atom, Symbol) for atom in form[1])


def extremes(size: Size, lengths: Lengths) -> tuple[Size, Size] | None:
    """Bounds on the least and the greatest value, given positive lengths and divisors."""
    if not (form := _linear_form(size, lengths)):
        return None
    (low, factors), high = form, form[0]
    for atom, factor in factors.items():
        if isinstance(atom, Binary) and atom.function == "//" and len(factors) > 1 and divides(atom.right, factor):
            # A remainder is stored as a difference, whose two parts do not vary on their own.
            rest = Symbol(f"@rest{len(lengths)}")
            without = size + factor // atom.right * (atom.left - of_atom(rest)) - factor * of_atom(atom)
            simpler = _linear_form(without, wider := {**lengths, rest: atom.right})
            if simpler and len(simpler[1]) <= len(factors) and not _moves(atom.right, lengths):
                return extremes(without, wider)
        if not (ends := _atom_extremes(atom, lengths)):
            return None
        first, last = (factor * end for end in ends)
        low += (first if factor > 0 else last) if isinstance(factor, int) else minimum(first, last)
        high += (last if factor > 0 else first) if isinstance(factor, int) else maximum(first, last)
    return low, high


def _atom_extremes(atom: Atom, lengths: Lengths) -> tuple[Size, Size] | None:
    if isinstance(atom, Symbol):
        return 0, lengths[atom] - 1
    left, right = extremes(atom.left, lengths), extremes(atom.right, lengths)
    if not left or not right or (atom.function == "//" and _moves(atom.right, lengths)):
        return None
    return CALLS[atom.function](left[0], right[0]), CALLS[atom.function](left[1], right[1])
