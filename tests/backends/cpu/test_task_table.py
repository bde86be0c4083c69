import copy
import ctypes
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import table_kernels as kernels
from table_kernels import call, launch, run, word

from graphkiln.backends.cpu.executor import table, threads
from graphkiln.backends.cpu.executor.table import Argument, Barrier, Commit, Host, Jump, Label, Launch, Switch, Table
from graphkiln.backends.cpu.executor.workspace import (
    FIRST_FREE_SLOT,
    SCRATCH_SLOT,
    STATUS_SLOT,
    ZERO_SLOT,
    Workspace,
    WorkspacePool,
)

ROW = 24
ROWS = 6
FLAG, COUNTER = ROWS * ROW, ROWS * ROW + 1


@pytest.fixture(params=["own pool", "OpenMP"])
def backend(request, monkeypatch):
    if borrows := request.param == "OpenMP":
        pytest.importorskip("torch")
        assert threads._openmp_functions()
    monkeypatch.setattr(threads, "usable_cpus", lambda: 8)
    monkeypatch.setattr(threads, "_pool", threads.Pool(borrows))


@pytest.fixture(params=[1, 2, 7])
def team_size(request, backend):
    return request.param


def fail(code):
    return launch(kernels.fail, Argument(STATUS_SLOT), code)


def jump_if(flag, label):
    return [Switch(flag, (following := object(), label)), Label(following)]


def random_phases(generator, phases):
    """Tasks whose result shows any missed, repeated or early chunk, and a NumPy model of them."""
    tasks, mixes = [], []
    for _ in range(phases):
        source, *targets = generator.sample(range(ROWS), generator.randint(2, 4))
        for target in targets:
            units = generator.choice([1, 2, 3, ROW])
            tiles = ROW // units
            arguments = word(target * ROW), word(source * ROW), ROW - 1
            chunks = generator.randint(1, tiles)
            tasks.append(launch(kernels.mix, *arguments, tiles=tiles, chunks=chunks, units=units))
            mixes.append((target, source))
        tasks.append(generator.choice([Barrier(), Commit()]))

    def model(rows):
        for target, source in mixes:
            rows[target] = 3 * rows[target] + rows[source, ::-1] + 1

    return tasks, model


def random_loop(seed, iterations):
    """A loop with an if and an else, all of whose jumps read one flag that is written again and again."""
    generator = random.Random(seed)
    (early, early_model), (late, late_model) = random_phases(generator, 3), random_phases(generator, 3)
    switch = generator.randint(0, iterations)
    tasks = [
        Label("top"),
        launch(kernels.is_below, word(FLAG), word(COUNTER), switch),
        *jump_if(word(FLAG), "early"),
        *jump_if(word(FLAG), "early"),
        *late,
        Jump("join"),
        Label("early"),
        *early,
        Label("join"),
        launch(kernels.count, word(COUNTER)),
        Barrier(),
        launch(kernels.is_below, word(FLAG), word(COUNTER), iterations),
        *jump_if(word(FLAG), "top"),
    ]
    rows = np.zeros((ROWS, ROW), np.int64)
    for iteration in range(iterations):
        (early_model if iteration < switch else late_model)(rows)
    return tasks, [*rows.ravel().tolist(), 0, iterations]


@pytest.mark.parametrize("seed", range(4))
def test_random_loops_match_a_model(team_size, seed):
    tasks, expected = random_loop(seed, iterations=200)
    assert run(tasks, team_size, words=len(expected)) == (0, expected)


@pytest.mark.parametrize("members", [[0], [0, 1, 2], [2, 0]])
def test_absent_and_late_members_hold_nobody_up(monkeypatch, members):
    word_type = ctypes.c_int64

    @ctypes.CFUNCTYPE(None, *[word_type] * 5)
    def one_after_another(team, entry, arguments, size, team_size):
        for member in members:
            ctypes.CFUNCTYPE(None, *[word_type] * 3)(entry)(arguments, member, size)

    team = ctypes.cast(one_after_another, ctypes.c_void_p)
    monkeypatch.setattr(table, "team_address", lambda size: ctypes.addressof(team))
    tasks, expected = random_loop(seed=5, iterations=9)
    hosts = []
    assert run([*tasks, Host(4)], 3, words=len(expected), on_host=hosts.append) == (0, expected)
    assert hosts == [4]


