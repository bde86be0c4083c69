"""Finds input sizes at which an exported model takes another path through its Python, and so needs another graph."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkiln.frontends.model import Condition
from graphkiln.ir.symbolic import Size, Symbol, evaluate, symbols_of

_SEARCHED_SIZES = 1 << 13


def _hold(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> bool:
    return all(evaluate(slack, sizes) >= 0 for slack, _ in conditions)


def tied_to(atom: Symbol, conditions: Sequence[Condition], sizes: Mapping[str, int]) -> list[Symbol]:
    """The symbols that the conditions hold equal to this one, such as the lengths of each layer's past, with it."""
    alike = {x for slack, _ in conditions for x in symbols_of(slack) if sizes[x.name] == sizes[atom.name]} - {atom}
    group = [atom, *sorted(alike, key=lambda other: other.name)]

    def may_grow(members: Sequence[Symbol]) -> bool:
        return _hold(conditions, {**sizes, **{member.name: sizes[atom.name] + 1 for member in members}})

    if may_grow([atom]) or not may_grow(group):
        return [atom]
    for other in group[1:]:
        group = rest if may_grow(rest := [member for member in group if member != other]) else group
    return group


def breaking(slack: Size, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The nearest sizes above one that make a slack negative: by one symbol, by all as equals, or as unequals."""
    atoms = sorted(symbols_of(slack), key=lambda atom: atom.name)
    trials = np.arange(max([2, *(atom.low for atom in atoms)]), _SEARCHED_SIZES)
    for moved, spread in (*(([atom], 0) for atom in atoms), (atoms, 0), (atoms, 1))[: len(atoms) * 2]:
        values = {atom.name: trials + number * spread for number, atom in enumerate(moved)}
        if (found := np.flatnonzero(evaluate(slack, {**sizes, **values}) < 0)).size:
            nearest = found[abs(trials[found] - sizes[moved[0].name]).argmin()]
            yield {**sizes, **{name: int(column[nearest]) for name, column in values.items()}}
