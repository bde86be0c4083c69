import os
import sys
from types import SimpleNamespace

import pytest
from table_kernels import holds_in_forked_child, meeting_threads, output_of_script

from graphkiln.backends.cpu.executor import threads
from graphkiln.compat import system


def test_the_own_pool_keeps_its_threads_and_is_rebuilt_after_a_fork(monkeypatch):
    monkeypatch.setattr(threads, "_openmp_team", lambda: None)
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


@pytest.mark.parametrize(
    ("torch_threads", "cores", "quota", "expected"),
    [(None, 8, 99, 8), (4, 8, 99, 4), (16, 8, 99, 8), (4, 8, 3, 3), (None, 8, 1, 1)],
)
def test_default_threads(monkeypatch, torch_threads, cores, quota, expected):
    torch = torch_threads and SimpleNamespace(get_num_threads=lambda: torch_threads)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(cores)), raising=False)
    monkeypatch.setattr(system, "_quota_cores", lambda: quota)
    assert system.default_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, sys.maxsize),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("2:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "500\n", "cpu/cpu.cfs_period_us": "1000\n"}, 1),
        ("2:cpu:/\n1:pids:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "9\n"}, sys.maxsize),
    ],
)
def test_quotas_of_control_groups(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system._quota_cores(tmp_path / "membership", tmp_path) == expected
