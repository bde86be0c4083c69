"""Real processes on loopback, which run the same function together. Many tests share one launch."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

SWEEP = bool(os.environ.get("GRAPHKILN_SWEEP"))
in_sweep = pytest.mark.skipif(not SWEEP, reason="it runs in `make sweep`")
LONGEST_SECONDS = 600

# Each rank is forked from one server that has imported these already.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "graphkiln.training.distributed.step", "pytest"])


def _serve(pipe, rank, count, store, timeout, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count, timeout=limit)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        torch._dynamo.reset()
        try:
            pipe.send((None, inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self, count, timeout=120):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = _context.Pipe()
            settings = rank, count, f"{self._folder.name}/store", timeout, dict(os.environ)
            self._processes.append(_context.Process(target=_serve, args=(theirs, *settings)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for each in self._processes:
            each.kill()
            each.join()
        self._folder.cleanup()

    def run(self, function, dying=(), **arguments):
        """What the function returns on each rank but those that are meant to die."""
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        results = []
        for rank, pipe in enumerate(self._pipes):
            if rank not in dying:
                assert pipe.poll(LONGEST_SECONDS), f"rank {rank} hangs"
                error, result = pipe.recv()
                assert not error, f"on rank {rank}:\n{error}"
                results.append(result)
        return results


_launches = {}


def close_launches():
    while _launches:
        _launches.popitem()[1].__exit__()


def run_shared(count, function, **arguments):
    if count not in _launches:
        _launches[count] = Ranks(count)
    try:
        return _launches[count].run(function, **arguments)
    except BaseException:
        close_launches()  # The ranks may be out of step.
        raise


def on_ranks(test):
    """Runs a test's body on two ranks, and in the sweep on four as well."""

    @functools.wraps(test)
    def launch(count, **arguments):
        run_shared(count, test, **arguments)

    own = inspect.signature(test).parameters.values()
    launch.__signature__ = inspect.Signature(
        [inspect.Parameter("count", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own]
    )
    return pytest.mark.parametrize("count", [2, 4] if SWEEP else [2])(launch)
