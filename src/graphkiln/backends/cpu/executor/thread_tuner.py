"""Autotunes how many of its threads a short program runs on. No result depends on the choice.

Handing data between cores can take several times as long on one host as on another, or from one minute to the next.
"""

from statistics import median

_TRIAL_RUNS = 5
_PERIOD = 1024  # runs
_LONGEST_SECONDS = 1e-3


class ThreadTuner:
    """Periodically times a few runs on all threads, then on half of them, and so on, and keeps the quickest way.

    Calls that overlap can only spoil a measurement, so there is no lock.
    """

    def __init__(self) -> None:
        self.halvings = 0  # of the number of threads
        self._times: list[float] = []
        self._best = 0.0, 0  # seconds and halvings
        self._runs_to_next_trial = 0

    def note(self, seconds: float, threads: int) -> None:
        """Takes the run that `halvings` was last read for."""
        if self._runs_to_next_trial > 0:
            self._runs_to_next_trial -= 1
            if self._runs_to_next_trial <= 0:
                self.halvings = 0
            return
        times, best_seconds = self._times, self._best[0]
        times.append(seconds)
        is_hopeless = self.halvings > 0 and min(times) > 1.5 * best_seconds
        if len(times) < _TRIAL_RUNS and not is_hopeless:
            return
        self._times, trial = [], (median(times), self.halvings)
        self._best = min(self._best, trial) if self.halvings else trial
        if is_hopeless or threads == 1 or self._best[0] > _LONGEST_SECONDS:
            self.halvings, self._runs_to_next_trial = self._best[1], _PERIOD
        else:
            self.halvings += 1