def test_overlapping_runs_keep_apart(backend):
    tasks, expected = random_loop(seed=6, iterations=30)
    shared, pool = Table(tasks), WorkspacePool()

    def run_once(_):
        workspace = pool.lease(8 * len(expected), 0, 0, 3)
        workspace.arena[:] = 0
        shared.run(workspace, [], 3, None)
        result = workspace.arena.view(np.int64).tolist()
        pool.release(workspace)
        return result

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(run_once, range(12))) == [expected] * 12


def test_every_member_takes_part(team_size):
    members = kernels.meeting_threads(team_size)
    assert len(members) == team_size
    assert threading.get_ident() in members


def test_launches_between_barriers_overlap(backend):
    tasks = [launch(kernels.meet, word(0), 2)] * 2 + [launch(kernels.count, word(1), tiles=2)]
    assert run(tasks, 2, words=3) == (0, [2, 1, 1])


def test_a_table_of_lone_chunks_needs_no_team(monkeypatch):
    monkeypatch.delattr(table, "team_address")
    tasks = [launch(kernels.record_thread, word(index)) for index in range(3)]
    assert run(tasks, 4, words=3) == (0, [threading.get_ident()] * 3)


def test_a_lone_call_gets_each_chunk_at_once(team_size):
    _, stops = run([launch(kernels.record_range, word(0), tiles=7, chunks=3, units=2)], team_size)
    assert {first: stop for first, stop in enumerate(stops) if stop} == {0: 4, 4: 8, 8: 14}


def test_a_call_with_a_per_tile_argument_gets_one_tile_at_a_time():
    tasks = [launch(kernels.record_range, word(0), Argument(ZERO_SLOT, 0, 1), tiles=3, chunks=1, units=2)]
    assert run(tasks, 1, words=6) == (0, [2, 0, 4, 0, 6, 0])


def test_a_tile_passes_values_through_its_threads_scratch(team_size):
    scratch, tiles = Argument(SCRATCH_SLOT), 2000
    calls = (
        call(kernels.record_arguments, scratch, 1, Argument(ZERO_SLOT, 5, per_tile=3)),
        call(kernels.copy_word, word(0, per_tile=1), scratch),
    )
    _, words = run([Launch(calls, tiles, 50)], team_size, words=tiles)
    assert words == [5 + 3 * tile for tile in range(tiles)]


def test_scratch_is_private_and_aligned(team_size):
    calls = (
        call(kernels.meet, word(team_size), team_size),
        call(kernels.record_arguments, word(0, per_tile=1), 1, Argument(SCRATCH_SLOT)),
    )
    addresses = sorted(run([Launch(calls, team_size, team_size)], team_size)[1][:team_size])
    assert all(address % 64 == 0 for address in addresses)
    assert all(np.diff(addresses) >= 64)


def test_thousands_of_arguments_resolve():
    addresses = [(-1) ** index * (index << 33) for index in range(5000)]
    arguments = [Argument(FIRST_FREE_SLOT + index, -index) for index in range(5000)]
    _, words = run([launch(kernels.record_arguments, word(0), 5000, *arguments)], 1, 5000, addresses)
    assert words == [address - index for index, address in enumerate(addresses)]


@pytest.mark.parametrize("tasks", [[], [Barrier(), Commit(), Label(0)], [Launch((), 4, 2)]])
def test_tables_without_work_succeed(tasks):
    empty = launch(kernels.count, word(0), tiles=0)
    assert run([*tasks, empty], 2, words=1) == (0, [0])


@pytest.mark.parametrize("gate", [Commit(), Host(0)])
def test_a_failed_check_stops_the_run_at_the_gate(team_size, gate):
    counts = launch(kernels.count, word(0), tiles=4)
    assert run([fail(3), fail(9), fail(5), Barrier(), counts, gate, counts], team_size, 4) == (9, [1] * 4)


