"""Which files of a data set are read, and which are passed over."""

import warnings
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ..support.errors import quoted
from ..support.files import in_reading_order

ARRAY_SUFFIXES = (".npy", ".npz")
_ARRAY_STARTS = (b"\x93NUMPY", b"PK")


def array_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if _holds_arrays(path) or not photos_in(path) else []
    return [file for file in entries(path) if file.suffix.lower() in ARRAY_SUFFIXES]


def _holds_arrays(path: Path) -> bool:
    """Asked first, since a device that only runs libraries may lack Pillow."""
    if path.suffix.lower() in ARRAY_SUFFIXES or not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(8).startswith(_ARRAY_STARTS)


def photos_in(folder: Path) -> list[Path]:
    return photos_and_others(folder)[0]


def photos_and_others(folder: Path) -> tuple[list[Path], list[Path]]:
    """In subfolders too, as with one for each class."""
    found = _leaves(folder) if folder.is_dir() else [folder] if folder.is_file() else []
    if not found:
        return [], []
    from PIL import Image

    suffixes = Image.registered_extensions()
    photos = [path for path in found if path.suffix.lower() in suffixes and path.is_file()]
    return photos, in_reading_order(set(found) - set(photos))


def entries(folder: Path) -> list[Path]:
    """Hidden ones are no part of the data."""
    return in_reading_order(path for path in folder.iterdir() if not path.name.startswith("."))


def _leaves(root: Path) -> list[Path]:
    """Files, broken links and closed folders. Links are followed, to each folder once."""
    leaves, seen, pending = [], set(), deque([root])
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            listed = entries(folder)
        except OSError:
            if folder == root:
                raise
            leaves.append(folder)
            continue
        for path in listed:
            if not path.is_dir():
                leaves.append(path)
            elif not path.is_symlink():
                pending.appendleft(path)  # Ahead of links, so that a folder has its own name.
            elif not any(x.is_relative_to(path.resolve()) for x in (real, root.resolve())):
                pending.append(path)  # A link upwards would bring in all that lies beside the data.
    return in_reading_order(leaves)


def warn_of_skipped(folder: Path, skipped: Sequence[Path], wanted: str) -> None:
    if skipped:
        names = quoted((str(path.relative_to(folder)) for path in skipped), 3)
        warnings.warn(f"Skipping {names} in {str(folder)!r}: only {wanted} are read.", stacklevel=1)
