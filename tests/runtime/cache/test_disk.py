import os
import subprocess
import sys

import pytest

from anygpu.runtime.cache.disk import DiskCache, cache_key

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes and limits")


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "cache", limit_bytes=1 << 20)


def test_keys_tell_where_parts_end():
    assert cache_key(b"ab", b"c") != cache_key(b"a", b"bc")


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: b"", lambda d: d[:40] + b"!" + d[41:], lambda d: d * 2])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(cache, damage):
    cache.put("key", b"0123456789" * 9)
    entry = cache.folder / "key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"new")
    assert cache.get("key") == b"new"


def test_an_entry_under_another_name_is_a_miss(cache):
    cache.put("one", b"data")
    (cache.folder / "one").rename(cache.folder / "other")
    assert cache.get("other") is None


def test_the_cap_holds_and_spares_what_was_used_last(cache):
    cache.put("favourite", b"kept")
    for number in range(100):
        cache.put(f"entry{number}", bytes(50_000))
        os.utime(cache.folder / f"entry{number}", (number, number))
        assert cache.get("favourite") == b"kept"
        assert cache.usage()[1] <= cache.limit_bytes
    assert (cache.get("entry0"), cache.get("entry98")) == (None, bytes(50_000))


def test_clearing_leaves_other_files(cache):
    cache.put("key", b"data")
    (cache.root / "notes.txt").touch()
    assert cache.usage()[0] == 1
    cache.clear()
    assert (cache.usage(), (cache.root / "notes.txt").exists()) == ((0, 0), True)


@posix
def test_it_is_private_and_a_folder_that_others_can_write_is_not_used(cache):
    cache.put("key", b"data")
    assert [path.stat().st_mode & 0o077 for path in (cache.folder, cache.folder / "key")] == [0, 0]
    cache.folder.chmod(0o777)
    assert cache.get("key") is None


@posix
def test_a_write_that_runs_out_of_room_leaves_the_old_entry(cache):
    import resource

    cache.put("key", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        cache.put("key", bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.get("key"), cache.usage()[0]) == (b"old", 1)


def test_eight_processes_share_it_while_it_is_trimmed(cache):
    source = f"""
import pathlib, random
from anygpu.runtime.cache.disk import DiskCache
cache, hits = DiskCache(pathlib.Path({str(cache.root)!r}), {cache.limit_bytes}), 0
for number in random.choices(range(60), k=300):
    data = bytes([number]) * 30_000
    found = cache.get(str(number))
    assert found in (None, data)
    hits += found is not None
    found or cache.put(str(number), data)
assert hits
"""
    processes = [subprocess.Popen([sys.executable, "-c", source]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert cache.usage()[1] <= cache.limit_bytes * 5 // 4
