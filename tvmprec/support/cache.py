"""Compiled code that is kept between compiles. Whatever goes wrong here is only a miss."""

import functools
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from .errors import Error

LIMIT_BYTES = 256 * 2**20
_OFF_VARIABLE = "TVMPREC_NO_CACHE"
_BLOCK_BYTES = 4096  # The smallest file takes this much of a disk.
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_is_wanted: ContextVar[bool] = ContextVar("is_wanted", default=True)
_remembered: ContextVar[dict[str, bytes] | None] = ContextVar("remembered", default=None)


class Store:
    """A file for each key, which starts with a checksum. Without a folder it keeps nothing.

    There are no locks: a file appears whole or not at all, and is read at once.
    """

    def __init__(self, folder: Path | None, limit: int = LIMIT_BYTES) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0  # bytes that may be written before the folder is measured again

    def get(self, key: str) -> bytes | None:
        if self._folder is None:
            return None
        path = self._folder / _file_name(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        data = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, data):
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction goes by this.
        return data

    def put(self, key: str, data: bytes) -> None:
        if self._folder is None:
            return
        content = _checksum(key, data) + data
        if (size := _on_disk(len(content))) > self._limit // 4:
            return
        draft = self._folder / f"draft-{secrets.token_hex(8)}"
        try:
            with suppress(OSError):
                if size > self._room:
                    self._evict(self._folder, size)
                self._room -= size
                draft.write_bytes(content)
                draft.replace(self._folder / _file_name(key))
        finally:
            with suppress(OSError):
                draft.unlink()

    def _evict(self, folder: Path, needed: int) -> None:
        """Frees more than is needed, since listing a full folder takes as long as a kernel."""
        files = []
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):  # Another compile may be evicting too.
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, _on_disk(status.st_size), entry.name))
        self._room = needed + self._limit // 16
        total = sum(size for _, size, _ in files)
        for _, size, name in sorted(files):
            if total + self._room <= self._limit:
                break
            with suppress(OSError):
                (folder / name).unlink()
            total -= size


@contextmanager
def caching(is_wanted: bool) -> Iterator[None]:
    """False turns the cache off for all that is compiled inside."""
    if not isinstance(is_wanted, bool):
        raise Error(f"cache={is_wanted!r} must be True or False.")
    token = _is_wanted.set(is_wanted and _is_wanted.get())
    forgetting = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(forgetting)
        _is_wanted.reset(token)


def remembered() -> dict[str, bytes]:
    """What the libraries of one compile share, even with the cache off."""
    return {} if (known := _remembered.get()) is None else known


def open_store() -> Store:
    if not _is_wanted.get() or os.environ.get(_OFF_VARIABLE, "") not in ("", "0"):
        return Store(None)
    parent = cache_folder("tvmprec")
    return _store_in(parent and _made_private(parent / "kernels"))


def cache_folder(program: str) -> Path | None:
    """The program's folder in the user's cache, which is made if it is missing."""
    import platformdirs  # Not at the top: the commands that only run a library need only NumPy.

    try:
        folder = platformdirs.user_cache_path(program)
        if not folder.is_absolute():  # There is no home.
            return None
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder


@functools.cache
def _store_in(folder: Path | None) -> Store:
    return Store(folder)


def _made_private(folder: Path) -> Path | None:
    """Entries become code that runs, so a folder that another user can write is not used."""
    try:
        folder.mkdir(0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if os.name != "posix":
        return folder
    is_shared = status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH
    return None if is_shared else folder


def _file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    """It covers the key, so that a sound file under another's name is damaged too."""
    return hashlib.sha256(_file_name(key).encode() + data).digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
