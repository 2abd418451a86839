"""Opens a library with the system's dynamic loader, and says why that fails."""

import ctypes
import errno
import itertools
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from ..support.errors import Error

_MOST_REMEMBERED = 4096
_serials = itertools.count(1)
_numbers: dict[tuple[int, ...], int] = {}


def open_library(path: Path, target: str) -> ctypes.CDLL:
    """The file that is at `path` now.

    dlopen reuses a library whose path is spelled the same, even if the file was replaced, and
    searches every spelling that it has seen of a loaded one. So each file gets one spelling.
    """
    try:
        if len(_numbers) > _MOST_REMEMBERED:
            _numbers.clear()
        identity = _identity(path)
        number = _numbers.get(identity) or _numbers.setdefault(identity, next(_serials))
        library = _open_spelled(path.absolute(), number)
    except OSError as error:
        raise Error(_refusal(path, target, error)) from None
    with suppress(OSError):
        if _identity(path) == identity:
            return library
    _numbers.pop(identity, None)  # That spelling may have opened the file's replacement.
    return library


def close_library(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def check_executable(path: Path) -> None:
    """Refuses a file or folder whose code the system would not run."""
    if refusal := _noexec_refusal(path):
        raise Error(refusal)


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size


def _open_spelled(path: Path, number: int) -> ctypes.CDLL:
    detour = f"{number:b}".replace("0", "/").replace("1", "./")
    with ExitStack() as stack:
        if "$" in str(path):  # dlopen expands $ORIGIN, $LIB and $PLATFORM, and has no escape.
            alias = Path(f"/proc/self/fd/{stack.enter_context(path.open('rb')).fileno()}")
            path = alias if alias.exists() else path
        return ctypes.CDLL(f"{path.parent}/{detour}{path.name}")


def _refusal(path: Path, target: str, error: OSError) -> str:
    if refusal := _noexec_refusal(path):
        return refusal
    cause = error.strerror or str(error).rpartition(f"{path.name}: ")[2]
    advice = f"Its target, {target}, must be this machine."
    if error.errno:
        advice = "Check the path."
    elif "failed to map" in cause or "cannot map" in cause or "cannot allocate" in cause.lower():
        advice = "Check the limit on memory (ulimit -v), and that code may run from its folder."
    elif "$" in str(path.absolute()) and not Path("/proc/self/fd").exists():
        advice = "Without /proc, its path must not hold a '$'."
    elif os.strerror(errno.ENOENT) in cause:  # What glibc says of another machine's code.
        cause = "its code is not for this system"
    return f"Cannot load {str(path)!r} ({cause}). {advice}"


def _noexec_refusal(path: Path) -> str | None:
    try:
        if not os.statvfs(path).f_flag & os.ST_NOEXEC:
            return None
    except (OSError, AttributeError):
        return None
    for folder in (path, *path.parents):
        if folder.name.startswith("tvmprec-") and _is_temporary(folder.parent):
            return (
                f"The temporary folder {str(folder.parent)!r} is mounted noexec, and tvmprec must "
                "run a library there. Set TMPDIR to a folder that allows it."
            )
    return (
        f"Cannot load {str(path)!r}: its file system is mounted noexec. "
        "Put it on one that lets code run."
    )


def _is_temporary(folder: Path) -> bool:
    import tempfile  # Not at the top, where it would delay every `load`.

    return folder == Path(tempfile.gettempdir())
