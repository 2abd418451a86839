"""Decodes photos of any depth, and says once what was wrong with them."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..support.errors import Error, error_text, quoted
from ..support.files import DAMAGED_FILE

_LARGEST_BYTE_SCALE = 256
_DARK = 1 / 16  # of the scale. Twelve bits of sixteen stay below it.


def decoded(
    paths: Sequence[Path], channels: int, scale: float, dtype: str
) -> Iterator[Image.Image]:
    """Each is RGB or grey in 8 bits, or grey in floats."""
    unreadable: dict[str, str] = {}
    paged: list[str] = []
    peaks: dict[str, float] = {}  # of the photos that the scale may not suit
    try:
        for path in paths:
            try:
                with Image.open(path) as file:
                    photo = _converted(file, channels, scale, np.dtype(dtype))
                    # A phone's further pictures are previews and depth maps.
                    if getattr(file, "is_animated", False) and file.format not in ("MPO", "PSD"):
                        paged.append(str(path))
            except (*DAMAGED_FILE, Image.DecompressionBombError) as error:
                unreadable[str(path)] = error_text(error)
                continue
            if np.dtype(dtype).kind != "f":
                _check_whole(photo, path, dtype)
            elif photo.mode == "F" or scale > _LARGEST_BYTE_SCALE:
                pixels = np.asarray(photo, "float32")
                peaks[str(path)] = np.abs(pixels).max(initial=0, where=np.isfinite(pixels))
            yield photo
    finally:  # A reader may stop early.
        _warn(unreadable, paged)
        if peaks:
            _check_scale(peaks, scale)


def _converted(file: Image.Image, channels: int, scale: float, dtype: np.dtype) -> Image.Image:
    photo = ImageOps.exif_transpose(file)
    if not photo.mode.startswith(("I", "F")):
        if photo.has_transparency_data:
            photo = photo.convert("RGBA")  # Its alpha is then dropped, as training pipelines do.
        return photo.convert("RGB" if channels == 3 else "L")
    # Pillow's own conversion would clip these.
    pixels = np.asarray(photo, "float32")
    has_16_bits = photo.mode.startswith("I;16") or (
        photo.mode == "I" and file.format in ("PNG", "PPM")
    )
    if has_16_bits and dtype.kind == "f" and scale <= _LARGEST_BYTE_SCALE:
        pixels = pixels / 257
    elif has_16_bits and dtype.itemsize == 1:
        pixels = pixels // 256
    return Image.fromarray(pixels)


def _check_whole(photo: Image.Image, path: Path, dtype: str) -> None:
    if photo.mode == "F" and not (np.asarray(photo) % 1 == 0).all():
        raise Error(
            f"{str(path)!r} has pixels that are not whole numbers, but the input is {dtype}. "
            "Convert the image."
        )


def _warn(unreadable: dict[str, str], paged: list[str]) -> None:
    if unreadable:
        what = "is not a readable image" if len(unreadable) == 1 else "are not readable images"
        cause = next(iter(unreadable.values()))
        warnings.warn(f"Skipping {quoted(unreadable, 3)}, which {what}: {cause}", stacklevel=1)
    if paged:
        warnings.warn(
            f"Reading only the first page or frame of {quoted(paged, 3)}. Save each on its own.",
            stacklevel=1,
        )


def _check_scale(peaks: dict[str, float], scale: float) -> None:
    """Floats and wide integers have no agreed range. A scale of 1 asks for them as they are."""
    name = max(peaks, key=peaks.__getitem__)
    is_dark, is_bright = 0 < peaks[name] < scale * _DARK, peaks[name] > 2 * max(scale, 255)
    if scale > 1 and (is_dark or is_bright):
        warnings.warn(
            f"The brightest pixel, in {name!r}, is {peaks[name] / scale:.2g} after scaling, where "
            "1 is white. Give the value of white in these files as `scale` or --scale.",
            stacklevel=1,
        )
