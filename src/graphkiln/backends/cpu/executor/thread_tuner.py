"""Autotunes whether a short program runs on one thread or on all. No result depends on the choice.

Handing data between cores can take several times as long on one host as on another, or from one minute to the next.
"""

from statistics import median

_TRIAL_RUNS = 5
_PERIOD = 1024  # runs
_LONGEST_SECONDS = 1e-3


class ThreadTuner:
    """Periodically times a few runs on all threads, then a few on one, and keeps the quicker way.

    Calls that overlap can only spoil a measurement, so there is no lock.
    """

    def __init__(self) -> None:
        self.is_alone = False
        self._team: list[float] = []
        self._alone: list[float] = []
        self._runs_to_next_trial = 0

    def note(self, seconds: float) -> None:
        """Takes the time of the run that `is_alone` was last read for."""
        if self._runs_to_next_trial > 0:
            self._runs_to_next_trial -= 1
            self.is_alone &= self._runs_to_next_trial > 0
            return
        team, alone = self._team, self._alone
        (alone if self.is_alone else team).append(seconds)
        if len(team) < _TRIAL_RUNS:
            return
        usual = median(team)
        self.is_alone = usual < _LONGEST_SECONDS and min(alone, default=0) < 2 * usual
        if not self.is_alone or len(alone) >= _TRIAL_RUNS:
            self.is_alone = self.is_alone and median(alone) < usual
            self._team, self._alone, self._runs_to_next_trial = [], [], _PERIOD
