"""Runs programs in another process, so that a crash or a hang is one more failure."""

import gc
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from fuzzing.generator import Generator
from fuzzing.oracle import Verdict, check
from fuzzing.shrink import inputs_for_values, shrink

_MOST_CPU_SECONDS = 30


def _limited(threads, function, argument):
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)  # The signal kills a child that hangs.
    torch.set_num_threads(threads)
    return function(argument)


def _generate(seed):
    return Generator(seed).program()


class Child:
    """The subprocess that runs the programs. It is restarted when it dies."""

    def __init__(self):
        self.threads, self._pool = 1, None

    def _call(self, function, argument):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.freeze)
        return self._pool.submit(_limited, self.threads, function, argument).result()

    def generate(self, seed):
        return self._call(_generate, seed)

    def check(self, program):
        try:
            return self._call(check, program)
        except BrokenProcessPool:
            self.end()
            return Verdict("crash", "the process died or hung")

    def shrunk_script(self, program, verdict):
        stand_ins = self._call(inputs_for_values, program)
        small = shrink(program, lambda smaller: self.check(smaller).outcome == verdict.outcome, stand_ins)
        return f"# {verdict.outcome}: {self.check(small).detail}\n{small.script()}"

    def end(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
