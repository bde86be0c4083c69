import random
from itertools import combinations, pairwise, product

import pytest

from graphkiln.memory.checker import PlacementError, check_placement
from graphkiln.memory.constraints import Constraints, place_constrained
from graphkiln.memory.offsets import Buffer, Placement, place
from graphkiln.memory.streams import Task


def random_case(generator, count, sizes, steps=12):
    def groups():
        return [generator.sample(range(count), generator.randint(2, 3)) for _ in range(generator.randrange(3))]

    firsts = generator.choices(range(steps), k=count)
    buffers = [Buffer(generator.choice(sizes), n, min(n + generator.randrange(3), steps - 1)) for n in firsts]
    if generator.random() < 0.3:
        return buffers, Constraints(groups(), groups())
    tasks = [
        Task(generator.choice([0, 1, 7]), tuple(generator.sample(range(n), min(n, generator.randrange(3)))))
        for n in range(steps)
    ]
    users = {n: [generator.randint(each.first, each.last)] for n, each in enumerate(buffers)}
    return buffers, Constraints(groups(), groups(), tasks, users)


def closure(pairs):
    while more := {(a, d) for a, b in pairs for c, d in pairs if b == c} - pairs:
        pairs |= more
    return pairs


def brute_force(buffers, constraints, alignment):
    """A test of offsets that is written straight from the definitions."""
    tasks = constraints.tasks or [Task(0)] * 12
    before = closure(
        {
            (a, b)
            for a, b in combinations(range(len(tasks)), 2)
            if tasks[a].stream == tasks[b].stream or a in tasks[b].waits_for
        }
    )
    aliased = closure({pair for group in constraints.aliases for pair in product(group, repeat=2)})
    sizes = [-(-each.size // alignment) * alignment for each in buffers]

    def ends_before(a, b):
        users = buffers[a].first, buffers[a].last, *constraints.other_users.get(a, ())
        return all((user, buffers[b].first) in before for user in users)

    def is_valid(at):
        return (
            all(at[a] == at[b] for a, b in aliased)
            and all(at[a] + sizes[a] == at[b] for group in constraints.contiguous for a, b in pairwise(group))
            and all(
                (a, b) in aliased or ends_before(a, b) or ends_before(b, a)
                for a, b in combinations(range(len(buffers)), 2)
                if max(at[a], at[b]) < min(at[a] + sizes[a], at[b] + sizes[b])
            )
        )

    return is_valid


def test_random_placements_keep_every_constraint():
    generator, solved = random.Random(0), 0
    for _ in range(400):
        buffers, constraints = random_case(generator, 20, [0, 1, 64, 100, 4096, 3 << 31])
        alignment = generator.choice([1, 64, 512])
        try:
            placement = place_constrained(buffers, constraints, alignment)
        except ValueError as error:
            assert str(error).startswith("The groups")
            continue
        assert brute_force(buffers, constraints, alignment)(placement.offsets)
        check_placement(buffers, placement, alignment, constraints)
        solved += 1
    assert solved > 300


def test_groups_are_refused_only_when_no_offsets_satisfy_them():
    generator, verdicts = random.Random(1), set()
    for _ in range(150):
        buffers, constraints = random_case(generator, 4, [0, 1, 2])
        verdicts.add(possible := any(map(brute_force(buffers, constraints, 1), product(range(7), repeat=4))))
        if possible:
            check_placement(buffers, place_constrained(buffers, constraints, 1), 1, constraints)
        else:
            with pytest.raises(ValueError, match="The groups"):
                place_constrained(buffers, constraints, 1)
    assert verdicts == {True, False}


def test_the_checker_agrees_with_brute_force():
    generator, verdicts = random.Random(2), set()
    for _ in range(150):
        buffers, constraints = random_case(generator, 4, [0, 1, 2])
        is_valid = brute_force(buffers, constraints, 1)
        for offsets in product(range(3), repeat=4):
            verdicts.add(valid := is_valid(offsets))
            if valid:
                check_placement(buffers, Placement(offsets, 4), 1, constraints)
            else:
                with pytest.raises(PlacementError):
                    check_placement(buffers, Placement(offsets, 4), 1, constraints)
    assert verdicts == {True, False}


def test_chained_collectives_work_in_place():
    buffers = [Buffer(size, step, step + 1) for step in range(2) for size in (100, 0, 5 << 30)]
    constraints = Constraints(aliases=[(0, 3), (2, 5)], contiguous=[(0, 1), (1, 2), (3, 4, 5)])
    assert place_constrained(buffers, constraints) == Placement((0, 128, 128) * 2, 128 + (5 << 30))


def test_memory_is_reused_between_the_members_of_a_group():
    buffers = [Buffer(128, 0, 0), Buffer(64, 0, 3), Buffer(128, 1, 3)]
    assert place_constrained(buffers, Constraints(contiguous=[(0, 1)])) == Placement((0, 128, 0), 192)


@pytest.mark.parametrize(("waits_for", "height"), [((), 128), ((0,), 128), ((1,), 64)])
def test_another_stream_reuses_memory_only_after_waiting_for_its_last_user(waits_for, height):
    constraints = Constraints(tasks=[Task(0), Task(0), Task(1, waits_for)])
    assert place_constrained([Buffer(64, 0, 1), Buffer(64, 2, 2)], constraints).height == height


@pytest.mark.parametrize("buffers", [[], [Buffer(1, 0, 1), Buffer(2, 1, 2)]])
def test_no_constraints_mean_plain_placement(buffers):
    assert place_constrained(buffers, Constraints()) == place(buffers)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (Constraints(aliases=[(0, 1)], contiguous=[(0, 1)]), "two distances"),
        (Constraints(contiguous=[(0, 1), (0, 2)]), "overlap buffers 2 and 1"),
        (Constraints(aliases=[(0, -1)]), "there are 3"),
        (Constraints(tasks=[Task(0, (1,)), Task(1)]), "only for earlier tasks"),
        (Constraints(tasks=[Task(0)]), "Buffer 0 names tasks"),
        (Constraints(aliases=[(0, 1)], other_users={0: [1]}), "no tasks"),
    ],
)
def test_bad_constraints_are_explained(constraints, message):
    with pytest.raises(ValueError, match=message):
        place_constrained([Buffer(64, 0, 1)] * 3, constraints)


@pytest.mark.parametrize("tasks", [(), [Task(0)] * 8])
def test_what_a_loop_reads_from_outside_survives_every_trip(tasks):
    buffers = [Buffer(64, 0, 3), Buffer(64, 4, 5), Buffer(64, 7, 7)]
    nested = Constraints(tasks=tasks, loops=[(2, 3), (1, 6)])
    straight = place_constrained(buffers, Constraints(tasks=tasks))
    assert straight.height == 64
    with pytest.raises(ValueError, match="overlaps"):
        check_placement(buffers, straight, constraints=nested)
    placement = place_constrained(buffers, nested)
    check_placement(buffers, placement, constraints=nested)
    assert placement.height == 128
