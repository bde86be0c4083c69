import stat
from concurrent.futures import ThreadPoolExecutor

import llvmlite
import pytest

from graphkiln.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("data", [b"", b"code"])
def test_entries_come_back_from_their_own_folder(folder, monkeypatch, data):
    assert cache.read("kernel", "a") is None
    cache.write("kernel", "a", data)
    assert cache.read("kernel", "a") == data
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(folder / "other"))
    assert cache.read("kernel", "a") is None


def test_keys_cover_parts_sources_and_llvmlite(monkeypatch):
    keys = [cache.cache_key("ab", "c"), cache.cache_key("a", "bc"), cache.cache_key("ab", "c", "")]
    assert cache.cache_key("ab", "c") == keys[0]
    monkeypatch.setattr(llvmlite, "__version__", "other")
    keys.append(cache.cache_key("ab", "c"))
    monkeypatch.setattr(cache, "_SOURCES", b"other")
    keys.append(cache.cache_key("ab", "c"))
    assert len(set(keys)) == len(keys)


def test_damaged_entries_miss_until_written_again(folder):
    cache.write("kernel", "a", b"code")
    entry = folder / "kernel" / "a"
    intact = entry.read_bytes()
    for index, byte in enumerate(intact):
        for damaged in (intact[:index], intact[:index] + bytes([byte ^ 1]) + intact[index + 1 :]):
            entry.write_bytes(damaged)
            assert cache.read("kernel", "a") is None
    cache.write("kernel", "a", b"code")
    assert cache.read("kernel", "a") == b"code"


@pytest.mark.parametrize(("kind", "key"), [("kernel", "b"), ("plan", "a")])
def test_misplaced_entries_miss(folder, kind, key):
    cache.write("kernel", "a", b"code")
    cache.write(kind, key, b"other")
    (folder / "kernel" / "a").replace(folder / kind / key)
    assert cache.read(kind, key) is None


def test_entries_are_private_and_shared_ones_miss(folder):
    cache.write("kernel", "a", b"code")
    entry = folder / "kernel" / "a"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry.parent, entry)] == [
        0o700,
        0o700,
        0o600,
    ]
    entry.chmod(0o666)
    assert cache.read("kernel", "a") is None


def test_parallel_writers_never_expose_a_part(folder):
    versions = [bytes([value]) * 100_000 for value in range(4)]

    def write_then_read(data):
        cache.write("kernel", "a", data)
        return cache.read("kernel", "a")

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_then_read, versions * 20)) <= set(versions)
    assert [path.name for path in (folder / "kernel").iterdir()] == ["a"]


def test_an_unwritable_folder_warns_once(folder):
    folder.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="GRAPHKILN_CACHE_DIR") as warnings:
        cache.write("kernel", "a", b"code")
        cache.write("kernel", "b", b"code")
    assert len(warnings) == 1
    assert cache.read("kernel", "a") is None
