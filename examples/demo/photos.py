"""Real photos that come inside scikit-image's wheel, prepared as ImageNet models expect."""

from collections.abc import Iterator
from importlib import resources

import numpy as np
from PIL import Image, ImageOps

CAT = "chelsea.png"  # Kept out of the calibration, so that the demo's result is a fair one.
_CALIBRATION = ("astronaut.png", "camera.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_SIDE = 224
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def read_photo(name: str) -> Image.Image:
    with resources.files("skimage.data").joinpath(name).open("rb") as file:
        return Image.open(file).convert("RGB")


def as_pixels(photo: Image.Image) -> np.ndarray:
    """The central square, normalized, as 1x3x224x224."""
    square = np.asarray(ImageOps.fit(photo, (_SIDE, _SIDE)), np.float32) / 255
    return ((square - _MEAN) / _DEVIATION).transpose(2, 0, 1)[np.newaxis]


def calibration_pixels() -> Iterator[np.ndarray]:
    """Each photo whole and by its corners, as it is and mirrored."""
    for photo in map(read_photo, _CALIBRATION):
        side = min(photo.size) * 2 // 3
        corners = [(x, y) for x in (0, photo.width - side) for y in (0, photo.height - side)]
        for view in (photo, *(photo.crop((x, y, x + side, y + side)) for x, y in corners)):
            yield as_pixels(view)
            yield as_pixels(ImageOps.mirror(view))
