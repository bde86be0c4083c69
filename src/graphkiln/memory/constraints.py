"""Placement under constraints: shared offsets, contiguous groups, several streams and loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from graphkiln.memory.greedy import FIRST_FIT_LIMIT, lowest_gap
from graphkiln.memory.offsets import Buffer, Placement, place
from graphkiln.memory.problem import Flags, Integers, round_up
from graphkiln.memory.streams import StreamOrder, Task

_Rivals = Callable[[int], Flags]
_Link = tuple[int, int, int]  # two buffers, and how far the second lies above the first


@dataclass(frozen=True)
class Constraints:
    """Groups hold positions in the list of buffers. A buffer may be in any number of groups."""

    aliases: Sequence[Sequence[int]] = ()  # Each group has one offset, even while several members are alive.
    contiguous: Sequence[Sequence[int]] = ()  # Each member starts at the aligned end of the one before.
    # With tasks, steps are positions in this list. A buffer's `first` produces it, and its `last` uses it.
    tasks: Sequence[Task] = ()
    other_users: Mapping[int, Sequence[int]] = field(default_factory=dict)  # tasks, by buffer
    # The first and last step of each loop. What a loop reads from outside must survive every trip.
    loops: Sequence[tuple[int, int]] = ()


def place_constrained(buffers: Sequence[Buffer], constraints: Constraints, alignment: int = 64) -> Placement:
    """The lowest of several first-fit placements. Raises ValueError if the groups contradict each other."""
    for group in (*constraints.aliases, *constraints.contiguous, constraints.other_users):
        if not all(0 <= member < len(buffers) for member in group):
            raise ValueError(f"A constraint names buffers {list(group)}, but there are {len(buffers)}.")
    buffers, constraints = _through_loops(buffers, constraints)
    if not buffers or not (constraints.aliases or constraints.contiguous or constraints.tasks):
        return place(buffers, alignment)
    sizes = np.array([round_up(buffer.size, alignment) for buffer in buffers], np.int64)
    alias_links = [(a, b, 0) for group in constraints.aliases for a, b in pairwise(group)]
    chain_links = [(a, b, int(sizes[a])) for group in constraints.contiguous for a, b in pairwise(group)]
    blocks, shifts = _join(len(buffers), alias_links + chain_links)
    rivals = _rivals(buffers, constraints, _join(len(buffers), alias_links)[0])
    for block in blocks:
        _check_block(block, shifts, sizes, rivals)

    extents = np.array([(shifts[block] + sizes[block]).max() for block in blocks])
    firsts = np.array([min(buffers[member].first for member in block) for block in blocks])
    lengths = np.array([max(buffers[member].last for member in block) + 1 for block in blocks]) - firsts
    rankings = [(-extents, -lengths), (-lengths, -extents), (-extents.astype(float) * lengths,)]
    if len(buffers) > FIRST_FIT_LIMIT:
        del rankings[1:]
    orders = ([blocks[number] for number in np.lexsort((firsts, *keys))] for keys in rankings)
    placements = (_first_fit(order, shifts, sizes, rivals) for order in orders)
    return min(placements, key=lambda placement: placement.height)


def _through_loops(buffers: Sequence[Buffer], constraints: Constraints) -> tuple[list[Buffer], Constraints]:
    """Makes the end of a loop one more user of each buffer that the loop reads from outside."""
    longer, users = list(buffers), dict(constraints.other_users)
    for first, last in constraints.loops:
        for number, buffer in enumerate(buffers):
            if buffer.first < first <= buffer.last < last:
                longer[number] = replace(buffer, last=max(last, longer[number].last))
                if constraints.tasks:
                    users[number] = [*users.get(number, ()), buffer.last, last]
    return longer, replace(constraints, other_users=users)


def _join(count: int, links: list[_Link]) -> tuple[list[Integers], Integers]:
    """The rigid blocks that the links form, and each buffer's distance from the bottom of its block."""
    linked: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for low, high, distance in links:
        linked[low].append((high, distance))
        linked[high].append((low, -distance))
    blocks, shifts, seen = [], np.zeros(count, np.int64), set()
    for root in range(count):
        if root in seen:
            continue
        block = [root]
        seen.add(root)
        for member in block:
            for other, distance in linked[member]:
                if other not in seen:
                    seen.add(other)
                    block.append(other)
                    shifts[other] = shifts[member] + distance
                elif shifts[other] != shifts[member] + distance:
                    raise ValueError(f"The groups put buffer {other} at two distances from buffer {member}.")
        shifts[block] -= shifts[block].min()
        blocks.append(np.array(block))
    return blocks, shifts


def _rivals(buffers: Sequence[Buffer], constraints: Constraints, alias_sets: list[Integers]) -> _Rivals:
    """For a buffer, those with which it must share no byte."""
    sizes, firsts, lasts = np.array([(buffer.size, buffer.first, buffer.last) for buffer in buffers]).T.copy()
    users = [(buffer.first, buffer.last, *constraints.other_users.get(n, ())) for n, buffer in enumerate(buffers)]
    if constraints.other_users and not constraints.tasks:
        raise ValueError("The constraints name other users, but no tasks.")
    order = StreamOrder(constraints.tasks, users) if constraints.tasks else None
    occupying = sizes > 0
    aliases = {member: members for members in alias_sets for member in members.tolist()}

    def rivals(buffer: int) -> Flags:
        found: Flags = order.rivals(buffer) if order else (firsts <= lasts[buffer]) & (firsts[buffer] <= lasts)
        found &= occupying & occupying[buffer]
        found[aliases[buffer]] = False
        return found

    return rivals


def _check_block(block: Integers, shifts: Integers, sizes: Integers, rivals: _Rivals) -> None:
    bottoms, tops = shifts[block], shifts[block] + sizes[block]
    for member, bottom, top in zip(block[1:], bottoms[1:], tops[1:], strict=True):
        clashes = block[rivals(member)[block] & (bottoms < top) & (bottom < tops)]
        if len(clashes):
            raise ValueError(f"The groups overlap buffers {clashes[0]} and {member}, which are alive together.")


def _first_fit(blocks: list[Integers], shifts: Integers, sizes: Integers, rivals: _Rivals) -> Placement:
    offsets, placed = np.zeros_like(sizes), np.zeros(len(sizes), np.bool_)
    for block in blocks:
        # Each rival of each member rules out a range of offsets for the block as a whole.
        starts, stops = [], []
        for member in block:
            others = np.flatnonzero(rivals(member) & placed)
            starts.append(offsets[others] - shifts[member] - sizes[member] + 1)
            stops.append(offsets[others] + sizes[others] - shifts[member])
        base = lowest_gap(np.concatenate(starts), np.concatenate(stops).clip(0), 1)
        offsets[block], placed[block] = base + shifts[block], True
    return Placement(tuple(offsets.tolist()), int((offsets + sizes).max()))
