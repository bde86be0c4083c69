"""A workspace that one large call needed does not stay for good."""

from graphkiln.backends.cpu.executor.workspace import WorkspacePool

LARGE, SMALL = 64 << 20, 1 << 20


def arena_lent(pool, nbytes):
    pool.release(workspace := pool.lease(nbytes, 0, 0, 1))
    return workspace.arena_bytes


def test_a_run_of_small_calls_gives_a_large_workspace_back():
    pool = WorkspacePool()
    arena_lent(pool, LARGE)
    assert [arena_lent(pool, SMALL) for _ in range(9)] == [LARGE] * 7 + [SMALL] * 2


def test_programs_that_take_turns_soon_keep_it():
    pool, smallest = WorkspacePool(), []
    for _ in range(4):
        arena_lent(pool, LARGE)
        smallest.append(min(arena_lent(pool, SMALL) for _ in range(20)))
    assert smallest == [SMALL, SMALL, LARGE, LARGE]
