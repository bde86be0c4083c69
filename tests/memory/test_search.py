import random
from itertools import permutations

import numpy as np
import pytest

from graphkiln.memory.checker import check_placement
from graphkiln.memory.offsets import THOROUGH, Buffer, Effort, Placement, lower_bound, place
from graphkiln.memory.problem import Problem
from graphkiln.memory.search import Budget, search

GREEDY = Effort(work=0, tolerance=0)

# Every step holds 4 bytes, yet no placement is lower than 5.
ABOVE_THE_BOUND = [
    Buffer(*fields)
    for fields in [(2, 0, 0), (2, 0, 1), (1, 1, 2), (1, 1, 3), (1, 2, 2), (1, 2, 3), (2, 3, 4), (2, 4, 4)]
]


def tiling(seed, count=60, height=1000, steps=40):
    """Buffers cut from a full rectangle, so that a placement with no waste exists."""
    generator, buffers = random.Random(seed), []
    live = [(height, 0)]  # (size, first), from the bottom up
    for step in range(steps):
        position = generator.randrange(max(len(live) - 1, 1))
        ended = live[position : position + 2]
        buffers += [Buffer(size, first, step) for size, first in ended]
        room = sum(size for size, _ in ended)
        cuts = sorted(generator.sample(range(1, room), min(room - 1, 1 + (len(live) < count // 6))))
        pieces = np.diff([0, *cuts, room]).tolist()
        live[position : position + 2] = [(size, step + 1) for size in pieces]
    return buffers + [Buffer(size, first, steps) for size, first in live]


def optimum(buffers):
    """Some order of dropping the buffers onto the skyline gives the lowest placement."""

    def height(order):
        skyline = [0] * 8
        for buffer in order:
            span = slice(buffer.first, buffer.last + 1)
            skyline[span] = [max(skyline[span]) + buffer.size] * len(skyline[span])
        return max(skyline)

    return min(map(height, permutations(buffers)))


def problem_of(buffers):
    return Problem.of(*np.array([(each.size, each.first, each.last + 1) for each in buffers]).T)


@pytest.mark.parametrize("seed", range(60))
def test_the_search_agrees_with_trying_every_order(seed):
    generator = random.Random(seed)
    buffers = [Buffer(generator.randint(1, 9), *sorted(generator.choices(range(7), k=2))) for _ in range(6)]
    lowest = optimum(buffers)
    found = search(problem_of(buffers), lowest, Budget(10**9))
    check_placement(buffers, Placement(tuple(found), lowest), 1)
    assert search(problem_of(buffers), lowest - 1, Budget(10**9)) is None


def test_a_bound_that_cannot_be_reached_is_given_up_early():
    budget = Budget(10**9)
    assert search(problem_of(ABOVE_THE_BOUND), lower_bound(ABOVE_THE_BOUND), budget) is None
    assert budget.work > 0.99 * 10**9
    assert place(ABOVE_THE_BOUND, 1, effort=THOROUGH).height == optimum(ABOVE_THE_BOUND) == 5


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("scale", [1, 1 << 33])
def test_the_search_finds_tilings_that_greedy_placement_misses(seed, scale):
    buffers = [Buffer(each.size * scale, each.first, each.last) for each in tiling(seed)]
    placement = place(buffers, 1, effort=THOROUGH)
    check_placement(buffers, placement, 1)
    assert placement.height == 1000 * scale < place(buffers, 1, effort=GREEDY).height


def test_the_order_of_the_buffers_does_not_matter():
    buffers = tiling(0)
    shuffled = random.Random(0).sample(buffers, len(buffers))
    one, other = (set(zip(each, place(each, 1).offsets, strict=True)) for each in (buffers, shuffled))
    assert one == other


def test_the_solver_stops_at_the_capacity():
    buffers = tiling(0)
    greedy = place(buffers, 1, effort=GREEDY)
    assert place(buffers, 1, capacity=greedy.height, effort=THOROUGH) == greedy
    assert place(buffers, 1, capacity=greedy.height - 1, effort=THOROUGH).height < greedy.height
    assert place(buffers, 1, capacity=1, effort=THOROUGH).height == 1000


@pytest.mark.parametrize("work", [10**6, 10**7, 10**8])
def test_any_work_limit_gives_a_valid_and_repeatable_placement(work):
    # Two hard parts in a row, above one buffer that outlives both.
    later = [Buffer(each.size, each.first + 50, each.last + 50) for each in tiling(2, count=120)]
    buffers = [*tiling(1), *later, Buffer(7, 0, 99)]
    placement = place(buffers, 1, effort=Effort(work, 0))
    check_placement(buffers, placement, 1)
    assert placement == place(buffers, 1, effort=Effort(work, 0))
    assert placement.height <= place(buffers, 1, effort=GREEDY).height
