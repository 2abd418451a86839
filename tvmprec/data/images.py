"""A folder of photos as samples."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..runtime.dims import Dim, ends, usual
from ..runtime.info import TensorInfo
from ..support.errors import Error, quoted, shape_text
from ..support.files import PathLike
from .folders import photos_and_others, warn_of_skipped

if TYPE_CHECKING:
    from PIL.Image import Image

_ORDERS = ("rgb", "bgr")
_LONGEST_SIDE = 1 << 14

Size = int | tuple[int, int]


@dataclass(frozen=True)
class Images:
    """Each photo is resized, cropped at its centre, and becomes `(pixel / scale - mean) / std`.

    Sizes are (height, width). One number resizes the shorter side, or crops a square. Without
    `resize` a photo is stretched to the input, and without `crop` it is cropped to the input.
    `mean` and `std` are in the order of `channel_order`.
    """

    folder: PathLike
    _: KW_ONLY
    resize: Size | None = None
    crop: Size | None = None
    scale: float = 255
    mean: float | Sequence[float] = 0
    std: float | Sequence[float] = 1
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        if str(self.channel_order).lower() not in _ORDERS:
            raise Error(
                f"The channel order {self.channel_order!r} is unknown. "
                f"Choose from {quoted(_ORDERS)}."
            )
        for name in ("resize", "crop"):
            size = np.ravel(1 if getattr(self, name) is None else getattr(self, name))
            if (
                size.dtype.kind not in "iu"
                or len(size) not in (1, 2)
                or not 0 < size.min() <= size.max() <= _LONGEST_SIDE
            ):
                raise Error(
                    f"`{name}` must be a size or (height, width), from 1 to {_LONGEST_SIDE} pixels."
                )
        if np.size(self.scale) != 1:
            raise Error("`scale` must be one number. Use `std` for one for each channel.")
        for name in ("scale", "mean", "std"):
            values = np.ravel(getattr(self, name))
            if (
                values.dtype.kind not in "iuf"
                or not np.isfinite(values).all()
                or (name != "mean" and not values.all())
            ):
                raise Error(
                    f"`{name}` must be finite numbers"
                    + ("." if name == "mean" else " other than 0.")
                )


def image_samples(images: Images, inputs: Sequence[TensorInfo]) -> Iterator[dict[str, np.ndarray]]:
    try:
        photos, others = photos_and_others(Path(images.folder))
    except OSError as error:
        raise Error(f"Cannot read {error.filename!r}: {error.strerror}.") from None
    if not photos and not Path(images.folder).is_dir():
        raise Error(
            f"{str(images.folder)!r} is neither an image nor a folder of images. Check the path, "
            "or leave out the options for images."
        )
    tensor, channels_first = _image_input(inputs)
    axes = tensor.axes if len(tensor.shape) == 4 else (1, *tensor.axes)
    first, second, *sides = axes if channels_first else (axes[0], axes[3], *axes[1:3])
    batch, channels, size = usual(first), usual(second), _size_within(images, sides)
    shape = (batch, channels, *size) if channels_first else (batch, *size, channels)
    shape = shape[-len(tensor.shape) :]
    if {np.size(images.mean), np.size(images.std)} - {1, channels}:
        raise Error(
            f"Input {tensor.name!r} has {channels} channels. Give "
            f"`mean` and `std` 1 or {channels} values."
        )
    normalizes = (
        images.scale not in (1, 255) or np.any(images.mean) or np.any(np.ravel(images.std) != 1)
    )
    if normalizes and np.dtype(tensor.dtype).kind != "f":
        raise Error(
            f"Input {tensor.name!r} is {tensor.dtype}, so it takes pixels as they are. "
            "Leave out `scale`, `mean` and `std`."
        )
    from .photos import decoded  # It imports Pillow, which arrays do without.

    warn_of_skipped(Path(images.folder), others, "image files")
    pending = []
    for photo in decoded(photos, channels, images.scale, tensor.dtype):
        pixels = _normalized(_fitted(photo, images, (size[0], size[1])), images, tensor.dtype)
        pixels = np.broadcast_to(pixels, (*size, channels))
        pending.append(np.moveaxis(pixels, -1, 0) if channels_first else pixels)
        if len(pending) == batch:
            yield {tensor.name: np.reshape(pending, shape)}
            pending = []
    if pending:  # The last batch is filled by repeating its photos.
        yield {tensor.name: np.resize(np.array(pending), shape)}


def _size_within(images: Images, sides: Sequence[int | Dim]) -> list[int]:
    """Along a range, photos get the size that is asked for, or else the typical one."""
    asked = images.resize if images.crop is None else images.crop
    if asked is None:
        return list(map(usual, sides))
    return [int(np.clip(n, *ends(side))) for n, side in zip(_pair(asked), sides, strict=True)]


def _image_input(inputs: Sequence[TensorInfo]) -> tuple[TensorInfo, bool]:
    if len(inputs) == 1 and len(inputs[0].shape) in (3, 4):
        for axis in (-3, -1):
            if inputs[0].shape[axis] in (1, 3):
                return inputs[0], axis == -3
    listed = ", ".join(f"{tensor.name!r} ({shape_text(tensor.shape)})" for tensor in inputs)
    raise Error(
        f"Images need one input with 1 or 3 channels, but the model has {listed}. Give arrays."
    )


def _pair(size: Size) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


def _fitted(photo: "Image", images: Images, size: tuple[int, int]) -> "Image":
    from PIL.Image import Resampling

    if images.resize is not None:
        height, width = _pair(images.resize)
        if np.size(images.resize) == 1:
            width, height = (side * height // min(photo.size) for side in photo.size)
        photo = photo.resize((width, height), Resampling.BILINEAR)
    if images.resize is not None or images.crop is not None:
        height, width = map(
            min, _pair(size if images.crop is None else images.crop), (photo.height, photo.width)
        )
        left, top = round((photo.width - width) / 2), round((photo.height - height) / 2)
        photo = photo.crop((left, top, left + width, top + height))
    return photo.resize(size[::-1], Resampling.BILINEAR)


def _normalized(photo: "Image", images: Images, dtype: str) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(photo))[
        ..., :: -1 if images.channel_order.lower() == "bgr" else 1
    ]
    if np.dtype(dtype).kind != "f":  # Such a model normalizes for itself.
        return np.rint(pixels).astype("int64") if photo.mode == "F" else pixels
    return ((pixels / images.scale - np.asarray(images.mean)) / np.asarray(images.std)).astype(
        dtype
    )
