"""Small kernels for the tests of the task table."""

import os
import signal
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.executor.atomics import Words, wait_until
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.executor.table import Argument, KernelCall, Launch, Table
from graphkiln.backends.cpu.executor.workspace import ARENA_SLOT, ZERO_SLOT, Workspace
from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir.dtypes import DType


def count(function, arguments, first, stop):
    """counts[unit] += 1"""
    with function.loop(first, stop) as unit:
        Words.at_address(arguments[0]).add(unit, 1)


def mix(function, arguments, first, stop):
    """target[unit] = 3 * target[unit] + source[last - unit] + 1, which shows any change of order."""
    target, source = Words.at_address(arguments[0]), Words.at_address(arguments[1])
    with function.loop(first, stop) as unit:
        target[unit] = target[unit] * 3 + source[arguments[2] - unit] + 1


def record_range(function, arguments, first, stop):
    Words.at_address(arguments[0])[first] = stop


def record_arguments(function, arguments, first, stop):
    """Copies as many arguments as the second one says to the first."""
    with function.loop(0, arguments[1]) as index:
        Words.at_address(arguments[0])[index] = arguments[index + 2]


def copy_word(function, arguments, first, stop):
    Words.at_address(arguments[0])[0] = Words.at_address(arguments[1])[0]


def is_below(function, arguments, first, stop):
    below = Words.at_address(arguments[1])[0] < arguments[2]
    Words.at_address(arguments[0]).start.store(below.convert("zext", DType.U8))


def fail(function, arguments, first, stop):
    function.instruction(f"atomicrmw max {Words.at_address(arguments[0]).start}, {arguments[1]} seq_cst")


def meet(function, arguments, first, stop):
    """Returns once as many chunks as the second argument says are running at once."""
    arrivals = Words.at_address(arguments[0])
    arrivals.add(0, 1)
    wait_until(function, lambda: arrivals.observe(0) >= arguments[1])


def record_thread(function, arguments, first, stop):
    Words.at_address(arguments[0])[first] = function.call("pthread_self", [], DType.I64)


def halve(function, arguments, first, stop):
    cell = Words.at_address(arguments[0]).at(first)
    cell.store(cell.load(DType.F64) * 0.5)


def module_text(body):
    function = LlvmFunction(body.__name__, host_cpu())
    arguments = Words(function.pointer_parameter())
    body(function, arguments, function.integer_parameter(), function.integer_parameter())
    return function.module_text()


@cache
def library(body):
    return Library({body.__name__: assemble(module_text(body), host_cpu())})


def word(index, per_tile=0):
    """The address of a word of the arena."""
    return Argument(ARENA_SLOT, 8 * index, 8 * per_tile)


def call(body, *arguments, units=1):
    arguments = tuple(Argument(ZERO_SLOT, item) if isinstance(item, int) else item for item in arguments)
    return KernelCall(library(body).address(body.__name__), arguments, units)


def launch(body, *arguments, tiles=1, chunks=None, units=1):
    return Launch((call(body, *arguments, units=units),), tiles, chunks or tiles)


def run(tasks, threads, words=64, addresses=(), on_host=None):
    """Returns the status and the arena's words."""
    workspace = Workspace(8 * words, 64, len(addresses), threads)
    status = Table(tasks).run(workspace, addresses, threads, on_host)
    return status, workspace.arena.view(np.int64).tolist()


def meeting_threads(threads):
    """The threads that take part in a launch that cannot end without all of them."""
    calls = call(meet, word(threads), threads), call(record_thread, word(0))
    return set(run([Launch(calls, threads, threads)], threads)[1][:threads])


def holds_in_forked_child(predicate):
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # A hang becomes a failure.
            os._exit(0 if predicate() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def output_of_script(source):
    """Runs `source` in a fresh interpreter that can import this module, and requires a clean exit."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
