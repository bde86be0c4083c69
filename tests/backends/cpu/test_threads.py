import ctypes
import threading
import time

import numpy as np
import pytest
from differential import run_natively, tensor
from table_kernels import count, holds_in_forked_child, launch, meet, meeting_threads, output_of_script, run, word

from graphkiln.backends.cpu.executor import table, threads
from graphkiln.backends.cpu.executor.fork_join import MailboxField, PoolField
from graphkiln.backends.cpu.executor.table import Table
from graphkiln.backends.cpu.executor.workspace import Workspace
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.driver import compile_program
from graphkiln.ir import Graph


def test_the_own_pool_keeps_its_threads_and_is_rebuilt_after_a_fork(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads.Pool(may_borrow=False))
    assert meeting_threads(2) < meeting_threads(3) == meeting_threads(3)
    assert holds_in_forked_child(lambda: len(meeting_threads(3)) == 3)


def test_openmp_may_give_a_smaller_team_and_is_avoided_after_a_fork():
    pytest.importorskip("torch")
    script = """
        import os, signal
        os.environ["OMP_THREAD_LIMIT"] = "2"
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()

        if not os.fork():  # This child imports graphkiln only after the fork.
            signal.alarm(60)
            from table_kernels import meeting_threads
            os._exit(len(meeting_threads(3)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))

        from table_kernels import *
        from graphkiln.backends.cpu.executor import threads
        threads.usable_cpus = lambda: 8
        print(run([launch(count, word(0), tiles=5)], threads=5, words=5))
        print(holds_in_forked_child(lambda: len(meeting_threads(3)) == 3))
    """
    assert output_of_script(script).splitlines() == ["3", "(0, [1, 1, 1, 1, 1])", "True"]


def test_a_process_without_torch_exits_cleanly_in_the_middle_of_a_run():
    script = """
        import sys, threading
        from table_kernels import *
        from graphkiln.backends.cpu.executor.table import Host, Jump, Label

        started = threading.Event()
        tasks = [Host(0), Label(0), launch(count, word(0), tiles=8), Jump(0)]
        threading.Thread(target=run, args=(tasks, 2, 8, (), lambda _: started.set()), daemon=True).start()
        started.wait()
        print("torch" in sys.modules)
    """
    assert output_of_script(script) == "False"


def test_callers_that_overlap_divide_the_cpus(monkeypatch):
    """One caller waits inside its run, while the others ask for all six CPUs, or for two."""
    monkeypatch.setattr(threads, "usable_cpus", lambda: 6)
    monkeypatch.setattr(threads, "_pool", pool := threads.Pool(may_borrow=False))
    workspace = Workspace(8, 0, 0, 2)
    arrivals = workspace.arena.view(np.int64)
    waiting = threading.Thread(target=Table([launch(meet, word(0), 99, tiles=2)]).run, args=(workspace, [], 2, None))
    waiting.start()
    try:
        while arrivals[0] < 2:
            time.sleep(0.001)
        assert team_of(6) == 3
        assert team_of(2) == 2
        assert len(meeting_threads(3)) == 3
        assert pool._words[PoolField.WORKERS] == 5
    finally:
        arrivals[0] = 99
        waiting.join()
    assert [team_of(6) for _ in range(5)][-2:] == [6, 6]


def team_of(wanted):
    """The number of members that `fork_join` settles on."""
    counts, team = [], threads.team_address(wanted)
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda arguments, thread, count: counts.append(count))
    fork_join = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(ctypes.c_int64.from_address(team).value)
    fork_join(team, entry, None, wanted, wanted)
    return counts[0]


def test_a_refused_thread_leaves_its_share_to_the_others(monkeypatch):
    monkeypatch.setattr(threads, "start_thread", lambda function, argument: False)
    monkeypatch.setattr(threads, "_pool", threads.Pool(may_borrow=False))
    assert run([launch(count, word(0), tiles=5)], threads=4, words=5) == (0, [1] * 5)


def test_an_absurd_thread_count_is_not_passed_to_openmp(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(threads, "start_thread", lambda function, argument: False)
    monkeypatch.setattr(threads, "_pool", threads.Pool(may_borrow=True))
    graph = Graph([x := tensor(1 << 16)], [x * 2])
    (doubled,) = run_natively(compile_program(graph, CpuTarget(threads=10**6)), graph, [np.ones(1 << 16, "f")])
    assert (doubled == 2).all()


def test_a_sleeping_worker_wakes_for_each_call(monkeypatch):
    monkeypatch.setattr(threads, "_pool", pool := threads.Pool(may_borrow=False))
    for _ in range(3):
        assert len(meeting_threads(2)) == 2
        while not pool._words[PoolField.MAILBOXES + MailboxField.IS_ASLEEP]:
            time.sleep(0.001)


@pytest.mark.parametrize("wanted", [1, 3])
def test_a_target_can_keep_its_thread_count(monkeypatch, wanted):
    counts, x = [], tensor(1 << 16)
    monkeypatch.setattr(table, "team_address", lambda size: counts.append(size) or threads.team_address(size))
    graph = Graph([x], [x * 2])
    (doubled,) = run_natively(compile_program(graph, CpuTarget.with_threads(wanted)), graph, [np.ones(1 << 16, "f")])
    assert (doubled == 2).all()
    assert counts == [wanted] * (wanted > 1)