def test_a_commit_ends_an_endless_loop(team_size):
    tasks = [
        Label("top"),
        Commit(),
        launch(kernels.count, word(1), tiles=3),
        Barrier(),
        launch(kernels.is_below, word(0), word(1), 50),
        *jump_if(word(0), "top"),
        fail(2),
        Jump("top"),
    ]
    assert run(tasks, team_size, words=4) == (2, [0, 50, 50, 50])


def test_a_loop_that_pauses_for_signals_goes_on_where_it_was(team_size):
    slow = Launch((call(kernels.count, word(1)),), 3, 3, cycles=1 << 23)
    tasks = [Label(0), slow, Barrier(), launch(kernels.is_below, word(0), word(1), 50), *jump_if(word(0), 0)]
    assert run(tasks, team_size, words=4) == (0, [0, 50, 50, 50])


def test_each_run_starts_with_a_clear_status():
    workspace = Workspace(0, 0, 1, 1)
    check = Table([launch(kernels.fail, Argument(STATUS_SLOT), Argument(FIRST_FREE_SLOT))])
    assert [check.run(workspace, [code], 1, None) for code in (7, 0, 2)] == [7, 0, 2]


def test_host_ops_see_earlier_work_and_steer_later_work(team_size):
    workspace, seen = Workspace(8 * 5, 0, 0, team_size), []
    words = workspace.arena.view(np.int64)

    def on_host(index):
        seen.append((index, words[1:].tolist()))
        words[0] = len(seen) < 2

    tasks = [Label(0), launch(kernels.count, word(1), tiles=4), Host(8), *jump_if(word(0), 0), Host(3)]
    assert Table(tasks).run(workspace, [], team_size, on_host) == 0
    assert seen == [(8, [1] * 4), (8, [2] * 4), (3, [2] * 4)]


def test_a_workspace_survives_a_host_op_that_raises():
    counts, workspace = launch(kernels.count, word(0), tiles=2), Workspace(16, 0, 0, 2)
    program = Table([counts, Host(0), counts])
    with pytest.raises(ZeroDivisionError):
        program.run(workspace, [], 2, lambda index: 1 / index)
    program.run(workspace, [], 2, abs)
    assert workspace.arena.view(np.int64).tolist() == [3, 3]


@pytest.mark.parametrize("flushes", [True, False])
def test_members_compute_in_the_callers_float_mode(backend, flushes):
    torch = pytest.importorskip("torch")
    kernels.meeting_threads(2)  # New threads would inherit the mode.
    workspace = Workspace(24, 0, 0, 2)
    workspace.arena.view(np.float64)[:2] = sys.float_info.min
    program = Table([Launch((call(kernels.meet, word(2), 2), call(kernels.halve, word(0))), 2, 2)])
    torch.set_flush_denormal(flushes)
    try:
        program.run(workspace, [], 2, None)
    finally:
        torch.set_flush_denormal(False)
    assert workspace.arena.view(np.float64)[:2].tolist() == [0 if flushes else sys.float_info.min / 2] * 2
    assert torch.full((1 << 17,), sys.float_info.min, dtype=torch.float64).mul(0.5).all()


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([Jump("away")], "not in the table"),
        ([Label("a"), Label("a")], "twice"),
        ([Label("a"), Switch(Argument(SCRATCH_SLOT), ("a",))], "scratch"),
        ([Label("a"), Switch(Argument(-1), ("a",))], "slot -1"),
        ([Launch((), 2, 3)], "2 tiles into 3 chunks"),
        ([Launch((), 2, 0)], "2 tiles into 0 chunks"),
    ],
)
def test_malformed_tables_are_refused(tasks, message):
    with pytest.raises(ValueError, match=message):
        Table(tasks)


@pytest.mark.parametrize(
    ("addresses", "size", "message"),
    [([], 1, "needs 1 addresses"), ([1, 2], 1, "room for 1"), ([1], 3, "not 3"), ([1], 0, "not 0")],
)
def test_runs_that_do_not_fit_are_refused(addresses, size, message):
    program = Table([launch(kernels.count, Argument(FIRST_FREE_SLOT))])
    with pytest.raises(ValueError, match=message):
        program.run(Workspace(0, 0, 1, 2), addresses, size, None)


def test_addresses_never_leave_the_process():
    program = Table([])
    assert copy.deepcopy(program) is program
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(program)
