from collections import Counter

import pytest

from graphkiln.backends.cpu.executor.thread_tuner import ThreadTuner


def runs_by_threads(tuner, runs, milliseconds):
    counts = Counter()
    for _ in range(runs):
        counts[threads := max(milliseconds) >> tuner.halvings] += 1
        tuner.note(milliseconds[threads] / 1e3, threads)
    return counts


@pytest.mark.parametrize(
    ("milliseconds", "expected"),
    [
        ({2: 0.3, 1: 0.2}, {2: 5, 1: 995}),
        ({2: 0.2, 1: 0.25}, {2: 995, 1: 5}),
        ({2: 0.1, 1: 0.9}, {2: 999, 1: 1}),
        ({2: 5, 1: 1}, {2: 1000}),
        ({1: 0.1}, {1: 1000}),
        ({16: 0.4, 8: 0.3, 4: 0.2, 2: 0.35, 1: 0.6}, {16: 5, 8: 5, 4: 989, 2: 1}),
        ({6: 0.3, 3: 0.35, 1: 0.2}, {6: 5, 3: 5, 1: 990}),
    ],
)
def test_a_short_program_takes_the_quickest_way_after_a_brief_trial(milliseconds, expected):
    assert runs_by_threads(ThreadTuner(), 1000, milliseconds) == expected


def test_the_choice_follows_a_change_in_the_machine():
    tuner = ThreadTuner()
    runs_by_threads(tuner, 500, {2: 0.3, 1: 0.2})
    runs_by_threads(tuner, 600, {2: 0.1, 1: 0.2})
    assert tuner.halvings == 0
