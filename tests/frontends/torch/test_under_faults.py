"""Compiled functions under faults of the cache, of other processes and of other threads."""

import multiprocessing
import os
import resource
import signal
import stat
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from against_eager import Traced, kilned, with_gradients
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from graphkiln.compiler import driver
from graphkiln.frontends.torch.tracing import trace as tracing
from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.runtime import cache

FORK = multiprocessing.get_context("fork")


def layer(x, weight):
    return (x * weight).tanh().softmax(1) * 2


def check_layer():
    torch._dynamo.reset()
    trace_cache._in_memory.clear()
    inputs = torch.randn(5, 17), torch.randn(17)
    torch.testing.assert_close(kilned(layer)(*inputs), layer(*inputs))


def check_without_compiling():
    driver._build = tracing._import = None
    check_layer()


def exit_codes(*functions):
    """Runs each in a process of its own, all at once."""

    def run(function):
        torch.set_num_threads(1)  # PyTorch's own threads do not survive a fork.
        function()

    processes = [FORK.Process(target=run, args=(each,), daemon=True) for each in functions]
    for each in processes:
        each.start()
    for each in processes:
        each.join(300)
    return [each.exitcode for each in processes]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    check_layer()  # The children then inherit all that PyTorch imports.
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_eight_processes_fill_one_cache_at_once(folder):
    barrier = FORK.Barrier(8)

    def fill():
        warnings.filterwarnings("error", "graphkiln cannot write")
        barrier.wait()
        check_layer()

    assert exit_codes(*[fill] * 8) == [0] * 8
    assert exit_codes(check_without_compiling) == [0]
    assert {each.path for each in cache.entries()} == set(folder.glob("*/*"))
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))} == {0o700, 0o600}


@pytest.mark.parametrize("kind", ["traces", "objects", "plans"])
def test_a_process_killed_while_it_writes_leaves_only_a_draft_that_expires(folder, kind):
    def die_in_the_middle():
        def write(*entry, write=cache.write):
            if entry[0] == kind:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            write(*entry)

        cache.write = write
        check_layer()

    assert exit_codes(die_in_the_middle) == [-signal.SIGXFSZ]
    (draft,) = (folder / kind).iterdir()
    assert draft.stat().st_size == 100
    assert exit_codes(check_layer) == [0]
    assert draft not in {each.path for each in cache.entries()}
    os.utime(draft, (0, 0))
    assert cache.entries()[0].path == draft


def test_a_full_cache_warns_and_keeps_no_part(folder):
    def run_out_of_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.warns(UserWarning, match="cannot write to its cache"):
            check_layer()

    assert exit_codes(run_out_of_room) == [0]
    assert not list(folder.glob("*/*"))


def test_a_read_only_cache_serves_what_it_has_and_warns_of_the_rest(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    def read_only(function):
        # Permissions would not stop the superuser.
        os.open = os.utime = os.mkdir = refuse
        function()

    def compile_more():
        with pytest.warns(UserWarning, match="Read-only file system"):
            assert kilned(lambda x: x + 3)(torch.ones(2)).tolist() == [4, 4]

    assert exit_codes(check_layer) == [0]
    assert exit_codes(lambda: read_only(check_without_compiling), lambda: read_only(compile_more)) == [0, 0]


def test_a_damaged_cache_is_filled_again(folder):
    damages = [lambda x: x[: len(x) // 2], lambda x: x[:-9] + bytes(9) + b"!", lambda x: b""]
    assert exit_codes(check_layer) == [0]
    for kind, damage in zip(["objects", "plans", "traces"], damages, strict=True):
        for path in (folder / kind).iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert exit_codes(check_layer) == [0]
    assert exit_codes(check_without_compiling) == [0]


def test_a_cache_too_small_for_one_program_stays_within_its_limit(folder, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_BYTES", "3000")
    assert exit_codes(check_layer, check_layer) == [0, 0]
    assert sum(each.stat().st_size for each in folder.glob("*/*")) <= 3000


@pytest.mark.parametrize("gradients", [False, True])
@torch._dynamo.config.patch(assume_static_by_default=True)  # On 2.11, `dynamic=True` in several threads leaves it off.
def test_many_threads_make_the_first_calls_at_many_sizes_and_keep_their_errors(gradients):
    def look_up(table, rows):
        return (table[rows] * 2).softmax(1).cumsum(0)

    compiled, barrier = with_gradients(kilned(look_up, dynamic=True)), threading.Barrier(8)

    def work(thread):
        generator = torch.Generator().manual_seed(thread)
        barrier.wait()
        for step in range(25):
            table = torch.randn(40, 50 + step % 3, generator=generator, requires_grad=gradients)
            rows = torch.randint(0, 40, (2 + 60 * thread + step % 5,), generator=generator) + 40 * (step == thread)
            if step == thread:
                with pytest.raises(IndexError):
                    compiled(table, rows)
            else:
                expected = with_gradients(look_up)(table, rows)
                torch.testing.assert_close(compiled(table, rows), expected, rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert not is_in_torch_dispatch_mode()


def test_threads_that_trace_at_once_leave_pytorch_as_it_was():
    """PyTorch saves and restores process-wide flags around each dispatch mode, which works only if they nest."""
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def first(x):
        first_began.set()
        second_began.wait(0.5)
        return x + 1

    def second(x):
        second_began.set()
        first_ended.wait(60)
        return x + 2

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(Traced(first), torch.zeros(()))]
        calls[0].add_done_callback(lambda _: first_ended.set())
        first_began.wait(60)
        calls.append(pool.submit(Traced(second), torch.zeros(())))
        assert [each.result()[0].item() for each in calls] == [1, 2]
    assert not is_in_torch_dispatch_mode()
