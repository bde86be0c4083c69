import random
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from benchmarks.planner import training_buffers
from graphkiln.memory.checker import PlacementError, check_placement
from graphkiln.memory.greedy import greedy_placements
from graphkiln.memory.offsets import Buffer, Effort, Placement, Stacking, lower_bound, place
from graphkiln.memory.problem import Problem


def random_buffers(generator, count, sizes=(0, 1, 64, 100, 4096, 70_000, 3 << 31)):
    firsts = [generator.randrange(-3, count) for _ in range(count)]
    return [Buffer(generator.choice(sizes), first, first + generator.choice([0, 1, 4, 30])) for first in firsts]


def collide(buffers, placement):
    return any(
        max(a.first, b.first) <= min(a.last, b.last) and max(x, y) < min(x + a.size, y + b.size)
        for (a, x), (b, y) in combinations(zip(buffers, placement.offsets, strict=True), 2)
    )


def test_lifetimes_include_both_ends():
    assert place([Buffer(64, 0, 1), Buffer(64, 1, 2)]).height == 128
    assert place([Buffer(64, 0, 1), Buffer(64, 2, 2)]) == Placement((0, 0), 64)


@pytest.mark.parametrize("buffers", [[], [Buffer(0, 0, 5)]])
def test_nothing_takes_no_room(buffers):
    placement = place(buffers)
    assert placement == Placement((0,) * len(buffers), 0)
    assert lower_bound(buffers) == 0
    assert Stacking(buffers, placement).resize([0] * len(buffers)) == placement


@pytest.mark.parametrize("seed", range(40))
def test_random_placements_are_valid_and_repeatable(seed):
    generator = random.Random(seed)
    buffers, alignment = random_buffers(generator, generator.randint(1, 60)), generator.choice([1, 64, 512])
    placement = place(buffers, alignment)
    check_placement(buffers, placement, alignment)
    peak = max(sum(b.size for b in buffers if b.first <= a.first <= b.last) for a in buffers)
    assert lower_bound(buffers) == peak <= placement.height
    assert place(buffers, alignment) == placement
    assert {type(number) for number in (*placement.offsets, placement.height)} == {int}


@pytest.mark.parametrize("seed", range(20))
def test_every_strategy_is_valid_and_the_lowest_wins(seed):
    buffers = random_buffers(random.Random(seed), 50, sizes=range(64, 6400, 64))
    buffers.sort(key=lambda b: (b.first, b.last, b.size))
    problem, heights = Problem.of(*np.array([(b.size, b.first, b.last + 1) for b in buffers]).T), []
    for candidate in greedy_placements(problem):
        heights.append(max(candidate + problem.sizes))
        check_placement(buffers, Placement(tuple(candidate), heights[-1]), 64)
    assert place(buffers).height <= place(buffers, effort=Effort(0, 0)).height == min(heights)


@pytest.mark.parametrize("layers", [15, 150, 5000])
def test_training_steps_come_near_the_bound(layers):
    buffers = training_buffers(random.Random(layers), layers)
    placement = place(buffers)
    check_placement(buffers, placement, 64)
    assert placement.height <= 1.02 * lower_bound(buffers)


@pytest.mark.parametrize("seed", range(30))
def test_a_stacking_serves_any_sizes(seed):
    generator = random.Random(seed)
    buffers = random_buffers(generator, generator.randint(1, 60))
    placement = place(buffers)
    stacking = Stacking(buffers, placement)
    assert stacking.resize([buffer.size for buffer in buffers]).height <= placement.height
    for _ in range(3):
        sizes = [buffer.size for buffer in random_buffers(generator, len(buffers))]
        resized = [replace(buffer, size=size) for buffer, size in zip(buffers, sizes, strict=True)]
        check_placement(resized, stacking.resize(sizes), 64)


def test_a_stacking_keeps_the_order():
    buffers = [Buffer(64, 0, 1), Buffer(64, 1, 2), Buffer(64, 2, 3)]
    stacking = Stacking(buffers, Placement((0, 64, 0), 128))
    assert stacking.resize([100, 1, 200]) == Placement((0, 256, 0), 320)


def test_a_stacking_that_wastes_much_at_new_sizes_is_given_up():
    buffers, large = [Buffer(0, 0, 0), Buffer(0, 0, 1), Buffer(64, 1, 1)], 64 << 20
    resized = Stacking(buffers, place(buffers)).resize([large, 64, large])
    assert resized.height == large + 64
    check_placement([Buffer(large, 0, 0), Buffer(64, 0, 1), Buffer(large, 1, 1)], resized, 64)


def test_impossible_buffers_are_refused():
    for fields in ((-1, 0, 0), (1, 1, 0)):
        with pytest.raises(ValueError, match="negative size or ends before"):
            Buffer(*fields)
    for sizes in ([], [-1]):
        with pytest.raises(ValueError, match="Expected 1 sizes"):
            Stacking([Buffer(1, 0, 0)], Placement((0,), 64)).resize(sizes)


def test_the_checker_agrees_with_comparing_all_pairs():
    generator, verdicts = random.Random(0), set()
    for _ in range(1000):
        buffers = random_buffers(generator, 6, sizes=range(5))
        placement = Placement(tuple(generator.randrange(16) for _ in buffers), 20)
        verdicts.add(collides := collide(buffers, placement))
        if collides:
            with pytest.raises(PlacementError, match="overlaps"):
                check_placement(buffers, placement, 1)
        else:
            check_placement(buffers, placement, 1)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ((0, 64), r"buffer 0 \(bytes 0 to 100, steps 0 to 2\) with buffer 1 \(bytes 64 to 72"),
        ((0, 100), "not a multiple of 64"),
        ((0, 256), "does not hold buffer 1"),
        ((0, -64), "does not hold buffer 1"),
        ((0,), "2 buffers but 1 offsets"),
    ],
)
def test_the_checker_says_what_is_wrong(positions, message):
    with pytest.raises(PlacementError, match=message):
        check_placement([Buffer(100, 0, 2), Buffer(8, 2, 3)], Placement(positions, 256), 64)
