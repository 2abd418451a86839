"""The cache's folder: its limit, and what goes wrong with files."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tvmprec.support.cache import Store, caching, open_store

BLOCK = 4096


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Gives the folder of entries, none of whose parents exist yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "not/yet"))
    return tmp_path / "not/yet/tvmprec/kernels"


def keeps():
    open_store().put("key", b"data")
    return open_store().get("key") == b"data"


def test_a_missing_folder_is_made(home):
    assert keeps()
    assert len(list(home.iterdir())) == 1


def test_without_the_variable_it_is_under_the_home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "new"))
    assert keeps()
    assert (tmp_path / "new/.cache/tvmprec/kernels").is_dir()


def test_an_inner_true_does_not_undo_an_outer_false(home):
    with caching(False), caching(True):
        assert not keeps()
    assert not home.exists()
    assert keeps()


@pytest.mark.parametrize(("value", "is_on"), [("1", False), ("0", True), ("", True)])
def test_the_variable_turns_it_off(home, monkeypatch, value, is_on):
    monkeypatch.setenv("TVMPREC_NO_CACHE", value)
    assert keeps() == home.exists() == is_on


def test_a_folder_that_anyone_can_write_is_not_used(home):
    assert keeps()
    home.chmod(0o777)
    assert open_store().get("key") is None


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    store = Store(tmp_path)
    store.put("key", b"data")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"data")
    assert store.get("key") == b"data"


def test_an_entry_under_the_name_of_another_is_a_miss(tmp_path):
    store = Store(tmp_path)
    store.put("one", b"1")
    (first,) = tmp_path.iterdir()
    store.put("two", b"2")
    (second,) = set(tmp_path.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert store.get("two") is None


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def write_a_part(path, data):
        path.write_text("a part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    Store(tmp_path).put("key", b"data")
    assert list(tmp_path.iterdir()) == []


def test_the_least_recently_used_go_first(tmp_path):
    store = Store(tmp_path, limit=32 * BLOCK)
    for number in range(100):
        for path in tmp_path.iterdir():  # A file's time is coarser than this loop.
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        store.get("0")
        store.put(str(number), b"data")
        assert len(list(tmp_path.iterdir())) <= 32
    kept = [number for number in range(100) if store.get(str(number))]
    assert len(kept) > 24
    assert kept == [0, *range(101 - len(kept), 100)]


def test_one_large_entry_does_not_push_out_the_rest(tmp_path):
    store = Store(tmp_path, limit=32 * BLOCK)
    store.put("small", b"data")
    store.put("large", bytes(31 * BLOCK))
    assert (store.get("small"), store.get("large")) == (b"data", None)


def test_writers_that_evict_each_other_read_only_whole_entries(tmp_path):
    def work(seed):
        store, hits = Store(tmp_path, limit=16 * BLOCK), 0
        for turn in range(300):
            number = turn * seed % 23
            data = bytes([number]) * 5000
            store.put(str(number), data)
            found = store.get(str(number))
            assert found in (None, data)
            hits += found is not None
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))
