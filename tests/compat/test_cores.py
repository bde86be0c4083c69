"""The default number of threads and their places, on machines that are described as Linux describes them."""

import os
import sys
from types import SimpleNamespace

import pytest
from table_kernels import output_of_script

from graphkiln.compat.system import cores, linux
from graphkiln.compat.system.topology import HardwareThread, in_pinning_order, useful_cores


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def for_each_cpu(name, texts):
    return {f"system/cpu/cpu{number}/{name}": f"{text}\n" for number, text in enumerate(texts)}


SIBLINGS = "topology/thread_siblings_list"
# Two nodes of two cache groups, with two cores in each. The second hyperthreads are numbered from 8.
SERVER = {
    **for_each_cpu(SIBLINGS, (f"{n % 8},{n % 8 + 8}" for n in range(16))),
    **for_each_cpu("cache/index3/shared_cpu_list", (f"{n & 6}-{n & 6 | 1},{n & 6 | 8}-{n & 6 | 9}" for n in range(16))),
    "system/node/node0/cpulist": "0-3,8-11\n",
    "system/node/node1/cpulist": "4-7,12-15\n",
    "system/node/node2/cpulist": "\n",
}
LAPTOP = {**for_each_cpu(SIBLINGS, ["0-1", "0-1", "2-3", "2-3", *range(4, 12)]), "cpu_atom/cpus": "4-11\n"}
BIG_LITTLE = for_each_cpu("cpu_capacity", [414] * 4 + [1024] * 4)


@pytest.mark.parametrize(
    ("files", "cpus", "expected"),
    [
        (SERVER, range(16), 8),
        (SERVER, [0, 1, 8, 2], 3),
        (SERVER, [0, 8], 2),
        (LAPTOP, range(12), 10),
        (LAPTOP, range(6), 2),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, range(4), 4),
        ({}, range(5), 5),
    ],
)
def test_useful_cores(tmp_path, files, cpus, expected):
    write(tmp_path, files)
    assert useful_cores(linux.describe_cpus(cpus, tmp_path)) == expected


@pytest.mark.parametrize(
    ("files", "count", "spread", "expected"),
    [
        (SERVER, 16, False, [*range(16)]),
        (SERVER, 16, True, [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]),
        (LAPTOP, 6, False, [0, 2, 4, 5, 1, 3]),
        (BIG_LITTLE, 8, False, [4, 5, 6, 7, 0, 1, 2, 3]),
        ({"system/node/node0/cpulist": "0,2", "system/node/node1/cpulist": "1,3"}, 4, False, [0, 2, 1, 3]),
    ],
)
def test_pinning_order(tmp_path, files, count, spread, expected):
    write(tmp_path, files)
    assert in_pinning_order(linux.describe_cpus(range(count), tmp_path), spread) == expected


@pytest.fixture
def sixteen_hyperthreads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    monkeypatch.setattr(cores, "describe_cpus", lambda numbers: [HardwareThread(n, n // 2) for n in numbers])
    for name in ("_requested_threads", "_useful_cores"):
        monkeypatch.setattr(cores, name, getattr(cores, name).__wrapped__)
    monkeypatch.setattr(cores, "quota_cores", lambda: 99)
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize(
    ("torch_threads", "variable", "quota", "expected"),
    [
        (None, "", 99, 8),
        (None, "", 1, 1),
        (None, "3", 99, 3),
        (None, " 12,2", 99, 12),
        (None, "64", 99, 16),
        (None, "64", 5, 5),
        (4, "2", 99, 4),
        (32, "", 99, 16),
        (4, "", 3, 3),
    ],
)
def test_default_threads(monkeypatch, sixteen_hyperthreads, torch_threads, variable, quota, expected):
    monkeypatch.setitem(sys.modules, "torch", torch_threads and SimpleNamespace(get_num_threads=lambda: torch_threads))
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(cores, "quota_cores", lambda: quota)
    assert cores.default_threads() == expected


@pytest.mark.parametrize("variable", ["0", "-2", "many"])
def test_a_thread_count_that_makes_no_sense_is_ignored_aloud(monkeypatch, sixteen_hyperthreads, variable):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with pytest.warns(UserWarning, match=f"OMP_NUM_THREADS='{variable}'"):
        assert cores.default_threads() == 8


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
    write(tmp_path, {"membership": membership, **files})
    assert linux.quota_cores(tmp_path / "membership", tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux" or len(cores.thread_cores()) < 2, reason="needs two cores to pin to")
@pytest.mark.parametrize(("policy", "expected"), [("", "2 2"), ("false", "2 2"), ("close", "2 1")])
def test_workers_are_pinned_only_on_request(policy, expected):
    script = f"""
        import os
        os.environ["OMP_PROC_BIND"] = {policy!r}
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        from graphkiln.backends.cpu.executor import threads
        before = set(os.listdir("/proc/self/task"))
        threads.team_address(2)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(worker))))
    """
    assert output_of_script(script) == expected
