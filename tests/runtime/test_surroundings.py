"""What the process's environment may lack or impose."""

import os
import subprocess
import sys

import pytest
from table_kernels import output_of_script

import graphkiln

CORES = sorted(os.sched_getaffinity(0))
BOUND = """
    import os
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update({variables})
    os.sched_setaffinity(0, {cores})
    import torch
    from graphkiln.backends.cpu.executor import threads
    from graphkiln.compat import system
    from graphkiln.compat.system import cores
    torch.set_num_threads(2)
    cores.quota_cores = lambda: 99
    before = set(os.listdir("/proc/self/task"))
    threads.Pool(may_borrow=False).address(2)
    started = [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before]
    print(system.default_threads(), len(os.sched_getaffinity(0)), *set(map(len, started)))
"""


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("variables", "cores", "expected"),
    [
        ({"OMP_PROC_BIND": "true"}, CORES[:2], "2 1 1"),
        ({"GOMP_CPU_AFFINITY": " ".join(map(str, CORES))}, CORES[:2], "2 1 2"),
        ({"OMP_PROC_BIND": "true"}, CORES[:1], "1 1 1"),
    ],
)
def test_openmp_binds_the_main_thread_and_not_the_process(variables, cores, expected):
    assert output_of_script(BOUND.format(variables=variables, cores=cores)) == expected


def test_a_user_with_no_home_and_no_entry():
    script = """
        import os, pwd, warnings
        for name in ("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "GRAPHKILN_CACHE_DIR"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        import torch, graphkiln
        compiled = torch.compile(lambda x, index: x[index] + 1, backend="graphkiln", options={"strict": True})
        with warnings.catch_warnings(record=True) as caught:
            print(compiled(torch.ones(2), torch.tensor([1])).item())
            try:
                compiled(torch.ones(2), torch.tensor([2]))
            except IndexError:
                print(sum("no home folder" in str(warning.message) for warning in caught))
    """
    assert output_of_script(script).split() == ["2.0", "1"]


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "graphkiln", "--version"], text=True)
    assert output == f"graphkiln {graphkiln.__version__}\n"
