import ctypes
import mmap
import pickle
import weakref

import pytest
from table_kernels import holds_in_forked_child

from graphkiln.backends.cpu.executor.workspace import Workspace, WorkspacePool


@pytest.mark.parametrize("size", [1, mmap.PAGESIZE, (1 << 31) + 1])
def test_the_view_is_the_arena(size):
    workspace = Workspace(size, 100, 3, 2)
    workspace.arena[-1] = 7
    assert len(workspace.arena) == size
    assert workspace.arena_address % mmap.PAGESIZE == 0
    assert ctypes.string_at(workspace.arena_address + size - 1, 257) == b"\7" + bytes(256)


def test_overlapping_leases_differ_and_released_ones_return():
    pool = WorkspacePool()
    first, second = pool.lease(64, 64, 2, 2), pool.lease(64, 64, 2, 2)
    assert first.arena_address != second.arena_address
    pool.release(first)
    assert pool.lease(32, 0, 1, 1) is first


@pytest.mark.parametrize("larger", [(65, 0, 0, 1), (0, 65, 0, 1), (0, 0, 3, 1), (0, 0, 0, 3)])
def test_a_small_workspace_is_replaced_by_one_that_serves_both_needs(larger):
    pool = WorkspacePool()
    pool.release(pool.lease(64, 64, 2, 2))
    mapping = weakref.ref(pool._idle[0]._mapping)
    grown = pool.lease(*larger)
    assert mapping() is None
    for sizes in (larger, (64, 64, 2, 2)):
        pool.release(grown)
        assert pool.lease(*sizes) is grown


def test_memory_lasts_as_long_as_the_pool_or_a_view():
    pool = WorkspacePool()
    workspace = pool.lease(64, 0, 0, 1)
    mapping, view = weakref.ref(workspace._mapping), workspace.arena[:8]
    pool.release(workspace)
    del workspace, pool
    assert mapping() is not None
    del view
    assert mapping() is None


def test_a_forked_child_writes_to_its_own_copy():
    workspace = Workspace(8, 0, 0, 1)
    assert holds_in_forked_child(lambda: workspace.arena.fill(1) or workspace.arena.all())
    assert not workspace.arena.any()


@pytest.mark.parametrize(("size", "digits"), [(1 << 60, "1,152,921,504"), (1 << 70, "1,180,591,620")])
def test_a_failed_allocation_names_the_size(size, digits):
    with pytest.raises(MemoryError, match=digits):
        WorkspacePool().lease(size, 0, 0, 1)


@pytest.mark.parametrize("sizes", [(-1, 0, 0, 1), (0, 0, 0, 0)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="A workspace needs"):
        Workspace(*sizes)


def test_a_pickled_pool_starts_empty():
    pool, workspace = WorkspacePool(), Workspace(8, 0, 0, 1)
    workspace.arena[:] = 1
    pool.release(workspace)
    assert not pickle.loads(pickle.dumps(pool)).lease(8, 0, 0, 1).arena.any()
