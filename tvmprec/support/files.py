"""Paths, and writing outputs so that a reader sees the old file or the new one, never a part."""

import os
import re
import secrets
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import Error

PathLike = str | os.PathLike[str]
# What reading a missing, cut or scrambled file raises: from zip, NumPy, Pillow, JSON or a look-up.
DAMAGED_FILE = (
    OSError,
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,  # A zip that claims a password or an unknown compression.
    SyntaxError,  # NumPy parses a header as Python.
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def in_reading_order(paths: Iterable[Path]) -> list[Path]:
    """9.png comes before 10.png, so that results line up with numbered samples."""

    def key(path: Path) -> tuple[list[object], Path]:
        parts = re.split(r"([0-9]+)", str(path))
        return [int(part) if at % 2 else part for at, part in enumerate(parts)], path

    return sorted(paths, key=key)


def check_writable(path: PathLike, inputs: tuple[object, ...] = ()) -> None:
    """Refuse before the work is done, rather than after."""
    path = Path(path)
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise Error(f"The output {str(path)!r} is a folder or a device. Name a file.")
    except (OSError, StopIteration) as error:
        raise Error(f"Cannot write {str(path)!r}: {error}. Choose another path.") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Error(f"Cannot write {str(path)!r}: {str(folder)!r} is not a writable folder.")
    for source in inputs:
        if isinstance(source, str | os.PathLike) and Path(source).resolve() == path.resolve():
            raise Error(
                f"The output {str(path)!r} is also an input or another output. Choose another path."
            )


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a draft to write. A process that has the old file open or mapped keeps it."""
    final = Path(path).resolve()
    draft = final.with_name(f".tvmprec-{secrets.token_hex(6)}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(final)
    except OSError as error:
        raise Error(f"Cannot write {os.fspath(path)!r}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
