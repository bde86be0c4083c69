import pytest

from graphkiln.backends.cpu.executor.thread_tuner import ThreadTuner


def runs_alone(tuner, runs, team, alone):
    count = 0
    for _ in range(runs):
        count += tuner.is_alone
        tuner.note(alone if tuner.is_alone else team)
    return count


@pytest.mark.parametrize(
    ("team", "alone", "expected"), [(3e-4, 2e-4, 995), (2e-4, 3e-4, 5), (1e-4, 9e-4, 1), (5e-3, 1e-3, 0)]
)
def test_a_short_program_takes_the_quicker_way_after_a_brief_trial(team, alone, expected):
    assert runs_alone(ThreadTuner(), 1000, team, alone) == expected


def test_the_choice_follows_a_change_in_the_machine():
    tuner = ThreadTuner()
    runs_alone(tuner, 500, team=3e-4, alone=2e-4)
    runs_alone(tuner, 600, team=1e-4, alone=2e-4)
    assert not tuner.is_alone
